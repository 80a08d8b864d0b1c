//! The far end of a guest's connection.
//!
//! What it sends is only peeked at, and stays in the host's socket until the guest acknowledges it.
//! So the NAT needs no buffer to retransmit from, and a guest that does not read holds its peer back.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, recvmsg, sendmsg, shutdown,
    sockopt,
};

use crate::dns::session::Session;
use crate::frame;

/// The guest's own keep-alives end at the NAT, so the host's socket must find a peer that is gone.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// Before Linux 6.9 a peek starts at the first byte, so all that is in flight is copied again.
const MAX_REREAD_BYTES: usize = 256 << 10;

pub enum Peer {
    Socket {
        socket: OwnedFd,
        /// Where the kernel's next peek starts, if it can be told.
        peek_offset: Option<usize>,
    },
    Dns(Session),
}

impl Peer {
    pub fn socket(socket: OwnedFd) -> Result<Self> {
        // The guest's TCP has already batched its writes as it saw fit.
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_socket_oobinline(&socket, true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        // Until the guest has finished, a close is a reset: a cut stream must not look whole.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        Ok(Self::Socket { peek_offset: set_peek_offset(&socket, 0).ok().map(|()| 0), socket })
    }

    /// Whether each peek starts at the first byte. It then stops at an urgent mark until all before
    /// that is consumed, so finding nothing new does not mean that there is nothing.
    pub fn rereads(&self) -> bool {
        matches!(self, Self::Socket { peek_offset: None, .. })
    }

    pub fn max_in_flight(&self) -> usize {
        if self.rereads() { MAX_REREAD_BYTES } else { usize::MAX }
    }

    /// Returns how much it took, which may be nothing.
    pub fn write(&mut self, data: &[IoSlice]) -> Result<usize> {
        or_nothing(match self {
            Self::Socket { socket, .. } => {
                sendmsg(socket, data, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
            }
            Self::Dns(session) => session.write(data),
        })
    }

    pub fn end_writing(&mut self) -> Result<()> {
        match self {
            Self::Socket { socket, .. } => {
                sockopt::set_socket_linger(&socket, None).and_then(|()| shutdown(socket, Shutdown::Write))
            }
            Self::Dns(session) => {
                session.input_ended = true;
                Ok(())
            }
        }
    }

    /// Copies what follows the first `offset` bytes, which may be nothing.
    pub fn peek(&mut self, offset: usize, room: &mut [IoSliceMut]) -> Result<usize> {
        let peek = |socket: &OwnedFd, room: &mut [IoSliceMut]| {
            let message = recvmsg(socket, room, &mut RecvAncillaryBuffer::default(), RecvFlags::PEEK);
            or_nothing(message.map(|message| message.bytes))
        };
        match self {
            Self::Socket { socket, peek_offset: Some(position) } => {
                if *position != offset {
                    set_peek_offset(socket, offset)?;
                    *position = offset;
                }
                peek(socket, room).inspect(|count| *position += count)
            }
            Self::Socket { socket, peek_offset: None } => {
                let mut skipped = vec![0; offset];
                let mut all = vec![IoSliceMut::new(&mut skipped)];
                all.extend(room.iter_mut().map(|piece| IoSliceMut::new(piece)));
                Ok(peek(socket, &mut all)?.saturating_sub(offset))
            }
            Self::Dns(session) => Ok(frame::fill(room, session.output.get(offset..).unwrap_or_default())),
        }
    }

    /// Lets go of the first `count` bytes, which have been peeked at.
    pub fn consume(&mut self, count: usize) -> Result<()> {
        match self {
            Self::Socket { socket, peek_offset } => {
                *peek_offset = peek_offset.map(|position| position.saturating_sub(count));
                let mut left = count;
                while left > 0 {
                    // SAFETY: with `MSG_TRUNC`, TCP discards the bytes and uses no buffer (tcp(7)).
                    let done = unsafe {
                        libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), left, libc::MSG_TRUNC)
                    };
                    left -= usize::try_from(done).ok().filter(|done| *done > 0).ok_or(Errno::IO)?;
                }
            }
            Self::Dns(session) => session.output = session.output.split_off(count.min(session.output.len())),
        }
        Ok(())
    }
}

fn or_nothing(result: Result<usize>) -> Result<usize> {
    if result == Err(Errno::AGAIN) { Ok(0) } else { result }
}

fn set_peek_offset(socket: &OwnedFd, offset: usize) -> Result<()> {
    #[cfg(any(test, feature = "fuzzing"))]
    if crate::fake::LACKS_PEEK_OFFSET.get() {
        return Err(Errno::OPNOTSUPP);
    }
    let offset = libc::c_int::try_from(offset).map_err(|_| Errno::RANGE)?;
    let value = (&raw const offset).cast();
    let size = size_of_val(&offset) as libc::socklen_t;
    // SAFETY: the option reads one `int`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEEK_OFF, value, size) } {
        0 => Ok(()),
        _ => Err(Errno::OPNOTSUPP),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn the_hosts_socket_looks_for_a_peer_that_is_gone() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _peer = Peer::socket(stream.try_clone().unwrap().into()).unwrap();
        assert_eq!(
            (sockopt::socket_keepalive(&stream), sockopt::tcp_keepidle(&stream)),
            (Ok(true), Ok(KEEPALIVE))
        );
    }

    #[test]
    fn peeking_works_whether_or_not_the_kernel_keeps_an_offset() {
        let kinds: [fn(OwnedFd) -> Peer; 2] =
            [|socket| Peer::socket(socket).unwrap(), |socket| Peer::Socket { socket, peek_offset: None }];
        for kind in kinds {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut peer = kind(TcpStream::connect(listener.local_addr().unwrap()).unwrap().into());
            listener.accept().unwrap().0.write_all(b"abcdefgh").unwrap();
            let peek = |peer: &mut Peer, offset| {
                let mut room = [0; 3];
                let count = peer.peek(offset, &mut [IoSliceMut::new(&mut room)]).unwrap();
                String::from_utf8_lossy(&room[..count]).into_owned()
            };
            assert_eq!([0, 3, 1].map(|offset| peek(&mut peer, offset)), ["abc", "def", "bcd"]);
            peer.consume(5).unwrap();
            assert_eq!([0, 1, 3].map(|offset| peek(&mut peer, offset)), ["fgh", "gh", ""]);
        }
    }
}
