//! A pipe from the proxy to a tunnel, in which an answer that was cut ends with an error.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf, duplex};

const BUFFER_BYTES: usize = 64 << 10;

pub struct End {
    stream: DuplexStream,
    is_near: bool,
    /// The far end was shut down, and not just dropped.
    is_whole: Arc<AtomicBool>,
}

/// The proxy's end, and the tunnel's. A request needs no such care, as it always states its length.
pub fn pipe() -> (End, End) {
    let (near, far) = duplex(BUFFER_BYTES);
    let is_whole = Arc::<AtomicBool>::default();
    let near = End { stream: near, is_near: true, is_whole: is_whole.clone() };
    (near, End { stream: far, is_near: false, is_whole })
}

impl AsyncRead for End {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let has_ended = room > 0 && buffer.remaining() == room;
        if has_ended && self.is_near && !self.is_whole.load(Ordering::Acquire) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for End {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.is_whole.fetch_or(!self.is_near, Ordering::Release);
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
