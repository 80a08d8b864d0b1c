//! One connection to a server in a guest, by way of its agent.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_protocol::agent::frame::{CHUNK_BYTES, HEADER_BYTES, data_header, parse_data_header};
use ramet_protocol::agent::{Endpoint, Input, Reply, Request};
use ramet_protocol::api::Code;
use ramet_protocol::limits::{HALF_CLOSED_PORT_SECONDS, MAX_PORT_CONNECTIONS, PORT_ACCEPT_SECONDS};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use super::Guest;
use super::link::{InputStream, Operation, Receiver, unexpected_reply};
use crate::connector::{Reader, Writer};
use crate::conversations::{Conversation, Side};
use crate::meter::Throttle;

/// The size that each direction's buffer starts with. It grows when reads fill it.
const FIRST_BUFFER_BYTES: usize = 16 << 10;

pub struct Tunnel {
    guest: Guest,
    reader: BufReader<Reader>,
    writer: Writer,
    conversation: Conversation,
    _permit: OwnedSemaphorePermit,
}

/// A TCP listener in a guest. Dropping this closes it.
pub struct GuestListener {
    pub port: u16,
    guest: Guest,
    receiver: Receiver,
    input: InputStream,
    _permit: OwnedSemaphorePermit,
}

/// An open tunnel keeps the VM awake only through its traffic and its unanswered requests.
impl Guest {
    /// To a server on the guest's loopback or its own address.
    pub async fn connect(self, port: NonZeroU16) -> Result<Tunnel> {
        self.tunnel(Request::Connect { port: port.get() }, Side::Outside).await
    }

    /// To any server that the endpoint's user can reach from the guest.
    pub async fn dial(self, server: Endpoint) -> Result<Tunnel> {
        self.tunnel(Request::Dial(server), Side::Outside).await
    }

    /// Port 0 is a free one. The listener keeps the VM awake, since a suspend would end it.
    pub async fn listen(self, at: Endpoint) -> Result<GuestListener> {
        let _permit = self.connection_permit().await?;

        match self.request(&Request::Listen(at)).await? {
            Operation { reply: Reply::Listening { port }, receiver, input } => {
                Ok(GuestListener { port, guest: self, receiver, input, _permit })
            }
            _ => Err(unexpected_reply()),
        }
    }

    async fn tunnel(mut self, request: Request, client: Side) -> Result<Tunnel> {
        let _permit = self.connection_permit().await?;
        let (receiver, input) = self.begin(&request).await?;
        self.meter.touch();
        self.let_idle();
        let conversation = self.meter.conversations.begin(client);
        Ok(Tunnel { guest: self, reader: receiver.frames.stream, writer: input.0.0, conversation, _permit })
    }

    /// Waits a short while for a permit to open one more connection.
    async fn connection_permit(&self) -> Result<OwnedSemaphorePermit> {
        let limit = self.scale.seconds(PORT_ACCEPT_SECONDS);
        let Ok(Ok(permit)) = timeout(limit, self.meter.connections.clone().acquire_owned()).await else {
            let message = format!("it has {MAX_PORT_CONNECTIONS} connections open, which is the limit");
            return Err(Error::new(Code::WrongState, message));
        };
        Ok(permit)
    }
}

impl GuestListener {
    /// Waits for a client in the guest, and returns its id and address. The guest announces no other client
    /// until this one has been taken.
    pub async fn next_client(&mut self) -> Result<(u64, SocketAddr)> {
        match self.receiver.next_reply().await? {
            Reply::Knock { id, from } => Ok((id, from)),
            _ => Err(unexpected_reply()),
        }
    }

    /// If this fails, the guest drops that client.
    pub async fn take(&mut self, id: u64) -> Result<Tunnel> {
        let tunnel = self.guest.clone().tunnel(Request::Take { id }, Side::Guest).await;
        self.input.input(Input::End).await;
        tunnel
    }
}

impl Tunnel {
    /// Copies until both directions have ended. `client` is shut down cleanly only if the server finished its
    /// answer. A tunnel that fails or is dropped resets the server's connection.
    pub async fn carry(mut self, client: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (from_client, to_client) = tokio::io::split(client);
        let meter = &self.guest.meter;
        let half_closed = HalfClosed::default();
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
    agent: &mut Writer,
    throttle: Throttle<'_>,
    half_closed: &HalfClosed,
    conversation: &Conversation,
) -> io::Result<()> {
    let mut frame = Vec::with_capacity(FIRST_BUFFER_BYTES);
    loop {
        recycle(&mut frame);
        frame.resize(HEADER_BYTES, 0);
        let mut limited = (&mut client).take(throttle.max_chunk().min(CHUNK_BYTES as u64));
        let count = half_closed.bound(limited.read_buf(&mut frame)).await?;
        frame[..HEADER_BYTES].copy_from_slice(&data_header(count));
        if count > 0 {
            conversation.sent(Side::Outside, &frame[HEADER_BYTES..]);
            throttle.admit(count).await;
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
    agent: &mut BufReader<Reader>,
    mut client: impl AsyncWrite + Unpin,
    throttle: Throttle<'_>,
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
            let mut limited = (&mut *agent).take(throttle.max_chunk().min(left as u64));
            let count = half_closed.bound(limited.read_buf(&mut buffer)).await?;
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            conversation.sent(Side::Guest, &buffer);
            throttle.admit(count).await;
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

    /// Puts a timeout on a read once the other direction has ended, since a peer that has gone cannot be told
    /// from one that has only finished sending.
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
