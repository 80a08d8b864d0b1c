//! Export and import, between a client's stream of bytes and a thread that may block.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use ramet_base::blocking;
use ramet_base::error::{Error, Result};
use ramet_base::shutdown::Closing;
use ramet_protocol::limits::TRANSFER_SILENCE_SECONDS;
use ramet_transfer::file::{self, Reader};
use ramet_transfer::{Description, Incoming, Outgoing, Trust};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::warn;

use super::adopt::{Adopted, Naming, adopt, check_ahead};
use super::space;
use crate::state::Core;

/// Lets a blocking thread wait for a client, until a timeout or a shutdown.
struct ClientWait {
    runtime: Handle,
    closing: Closing,
}

impl ClientWait {
    fn new(core: &Core) -> Self {
        Self { runtime: Handle::current(), closing: core.gate.closing.clone() }
    }

    fn wait<T>(&mut self, client: impl Future<Output = T>) -> io::Result<T> {
        let silent =
            |_| io::Error::other(format!("its client was silent for {TRANSFER_SILENCE_SECONDS} seconds"));
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = self.closing.begun() => Err(io::Error::other("the daemon is shutting down")),
                result = timeout(Duration::from_secs(TRANSFER_SILENCE_SECONDS), client) => result.map_err(silent),
            }
        })
    }
}

/// Opens a snapshot's layers for sending. The snapshot can be deleted meanwhile.
pub async fn open(core: &Core, id_or_name: &str) -> Result<(Description, Outgoing)> {
    let (record, _held) = core.share_snapshot(id_or_name).await?;
    let content = Outgoing::open(core.home.snapshot(&record.id)).await?;
    Ok((Description::of(&record, &content), content))
}

/// A failure after the first byte ends the stream with an error, and is logged.
pub async fn export(core: &Core, snapshot: &str) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
    let (description, content) = open(core, snapshot).await?;
    let mut client = ClientWait::new(core);
    let (frames, receiver) = mpsc::channel(1);
    let written = blocking(move || {
        let send = |frame| client.wait(frames.send(frame))?.map_err(|_| Error::internal("its client left"));
        file::write(&description, &content, send)
            .inspect_err(|error| warn!("cannot export {}: {error}", description.id))
    });
    let frames = stream::unfold(receiver, async |mut receiver| Some((Ok(receiver.recv().await?), receiver)));
    let failure = stream::once(written).filter_map(async |result| result.err().map(Err));
    Ok(frames.chain(failure).boxed())
}

/// Nothing is recorded before the last byte has been checked.
pub async fn import(
    core: &Arc<Core>,
    archive: BoxStream<'static, io::Result<Bytes>>,
    naming: Naming,
) -> Result<Adopted> {
    let upload = Upload { client: ClientWait::new(core), body: archive, chunk: Bytes::new() };
    let (reader, (description, outline)) = blocking(move || {
        let mut reader = Reader::open(upload)?;
        reader.head().map(|head| (reader, head))
    })
    .await?;
    // A snapshot that is here already is read all the same, so that success always means a sound archive.
    if check_ahead(core, &description, &outline, &naming).await?.is_none() {
        space::check_fits(core, description.data_bytes).await?;
    }
    let home = core.home.clone();
    let settings = description.settings.clone();
    let data_bytes = description.data_bytes;
    let receive =
        move || reader.layers(Incoming::begin(&home, &outline, &settings, data_bytes, Trust::Untrusted)?);
    let checked = blocking(receive).await?;
    core.spawn(|core| async move { adopt(&core, &description, checked, &naming).await }).await
}

struct Upload {
    client: ClientWait,
    body: BoxStream<'static, io::Result<Bytes>>,
    /// The unread part of the last chunk.
    chunk: Bytes,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.client.wait(self.body.next())? else { return Ok(0) };
            self.chunk = chunk?;
        }
        (&self.chunk.split_to(buffer.len().min(self.chunk.len()))[..]).read(buffer)
    }
}
