//! Reading a file that the command line names, where `-` is standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use ramet_protocol::text;

/// Reads at most `limit` bytes, and ignores the rest.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || -> io::Result<_> {
        let file: Box<dyn Read> =
            if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().with_context(|| cannot_read(path))
}

/// As [`read_bytes`], decoded as text.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    Ok(text::decode(&bytes).with_context(|| cannot_read(path))?.into_owned())
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
