//! A stream for a short exchange with an agent that may be hostile.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::limits::MAX_SHORT_EXCHANGE_BYTES;

/// Bounds the time and the bytes of all its reads together. A timeout on each read would let a peer
/// go on for ever, a byte at a time.
pub struct Rationed {
    stream: UnixStream,
    deadline: Instant,
    bytes_left: usize,
}

impl Rationed {
    pub fn new(stream: UnixStream, time: Duration) -> Self {
        Self { stream, deadline: Instant::now() + time, bytes_left: MAX_SHORT_EXCHANGE_BYTES }
    }

    pub fn get_ref(&self) -> &UnixStream {
        &self.stream
    }

    pub fn add_time(&mut self, time: Duration) {
        self.deadline += time;
    }

    /// Allows as many bytes again as at the start, for the next reply.
    pub fn renew_bytes(&mut self) {
        self.bytes_left = MAX_SHORT_EXCHANGE_BYTES;
    }

    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
    }
}

impl Read for Rationed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes_left == 0 {
            let message = format!("it sent over {MAX_SHORT_EXCHANGE_BYTES} bytes");
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        let count = (&self.stream).take(self.bytes_left as u64).read(buffer)?;
        self.bytes_left -= count;
        Ok(count)
    }
}

impl Write for Rationed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        // The kernel restarts the timeout for each socket buffer that one call fills, so write no more than
        // one buffer's worth.
        self.stream.write(&bytes[..bytes.len().min(32 << 10)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::client::Client;
    use super::*;

    /// The error of a hello whose answer is the longest frame, in pieces of this size.
    fn greet(piece: usize, gap: Duration, time: Duration) -> String {
        let (ours, mut agent) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            agent.write_all(&[0, 0, 0, 0x40, 0]).unwrap();
            while agent.write_all(&vec![b' '; piece]).is_ok() {
                std::thread::sleep(gap);
            }
        });
        Client::new(Rationed::new(ours, time)).hello("id", "name").unwrap_err().to_string()
    }

    #[test]
    fn an_agent_that_drips_or_floods_its_answer_is_given_up() {
        let dripped = greet(1, Duration::from_millis(10), Duration::from_millis(100));
        assert!(dripped.ends_with("timed out"), "{dripped}");
        let flooded = greet(4096, Duration::ZERO, Duration::from_secs(600));
        assert!(flooded.ends_with("it sent over 65536 bytes"), "{flooded}");
    }
}
