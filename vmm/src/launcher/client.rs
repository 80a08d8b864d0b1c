//! The client of one request.

use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Client<'a>(pub &'a UnixStream);

impl Client<'_> {
    /// Fails if the client has hung up. It then takes its request to have failed, and may have cleared
    /// up after it, so the request must not take effect later. One that has only finished sending
    /// still waits.
    pub fn check(self) -> Result<()> {
        let mut hung_up = [PollFd::new(self.0, PollFlags::HUP)];
        match poll(&mut hung_up, Some(&Timespec::default())) {
            Ok(1..) => Err(Error::wrong_state("its client has left")),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_has_left_when_it_closes_and_not_when_it_stops_sending() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(Client(&ours).check().is_ok());
        theirs.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(Client(&ours).check().is_err());
    }
}
