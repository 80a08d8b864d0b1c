//! Export and import, between the body of a request and a thread that may block.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use futures_util::{StreamExt, stream};
use ramet_protocol::limits::TRANSFER_SILENCE_SECONDS;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::file::{self, Reader};
use super::{Adopted, Incoming, Naming, Outgoing, Trust, adopt, check_ahead};
use crate::error::{Error, Result};
use crate::{Daemon, blocking, log};

/// Lets a thread wait for a client.
struct Patience {
    runtime: Handle,
    closing: watch::Receiver<bool>,
}

impl Patience {
    fn new(daemon: &Daemon) -> Self {
        Self { runtime: Handle::current(), closing: daemon.closing.subscribe() }
    }

    fn wait<T>(&mut self, client: impl Future<Output = T>) -> io::Result<T> {
        let silent =
            |_| io::Error::other(format!("its client was silent for {TRANSFER_SILENCE_SECONDS} seconds"));
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = self.closing.wait_for(|closing| *closing) => Err(io::Error::other("the daemon is shutting down")),
                result = timeout(Duration::from_secs(TRANSFER_SILENCE_SECONDS), client) => result.map_err(silent),
            }
        })
    }
}

/// A failure after the first byte breaks the body off, and is logged.
pub async fn export(daemon: &Daemon, snapshot: &str) -> Result<Body> {
    let (description, content) = Outgoing::snapshot(daemon, snapshot).await?;
    let (mut patience, (frames, receiver)) = (Patience::new(daemon), mpsc::channel(1));
    let written = blocking(move || {
        let send = |frame| patience.wait(frames.send(frame))?.map_err(|_| Error::internal("its client left"));
        file::write(&description, &content, send)
            .inspect_err(|error| log(format_args!("cannot export {}: {error}", description.id)))
    });
    let frames = stream::unfold(receiver, async |mut receiver| Some((Ok(receiver.recv().await?), receiver)));
    let failure = stream::once(written).filter_map(async |result| result.err().map(Err));
    Ok(Body::from_stream(frames.chain(failure)))
}

/// Nothing is recorded before the last byte has been checked.
pub async fn import(daemon: &Arc<Daemon>, archive: Body, naming: Naming) -> Result<Adopted> {
    let upload =
        Upload { patience: Patience::new(daemon), body: archive.into_data_stream(), chunk: Bytes::new() };
    let (reader, (description, outline)) = blocking(move || {
        let mut reader = Reader::open(upload)?;
        reader.head().map(|head| (reader, head))
    })
    .await?;
    // One that is here already is read all the same, so that success always means a sound archive.
    if check_ahead(daemon, &description, &outline, &naming).await?.is_none() {
        crate::life::eviction::check_fits(daemon, description.data_bytes).await?;
    }
    let (home, settings, data_bytes) =
        (daemon.home.clone(), description.settings.clone(), description.data_bytes);
    let receive =
        move || reader.layers(Incoming::begin(&home, &outline, &settings, data_bytes, Trust::Untrusted)?);
    let checked = blocking(receive).await?;
    daemon.carry_out(|daemon| async move { adopt(&daemon, &description, checked, &naming).await }).await
}

struct Upload {
    patience: Patience,
    body: BodyDataStream,
    /// What is left of the last one.
    chunk: Bytes,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.patience.wait(self.body.next())? else { return Ok(0) };
            self.chunk = chunk.map_err(io::Error::other)?;
        }
        (&self.chunk.split_to(buffer.len().min(self.chunk.len()))[..]).read(buffer)
    }
}
