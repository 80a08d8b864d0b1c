//! Whether the client of a TCP connection may be waiting for an answer, judged from the bytes that pass.
//!
//! Plain HTTP/1 says where each answer ends. No other protocol is read, and TLS cannot be. There the server
//! may speak long before it answers, as with session tickets or HTTP/2's settings, and a finished answer looks
//! like a stream that has paused. So such a client waits from its first byte on: to cut a call off is worse
//! than to let a VM sleep late.

mod http;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use http::{Event, NotHttp, Reader};

/// A client with more requests under way than this is no longer followed.
const MAX_PIPELINED: usize = 64;

#[derive(Default)]
pub struct Exchange {
    has_asked: bool,
    /// Set once either side has sent something other than HTTP/1.
    is_opaque: bool,
    requests: Reader,
    answers: Reader,
    /// For each request whose answer is not complete, oldest first: whether its method is `HEAD`.
    unanswered: VecDeque<bool>,
}

impl Exchange {
    pub fn client_sent(&mut self, bytes: &[u8]) {
        self.has_asked |= !bytes.is_empty();
        self.is_opaque = self.is_opaque || self.read_requests(bytes).is_err();
    }

    pub fn server_sent(&mut self, bytes: &[u8]) {
        self.is_opaque = self.is_opaque || self.read_answers(bytes).is_err();
    }

    pub fn may_await_answer(&self) -> bool {
        self.has_asked && (self.is_opaque || !self.unanswered.is_empty() || self.requests.is_in_first_line())
    }

    /// Whether only whole lines of HTTP/1 have passed so far, and so its rules hold.
    pub fn is_http(&self) -> bool {
        !self.is_opaque && !self.requests.is_in_first_line()
    }

    fn read_requests(&mut self, mut bytes: &[u8]) -> Result<(), NotHttp> {
        while let Some(event) = self.requests.read(&mut bytes)? {
            match event {
                // What follows a CONNECT is another protocol.
                Event::Request { method } if method == b"CONNECT" => return Err(NotHttp),
                Event::Request { method } if self.unanswered.len() < MAX_PIPELINED => {
                    self.unanswered.push_back(method == b"HEAD")
                }
                Event::Request { .. } | Event::Answer { .. } => return Err(NotHttp),
                Event::End => {}
            }
        }
        Ok(())
    }

    /// RFC 9112, 6.3, says which answers have no body.
    fn read_answers(&mut self, mut bytes: &[u8]) -> Result<(), NotHttp> {
        while let Some(event) = self.answers.read(&mut bytes)? {
            let is_for_head = *self.unanswered.front().ok_or(NotHttp)?;
            match event {
                Event::Request { .. } | Event::Answer { status: 101 } => return Err(NotHttp),
                Event::Answer { status: 100..200 } => {
                    self.answers.expect_no_body();
                    // Its end takes this entry, and leaves the request's own.
                    self.unanswered.push_front(false);
                }
                Event::Answer { status } if is_for_head || matches!(status, 204 | 304) => {
                    self.answers.expect_no_body()
                }
                Event::Answer { .. } => {}
                Event::End => drop(self.unanswered.pop_front()),
            }
        }
        Ok(())
    }
}
