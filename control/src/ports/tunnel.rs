//! One connection to a server in a guest, by way of its agent.

use std::io;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::agent::frame::CHUNK_BYTES;
use ramet_protocol::api::Code;
use ramet_protocol::limits::{HALF_CLOSED_PORT_SECONDS, MAX_PORT_CONNECTIONS, PORT_ACCEPT_SECONDS};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use crate::Daemon;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::meter::Lane;

pub struct Tunnel {
    guest: Guest,
    reader: BufReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
    _place: OwnedSemaphorePermit,
}

/// Why a direction ended.
#[derive(PartialEq)]
enum End {
    Finished,
    /// The receiver takes no more.
    Refused,
}

impl Tunnel {
    /// Every connection from a published port or the gateway starts here. A VM that is not running
    /// is an error, so this is the one place at which a connection could wake it.
    pub async fn open(daemon: &Arc<Daemon>, vm: &str, port: NonZeroU16) -> Result<Self> {
        let guest = daemon.guest(vm, "connect to").await?;
        let what = format!("cannot connect to {}", guest.label);
        let patience = Duration::from_secs(PORT_ACCEPT_SECONDS) * guest.slowness;
        let Ok(Ok(place)) = timeout(patience, guest.meter.places.clone().acquire_owned()).await else {
            let message =
                format!("{what}: it has {MAX_PORT_CONNECTIONS} connections open, which is the limit");
            return Err(Error::new(Code::WrongState, message));
        };
        let (reader, writer) = crate::agent::connect_to_port(&guest, port.get()).await.context(what)?;
        guest.meter.touch();
        Ok(Self { guest, reader, writer, _place: place })
    }

    /// Copies until both directions have ended. After an error, what the client got may be cut short.
    pub async fn carry(mut self, client: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (mut from_client, mut to_client) = tokio::io::split(client);
        let (meter, half_closed) = (&self.guest.meter, watch::Sender::new(false));
        let inward = async {
            // A server that has stopped reading may still have an answer on its way.
            if copy(&mut from_client, &mut self.writer, meter.to_guest(), &half_closed).await?
                == End::Finished
            {
                let _ = self.writer.shutdown().await;
            }
            io::Result::Ok(())
        };
        let outward = async {
            let end = copy(&mut self.reader, &mut to_client, meter.to_client(), &half_closed).await?;
            if end == End::Refused || self.guest.is_cut_off() {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            to_client.shutdown().await
        };
        tokio::try_join!(inward, outward).map(drop)
    }
}

/// Reads only once its last read has been written, so a slow receiver holds the sender back.
async fn copy(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    lane: Lane<'_>,
    half_closed: &watch::Sender<bool>,
) -> io::Result<End> {
    let mut buffer = Vec::with_capacity(CHUNK_BYTES);
    let end = loop {
        // A peer that has closed looks the same as one that has only finished sending.
        let abandoned = async {
            let _ = half_closed.subscribe().wait_for(|closed| *closed).await;
            sleep(Duration::from_secs(HALF_CLOSED_PORT_SECONDS)).await;
        };
        buffer.clear();
        let mut portion = (&mut *from).take(lane.portion());
        let count = tokio::select! {
            biased;
            count = portion.read_buf(&mut buffer) => count?,
            () = abandoned => return Err(io::ErrorKind::TimedOut.into()),
        };
        if count == 0 {
            break End::Finished;
        }
        lane.pass(count).await;
        if to.write_all(&buffer).await.is_err() {
            break End::Refused;
        }
    };
    half_closed.send_replace(true);
    Ok(end)
}
