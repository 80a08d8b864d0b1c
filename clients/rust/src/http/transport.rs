//! A blocking socket in the form that hyper reads and writes.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::rt::{Read, ReadBufCursor, Write};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use socket2::Socket;

/// Writes block. Reads do not, and register no waker: whoever polls hyper calls
/// [`Transport::wait_for_input`] when it makes no progress.
#[derive(Clone)]
pub struct Transport(Arc<State>);

struct State {
    socket: Socket,
    timeout: Option<Duration>,
    is_reading: AtomicBool,
    /// Hidden from hyper, which would give up on the reply. A server that refuses a request may close
    /// the connection before it has read it all, and still say why.
    write_error: OnceLock<io::Error>,
}

impl Transport {
    /// `timeout` bounds each wait for the server, and not a whole request.
    pub fn new(socket: Socket, timeout: Option<Duration>) -> io::Result<Self> {
        if timeout.is_some() {
            socket.set_write_timeout(timeout)?;
        }
        Ok(Self(Arc::new(State { socket, timeout, is_reading: false.into(), write_error: OnceLock::new() })))
    }

    pub fn socket(&self) -> &Socket {
        &self.0.socket
    }

    /// While this is off, input stays in the socket.
    pub fn set_reading(&self, is_reading: bool) {
        self.0.is_reading.store(is_reading, Ordering::Relaxed);
    }

    pub fn write_error(&self) -> Option<&io::Error> {
        self.0.write_error.get()
    }

    pub fn wait_for_input(&self) -> io::Result<()> {
        let timeout = self.0.timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut [PollFd::new(self.socket(), PollFlags::IN)], timeout.as_ref()) {
            Ok(0) => Err(self.timed_out()),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn timed_out(&self) -> io::Error {
        io::Error::new(
            ErrorKind::TimedOut,
            format!("no answer in {:.0?}", self.0.timeout.unwrap_or_default()),
        )
    }
}

impl Read for Transport {
    #[allow(unsafe_code, reason = "hyper's safe way to fill its buffer costs a copy of every download")]
    fn poll_read(self: Pin<&mut Self>, _: &mut Context, mut buffer: ReadBufCursor) -> Poll<io::Result<()>> {
        if !self.0.is_reading.load(Ordering::Relaxed) {
            return Poll::Pending;
        }
        // SAFETY: `recv` only writes initialized bytes into the buffer.
        let unfilled = unsafe { buffer.as_mut() };
        match self.socket().recv_with_flags(unfilled, libc::MSG_DONTWAIT) {
            Ok(count) => {
                // SAFETY: `recv` has initialized the first `count` bytes.
                unsafe { buffer.advance(count) };
                Poll::Ready(Ok(()))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            Err(error) => Poll::Ready(Err(error)),
        }
    }
}

impl Write for Transport {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        while self.write_error().is_none() {
            let error = match self.socket().send_vectored_with_flags(slices, libc::MSG_NOSIGNAL) {
                Ok(count) => return Poll::Ready(Ok(count)),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.timed_out(),
                Err(error) => error,
            };
            self.0.write_error.get_or_init(|| error);
        }
        Poll::Pending
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// The socket closes when it is dropped.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
