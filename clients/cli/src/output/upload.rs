//! Sending an archive to the daemon, with its progress on standard error.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use ramet_protocol::api::Failure;
use ramet_protocol::fetch::Progress;

use super::progress::ProgressDisplay;

/// Opens the archive for `send`. Any error but a refusal by the daemon names the file.
pub fn import<T>(path: &Path, send: impl FnOnce(Upload) -> Result<T>) -> Result<T> {
    match Upload::open(path).map_err(Into::into).and_then(send) {
        Err(error) if error.is::<Failure>() => Err(error),
        result => result.with_context(|| format!("cannot import {}", path.display())),
    }
}

/// An archive that shows how much of it has been read.
pub struct Upload {
    archive: Box<dyn Read>,
    done: u64,
    total: u64,
    display: ProgressDisplay,
}

impl Upload {
    /// `-` is standard input.
    fn open(path: &Path) -> io::Result<Self> {
        let (archive, total): (Box<dyn Read>, _) = if path == Path::new("-") {
            (Box::new(io::stdin()), 0)
        } else {
            let file = File::open(path)?;
            let total = file.metadata()?.len();
            (Box::new(file), total)
        };
        Ok(Self { archive, done: 0, total, display: ProgressDisplay::default() })
    }
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.archive.read(buffer)?;
        self.done += length as u64;
        self.display.progress(Progress {
            message: "sending the archive".into(),
            done: self.done,
            total: self.total,
        });
        Ok(length)
    }
}
