//! One connection to a server in a guest, by way of its agent.

use std::io;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::agent::Request;
use ramet_protocol::agent::frame::{CHUNK_BYTES, HEADER_BYTES, data_header, parse_data_header};
use ramet_protocol::api::Code;
use ramet_protocol::limits::{HALF_CLOSED_PORT_SECONDS, MAX_PORT_CONNECTIONS, PORT_ACCEPT_SECONDS};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use super::awaiting::{Conversation, Side};
use crate::Daemon;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::meter::Lane;

/// The size that each direction's buffer starts with. It grows when reads fill it.
const FIRST_BUFFER_BYTES: usize = 16 << 10;

pub struct Tunnel {
    guest: Guest,
    reader: BufReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
    conversation: Conversation,
    _place: OwnedSemaphorePermit,
}

impl Tunnel {
    /// Every connection from a published port or the gateway starts here, and wakes its VM. After
    /// that only its traffic and its unanswered requests keep the VM awake.
    pub async fn open(daemon: &Arc<Daemon>, vm: &str, port: NonZeroU16) -> Result<Self> {
        let (_, guest) = daemon.reach(vm, "connect to").await?;
        let what = format!("cannot connect to {}", guest.label);
        Self::through(guest, &Request::Connect { port: port.get() }).await.context(what)
    }

    /// With any request that the agent answers as it does `Connect`.
    pub async fn through(mut guest: Guest, order: &Request) -> Result<Self> {
        let place = Self::place(&guest).await?;
        let (reader, writer) = crate::agent::link::tunnel(&guest, order).await?;
        guest.meter.touch();
        guest.let_idle();
        let client = if matches!(order, Request::Take { .. }) { Side::Guest } else { Side::Outside };
        let conversation = guest.meter.conversations.begin(client);
        Ok(Self { guest, reader, writer, conversation, _place: place })
    }

    /// One of the guest's connections, if it is to be had soon.
    pub async fn place(guest: &Guest) -> Result<OwnedSemaphorePermit> {
        let patience = Duration::from_secs(PORT_ACCEPT_SECONDS) * guest.slowness;
        let Ok(Ok(place)) = timeout(patience, guest.meter.places.clone().acquire_owned()).await else {
            let message = format!("it has {MAX_PORT_CONNECTIONS} connections open, which is the limit");
            return Err(Error::new(Code::WrongState, message));
        };
        Ok(place)
    }

    /// Copies until both directions have ended. Only a whole answer ends with a shutdown of `client`.
    /// A tunnel that fails or is dropped resets the server.
    pub async fn carry(mut self, client: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (from_client, to_client) = tokio::io::split(client);
        let (meter, half_closed) = (&self.guest.meter, HalfClosed::default());
        let inward =
            copy_in(from_client, &mut self.writer, meter.to_guest(), &half_closed, &self.conversation);
        let outward =
            copy_out(&mut self.reader, to_client, meter.to_client(), &half_closed, &self.conversation);
        tokio::select! {
            biased;
            copied = async { tokio::try_join!(inward, outward) } => copied.map(drop),
            // The copy would not notice while it waits for a client that does not read.
            _ = self.guest.gone() => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }
}

/// Each direction reads only once its last read has been written, so a slow receiver holds the
/// sender back.
async fn copy_in(
    mut client: impl AsyncRead + Unpin,
    agent: &mut OwnedWriteHalf,
    lane: Lane<'_>,
    half_closed: &HalfClosed,
    conversation: &Conversation,
) -> io::Result<()> {
    let mut frame = Vec::with_capacity(FIRST_BUFFER_BYTES);
    loop {
        recycle(&mut frame);
        frame.resize(HEADER_BYTES, 0);
        let mut portion = (&mut client).take(lane.portion().min(CHUNK_BYTES as u64));
        let count = half_closed.bound(portion.read_buf(&mut frame)).await?;
        frame[..HEADER_BYTES].copy_from_slice(&data_header(count));
        if count > 0 {
            conversation.sent(Side::Outside, &frame[HEADER_BYTES..]);
            lane.pass(count).await;
        } else {
            conversation.ended(Side::Outside);
        }
        // A server that has stopped reading may still have an answer on its way.
        if agent.write_all(&frame).await.is_err() || count == 0 {
            half_closed.begin();
            return Ok(());
        }
    }
}

async fn copy_out(
    agent: &mut BufReader<OwnedReadHalf>,
    mut client: impl AsyncWrite + Unpin,
    lane: Lane<'_>,
    half_closed: &HalfClosed,
    conversation: &Conversation,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(FIRST_BUFFER_BYTES);
    loop {
        let mut header = [0; HEADER_BYTES];
        half_closed.bound(agent.read_exact(&mut header)).await?;
        let mut left = parse_data_header(header)?;
        if left == 0 {
            conversation.ended(Side::Guest);
            half_closed.begin();
            return client.shutdown().await;
        }
        while left > 0 {
            recycle(&mut buffer);
            let mut portion = (&mut *agent).take(lane.portion().min(left as u64));
            let count = half_closed.bound(portion.read_buf(&mut buffer)).await?;
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            conversation.sent(Side::Guest, &buffer);
            lane.pass(count).await;
            client.write_all(&buffer).await?;
            left -= count;
        }
    }
}

/// Empties a buffer, and doubles it if it was full, up to the size of a frame.
fn recycle(buffer: &mut Vec<u8>) {
    let was_full = buffer.len() == buffer.capacity();
    buffer.clear();
    if was_full {
        buffer.reserve_exact((2 * buffer.capacity()).min(HEADER_BYTES + CHUNK_BYTES));
    }
}

/// Whether one direction has ended.
#[derive(Default)]
struct HalfClosed(watch::Sender<bool>);

impl HalfClosed {
    fn begin(&self) {
        self.0.send_replace(true);
    }

    /// Limits the wait for a read, as a peer that has closed looks like one that has finished sending.
    async fn bound(&self, read: impl Future<Output = io::Result<usize>>) -> io::Result<usize> {
        let abandoned = async {
            let _ = self.0.subscribe().wait_for(|closed| *closed).await;
            sleep(Duration::from_secs(HALF_CLOSED_PORT_SECONDS)).await;
        };
        tokio::select! {
            biased;
            count = read => count,
            () = abandoned => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}
