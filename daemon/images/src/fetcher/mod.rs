//! Running `ramet-fetch`, always on the real host.
//!
//! Each job is one connection to a [`runner`]. That is a thread of this process or, for a daemon in
//! an emulated host, of the outer one.
//!
//! The daemon sends a [`Job`] as a line of JSON. An import's archive follows, in pieces that each
//! have their length first, up to an empty one. [`Report`]s come back, a line each. The job's files
//! last until the daemon closes the connection, which also ends a job that is under way.

pub mod runner;
#[cfg(test)]
mod tests;

use std::io;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use ramet_base::error::{Context, Error, Result};
use ramet_base::home::Home;
use ramet_base::host::Host;
use ramet_base::progress::Progress;
use ramet_base::shutdown::Closing;
use ramet_protocol::api::{Code, Failure, Update};
use ramet_protocol::fetch::{Job, Report};
use ramet_protocol::limits::MAX_FETCHER_LINE_BYTES;
use ramet_protocol::parts;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub struct Fetcher {
    host: Arc<Host>,
    home: Home,
    closing: Closing,
}

/// A job, and then the files that it made.
pub struct Fetch(BufReader<UnixStream>);

impl Fetcher {
    pub fn new(host: Arc<Host>, home: Home, closing: Closing) -> Arc<Self> {
        Arc::new(Self { host, home, closing })
    }

    /// Runs a job, unless it is cancelled. Keep the `Fetch` while its files are needed.
    pub async fn run(&self, job: &Job, progress: &Progress) -> Result<(Report, Fetch)> {
        let run = async { self.start(job).await?.finish(progress).await };
        progress.unless_cancelled(&self.closing, run).await
    }

    pub async fn start(&self, job: &Job) -> Result<Fetch> {
        Fetch::start_on(self.connect().await?, job).await
    }

    async fn connect(&self) -> Result<UnixStream> {
        if let Some(outer) = self.host.outer_fetcher().await? {
            return Ok(outer);
        }
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        let scratch = self.home.scratch();
        std::thread::Builder::new().spawn(move || runner::run(far, parts::fetcher(), &scratch))?;
        near.set_nonblocking(true)?;
        Ok(UnixStream::from_std(near)?)
    }
}

impl Fetch {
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

pub(crate) fn unexpected_reply() -> Error {
    Error::internal("ramet-fetch gave the report of another job; install it from the same release as ramet")
}
