//! One connection, in its three states: idle, awaiting a reply, and reading the reply's body.

use std::error::Error;
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use socket2::Socket;

use super::request::{Request, RequestBody};
use super::transport::Transport;

const UPLOAD_CHUNK_BYTES: usize = 256 << 10;

pub struct Connection {
    transport: Transport,
    sender: http1::SendRequest<RequestBody>,
    /// hyper's state machine, which does all reading and writing when it is polled.
    protocol: http1::Connection<Transport, RequestBody>,
    /// `protocol` has finished, and may not be polled again.
    is_closed: bool,
    woken: Arc<WakeFlag>,
}

/// A request that has been sent. Dropping it hangs up.
pub struct Pending {
    connection: Connection,
    response: Pin<Box<dyn Future<Output = hyper::Result<hyper::Response<Incoming>>> + Send>>,
}

/// A reply whose head has arrived. Reading it gives the body, and fails if that is truncated.
pub struct Reply {
    pub status: u16,
    connection: Connection,
    body: Incoming,
    unread: Bytes,
}

/// Set when hyper can make progress without more input.
#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Connection {
    pub fn new(socket: OwnedFd, timeout: Option<Duration>) -> io::Result<Self> {
        let transport = Transport::new(socket.into(), timeout)?;
        let handshake = pin!(http1::Builder::new().title_case_headers(true).handshake(transport.clone()));
        // HTTP/1 has no handshake on the wire, so this is ready at once.
        let Poll::Ready(Ok((sender, protocol))) = handshake.poll(&mut Context::from_waker(Waker::noop()))
        else {
            return Err(closed());
        };
        Ok(Self { transport, sender, protocol, is_closed: false, woken: Arc::default() })
    }

    /// Whether another request can be sent. False once the server has hung up.
    pub fn is_reusable(&mut self) -> bool {
        self.transport.set_reading(true);
        self.run_until_stalled();
        !self.is_closed && self.sender.is_ready()
    }

    pub fn send(self, request: Request) -> io::Result<Pending> {
        Ok(self.start(request.into_whole()?))
    }

    /// Sends all that `body` gives, in chunks. If reading it fails, the server sees a truncated request.
    pub fn upload(self, request: Request, mut body: impl Read) -> io::Result<Pending> {
        let (chunks, receiver) = mpsc::channel();
        let mut pending = self.start(request.into_chunked(receiver)?);
        let mut buffer = BytesMut::zeroed(UPLOAD_CHUNK_BYTES);
        while pending.is_sent() {
            let length = body.read(&mut buffer)?;
            let filled = buffer.freeze();
            if length == 0 || chunks.send(filled.slice(..length)).is_err() {
                break;
            }
            pending.connection.run_until_stalled();
            // hyper has written and dropped the chunk, so this takes the buffer back without a copy.
            buffer = filled.into();
        }
        drop(chunks);
        pending.connection.run_until_stalled();
        Ok(pending)
    }

    fn start(mut self, request: hyper::Request<RequestBody>) -> Pending {
        self.transport.set_reading(false);
        let response = Box::pin(self.sender.send_request(request));
        self.run_until_stalled();
        Pending { connection: self, response }
    }

    /// Lets hyper do all that it can without waiting for input. Returns whether anything was woken.
    fn run_until_stalled(&mut self) -> bool {
        let waker = Waker::from(Arc::clone(&self.woken));
        let mut has_progressed = false;
        while !self.is_closed {
            // An error also reaches the response or the body that is being awaited.
            self.is_closed = self.protocol.poll_without_shutdown(&mut Context::from_waker(&waker)).is_ready();
            if !self.woken.0.swap(false, Ordering::Relaxed) {
                return has_progressed || self.is_closed;
            }
            has_progressed = true;
        }
        has_progressed
    }

    /// Runs the connection until `poll`, which looks at the response or its body, is ready.
    fn block_on<T>(&mut self, mut poll: impl FnMut(&mut Context) -> Poll<T>) -> io::Result<T> {
        self.transport.set_reading(true);
        let waker = Waker::from(Arc::clone(&self.woken));
        loop {
            if let Poll::Ready(value) = poll(&mut Context::from_waker(&waker)) {
                return Ok(value);
            }
            if self.is_closed {
                return Err(closed());
            }
            if !self.run_until_stalled() {
                self.transport.wait_for_input()?;
            }
        }
    }
}

impl Pending {
    /// False if the server hung up before it had the whole request. It may have replied even so.
    pub fn is_sent(&self) -> bool {
        self.connection.transport.write_error().is_none()
    }

    /// Whether any of the reply has arrived. Does not wait.
    pub fn is_answered(&self) -> bool {
        rustix::io::ioctl_fionread(self.connection.transport.socket()).is_ok_and(|bytes| bytes > 0)
    }

    /// Waits for the head of the reply.
    pub fn reply(self) -> io::Result<Reply> {
        let Self { mut connection, mut response } = self;
        let response = connection.block_on(|context| response.as_mut().poll(context));
        match response.and_then(|response| response.map_err(to_io_error)) {
            Ok(response) => {
                let status = response.status().as_u16();
                Ok(Reply { status, connection, body: response.into_body(), unread: Bytes::new() })
            }
            Err(read_error) => match connection.transport.write_error() {
                Some(write_error) => Err(io::Error::new(write_error.kind(), write_error.to_string())),
                None => Err(read_error),
            },
        }
    }
}

impl Reply {
    /// For a reply that has been read to its end.
    pub(crate) fn into_connection(self) -> Connection {
        self.connection
    }

    /// For a reply with status 101: the socket, and what was already read from it after the head.
    pub(crate) fn into_upgraded(self) -> io::Result<(Socket, Bytes)> {
        let parts = self.connection.protocol.into_parts();
        Ok((parts.io.socket().try_clone()?, parts.read_buf))
    }
}

impl BufRead for Reply {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && !self.body.is_end_stream() {
            let frame = self.connection.block_on(|context| Pin::new(&mut self.body).poll_frame(context))?;
            let Some(frame) = frame else { break };
            self.unread = frame.map_err(to_io_error)?.into_data().unwrap_or_default();
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, count: usize) {
        self.unread.advance(count);
    }
}

impl Read for Reply {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }

    /// Copies each piece once, where the default would first zero the room for it.
    fn read_to_end(&mut self, all: &mut Vec<u8>) -> io::Result<usize> {
        let start = all.len();
        while !self.fill_buf()?.is_empty() {
            all.extend_from_slice(&std::mem::take(&mut self.unread));
        }
        Ok(all.len() - start)
    }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection closed")
}

/// Puts the socket's own error in place of hyper's wrapper, which says less.
fn to_io_error(error: hyper::Error) -> io::Error {
    match error.source().and_then(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) if cause.kind() == ErrorKind::UnexpectedEof => closed(),
        Some(cause) => io::Error::new(cause.kind(), cause.to_string()),
        None if error.is_incomplete_message() || error.is_canceled() => closed(),
        None => io::Error::other(error),
    }
}
