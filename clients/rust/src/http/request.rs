//! A request, and its body in the form that hyper takes.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use serde::Serialize;

/// Any request. A method, route or header that HTTP cannot carry is an error when it is sent.
pub struct Request {
    head: hyper::http::request::Builder,
    body: Bytes,
}

impl Request {
    pub fn new(method: &str, route: &str) -> Self {
        Self { head: hyper::Request::builder().method(method).uri(route), body: Bytes::new() }
    }

    pub fn header(self, name: &str, value: &str) -> Self {
        Self { head: self.head.header(name, value), ..self }
    }

    pub fn body(self, content_type: &str, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self.header("Content-Type", content_type) }
    }

    pub fn json(self, body: &impl Serialize) -> serde_json::Result<Self> {
        Ok(self.body("application/json", serde_json::to_vec(body)?))
    }

    pub(super) fn into_whole(self) -> io::Result<hyper::Request<RequestBody>> {
        let head = self.head.header(CONTENT_LENGTH, self.body.len());
        head.body(RequestBody::Whole(self.body)).map_err(io::Error::other)
    }

    pub(super) fn into_chunked(self, chunks: Receiver<Bytes>) -> io::Result<hyper::Request<RequestBody>> {
        self.head.body(RequestBody::Chunked(chunks)).map_err(io::Error::other)
    }
}

pub(super) enum RequestBody {
    /// Empty once hyper has taken it.
    Whole(Bytes),
    /// Ends when its sender is dropped. It wakes nobody, because the sender polls hyper after each chunk.
    Chunked(Receiver<Bytes>),
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let chunk = match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => None,
            Self::Whole(bytes) => Some(std::mem::take(bytes)),
            Self::Chunked(chunks) => match chunks.try_recv() {
                Ok(chunk) => Some(chunk),
                Err(TryRecvError::Empty) => return Poll::Pending,
                Err(TryRecvError::Disconnected) => None,
            },
        };
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Chunked(_) => SizeHint::default(),
        }
    }
}
