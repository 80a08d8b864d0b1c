//! Forwarded TCP connections. The guest makes every socket, so its egress policy holds, and none of
//! them is on the host's network.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use ramet_base::error::{Context, Error, Result};
use ramet_machine::guest::{GuestListener, Tunnel};
use ramet_protocol::agent::Endpoint;
use russh::Channel;
use russh::server::{ChannelOpenHandle, Handle, Msg};
use tokio::io::AsyncWrite;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tracing::Instrument;

use super::channels::{ChannelSlot, ChannelTable, refusal};
use super::session::discard_queued;
use crate::login::Login;

/// RFC 1035, section 2.3.4.
const MAX_HOST_BYTES: usize = 255;

pub fn endpoint(host: &str, port: u32) -> Result<Endpoint> {
    if host.len() > MAX_HOST_BYTES {
        return Err(Error::bad_request(format!("a host's name has at most {MAX_HOST_BYTES} bytes")));
    }
    let port = port.try_into().map_err(|_| Error::bad_request(format!("{port} is not a port")))?;
    Ok(Endpoint { host: host.into(), port, user: None })
}

/// For `ssh -L`, `-D` and `-W`.
pub async fn dial(
    login: &Login,
    to: Endpoint,
    channel: Channel<Msg>,
    slot: ChannelSlot,
    reply: ChannelOpenHandle,
) {
    let open = async {
        let guest = login.guest("forward to").await?;
        let to = Endpoint { user: guest.user.clone(), ..to };
        guest.dial(to).await
    };
    match open.await {
        Ok(tunnel) => {
            reply.accept().await;
            carry(tunnel, channel, slot).await;
        }
        Err(error) => reply.reject(refusal(&error)).await,
    }
}

/// For `ssh -R`. It keeps its VM awake, as a suspend would end it.
pub struct Listener {
    pub port: u16,
    /// As the client spelled it, which is how the client knows the listener again.
    host: String,
    in_guest: GuestListener,
}

impl Listener {
    pub async fn open(login: &Login, host: &str, port: u32) -> Result<Self> {
        let at = endpoint(if matches!(host, "" | "*") { "0.0.0.0" } else { host }, port)?;
        let guest = login.guest("listen in").await?;
        let at = Endpoint { user: guest.user.clone(), ..at };
        let in_guest = guest.listen(at).await?;
        Ok(Self { port: in_guest.port, host: host.into(), in_guest })
    }

    /// SSH has no way to say that a listener has gone, so its end is that of the connection.
    pub async fn serve(mut self, table: Arc<ChannelTable>, client: Handle) {
        let ended = self.accept_all(&table, &client).await;
        if let Err(error) = ended.context(format!("port {} is no longer forwarded", self.port)) {
            let _ = table.login.ending.try_send(error);
        }
    }

    async fn accept_all(&mut self, table: &Arc<ChannelTable>, client: &Handle) -> Result<()> {
        loop {
            let (id, from) = self.in_guest.next_client().await?;
            // Until a channel is free, the others wait in the guest's backlog.
            let permit = table.login.permits.clone().acquire_owned().await.map_err(Error::internal)?;
            if let Ok(tunnel) = self.in_guest.take(id).await {
                let at = (self.host.clone(), self.port);
                // It outlasts a cancelled listener, and ends with the connection.
                tokio::spawn(
                    offer(tunnel, at, from, permit, table.clone(), client.clone()).in_current_span(),
                );
            }
        }
    }
}

async fn offer(
    tunnel: Tunnel,
    (host, port): (String, u16),
    from: SocketAddr,
    permit: OwnedSemaphorePermit,
    table: Arc<ChannelTable>,
    client: Handle,
) {
    let work = async {
        let open =
            client.channel_open_forwarded_tcpip(host, port.into(), from.ip().to_string(), from.port().into());
        if let Ok(channel) = open.await {
            let slot = table.enter(channel.id(), permit);
            carry(tunnel, channel, slot).await;
        }
    };
    tokio::select! {
        () = work => {}
        () = table.login.ending.closed() => {}
    }
}

async fn carry(tunnel: Tunnel, channel: Channel<Msg>, mut slot: ChannelSlot) {
    let (mut reader, writer) = channel.split();
    let output = UntilClosed { writer: Box::pin(writer.make_writer()), closed: &mut slot.closed };
    // A tunnel that was cut closes its channel with no end of data before it.
    let _ = tunnel.carry(tokio::io::join(Box::pin(reader.make_reader()), output)).await;
    let _ = writer.close().await;
    discard_queued(&mut reader);
}

/// A channel's writer that fails once the client has closed it. What the client sent can still be read.
struct UntilClosed<'a, W> {
    writer: Pin<Box<W>>,
    closed: &'a mut oneshot::Receiver<()>,
}

impl<W: AsyncWrite> AsyncWrite for UntilClosed<'_, W> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut task::Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.closed.is_terminated() || Pin::new(&mut *self.closed).poll(cx).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        self.writer.as_mut().poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context) -> Poll<io::Result<()>> {
        self.writer.as_mut().poll_shutdown(cx)
    }
}
