//! Running `ramet-fetch`, always on the real host.
//!
//! Each job is one connection to a [`runner`]. That is a thread of this process or, for a daemon in
//! an emulated host, of the outer one, which keeps a connection waiting at [`socket`].
//!
//! The daemon sends a [`Job`] as a line of JSON. An import's archive follows, in pieces that each
//! have their length first, up to an empty one. [`Report`]s come back, a line each. The job's files
//! last until the daemon closes the connection, which also ends a job that is under way.

pub mod runner;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use axum::body::Bytes;
use futures_util::{Stream, StreamExt};
use ramet_protocol::api::{Code, Failure, Update};
use ramet_protocol::fetch::{HostSettings, Job, Report};
use ramet_protocol::limits::{EMULATOR_BOOT_TIMEOUT, MAX_FETCHER_LINE_BYTES};
use ramet_protocol::{parts, unix};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::Daemon;
use crate::error::{Context, Error, Result};
use crate::home::Home;
use crate::progress::{Audiences, Progress};

#[derive(Default)]
pub struct Fetcher {
    outer: OnceLock<UnixListener>,
    /// Who waits for each image and layer that is being made.
    pub(crate) audiences: Audiences,
    /// As last read, and when.
    pub(crate) host_settings: Mutex<Option<(HostSettings, Instant)>>,
}

/// A job, and then the files that it made.
pub(crate) struct Fetch(BufReader<UnixStream>);

pub fn socket(home: &Home) -> PathBuf {
    home.path().join("run/fetch")
}

impl Fetcher {
    /// Leaves every job to the emulated host's outer process.
    pub(crate) fn use_outer(&self, home: &Home) -> Result<()> {
        let path = socket(home);
        let listen = || {
            // Left by an earlier daemon, if it is there at all.
            let _ = std::fs::remove_file(&path);
            let listener = unix::bind(&path)?;
            listener.set_nonblocking(true)?;
            UnixListener::from_std(listener)
        };
        let listener = listen().context(format!("cannot listen on {}", path.display()))?;
        self.outer.get_or_init(|| listener);
        Ok(())
    }

    async fn connect(&self, home: &Home) -> Result<UnixStream> {
        if let Some(outer) = self.outer.get() {
            let called = tokio::time::timeout(EMULATOR_BOOT_TIMEOUT, outer.accept()).await;
            let called = called.map_err(io::Error::from).flatten();
            return Ok(called.context("cannot reach the emulated host's outer process")?.0);
        }
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        let scratch = home.scratch();
        std::thread::Builder::new().spawn(move || runner::run(far, parts::fetcher(), &scratch))?;
        near.set_nonblocking(true)?;
        Ok(UnixStream::from_std(near)?)
    }
}

impl Fetch {
    /// Carries out a job, unless it is cancelled. Keep the `Fetch` while its files are needed.
    pub async fn run(daemon: &Daemon, job: &Job, progress: &Progress) -> Result<(Report, Self)> {
        let run = async { Self::start(daemon, job).await?.finish(progress).await };
        progress.unless_cancelled(daemon, run).await
    }

    pub async fn start(daemon: &Daemon, job: &Job) -> Result<Self> {
        Self::start_on(daemon.fetcher.connect(&daemon.home).await?, job).await
    }

    async fn start_on(mut stream: UnixStream, job: &Job) -> Result<Self> {
        let line = serde_json::to_string(job).map_err(Error::internal)? + "\n";
        stream.write_all(line.as_bytes()).await.context("cannot reach the fetcher")?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Sends the archive of a [`Job::Import`].
    pub async fn upload(&mut self, pieces: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let mut pieces = pin!(pieces);
        while let Some(piece) = pieces.next().await.transpose()? {
            if !piece.is_empty() && self.send_piece(&piece).await.is_err() {
                break;
            }
        }
        // A runner that has stopped reading says why in its report.
        let _ = self.send_piece(&[]).await;
        Ok(())
    }

    async fn send_piece(&mut self, piece: &[u8]) -> io::Result<()> {
        self.0.write_all(&(piece.len() as u64).to_be_bytes()).await?;
        self.0.write_all(piece).await
    }

    pub async fn finish(mut self, progress: &Progress) -> Result<(Report, Self)> {
        loop {
            let mut line = Vec::new();
            let mut limited = (&mut self.0).take(MAX_FETCHER_LINE_BYTES);
            limited.read_until(b'\n', &mut line).await.context("cannot hear the fetcher")?;
            let report = serde_json::from_slice(&line).map_err(|error| {
                Error::new(Code::FetchFailed, format!("cannot read the fetcher's report: {error}"))
            });
            match report? {
                Report::Progress(report) => progress.send(Update::Progress(report)),
                Report::Failed(Failure { code, message }) => return Err(Error { code, message }),
                last => return Ok((last, self)),
            }
        }
    }
}

pub(crate) fn out_of_turn() -> Error {
    Error::internal("ramet-fetch gave the report of another job; install it from the same release as ramet")
}
