//! The guest's TCP connection to the NAT's DNS server. Its queries are answered one at a time.

use std::io::IoSlice;

use rustix::io::{Errno, Result};

use super::message::{MAX_QUERY_BYTES, first_in_stream, with_length};
use crate::frame;

const MAX_INPUT_BYTES: usize = 2 + MAX_QUERY_BYTES;

#[derive(Default)]
pub struct Session {
    input: Vec<u8>,
    pub output: Vec<u8>,
    is_waiting: bool,
    pub input_ended: bool,
}

impl Session {
    pub fn write(&mut self, data: &[IoSlice]) -> Result<usize> {
        match MAX_INPUT_BYTES - self.input.len() {
            0 if first_in_stream(&self.input).is_none() => Err(Errno::MSGSIZE),
            0 => Err(Errno::AGAIN),
            room => {
                let taken = frame::copy(data, 0..room);
                self.input.extend(&taken);
                Ok(taken.len())
            }
        }
    }

    /// Each must be followed by [`Session::answer`].
    pub fn next_query(&mut self) -> Option<Vec<u8>> {
        let is_free = !self.is_waiting && self.output.len() < MAX_INPUT_BYTES;
        let query = first_in_stream(&self.input).filter(|_| is_free)?.to_vec();
        self.input.drain(..2 + query.len());
        self.is_waiting = true;
        Some(query)
    }

    pub fn answer(&mut self, reply: &[u8]) {
        self.is_waiting = false;
        self.output.extend(with_length(reply));
    }

    pub fn is_over(&self) -> bool {
        self.input_ended && !self.is_waiting && first_in_stream(&self.input).is_none()
    }
}
