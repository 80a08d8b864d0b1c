//! Copying between the host's streams and the guest's servers, on one thread for all of them.
//!
//! A direction reads only once its last read has been written, so a slow reader holds the writer
//! back. The two directions end apart from each other, so a half-close gets through. A connection that
//! is cut on one side is cut on the other: the server gets a reset, and the host no last frame.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use ramet_protocol::agent::frame::{CHUNK_BYTES, HEADER_BYTES, data_header, parse_data_header};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, read};
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{SendFlags, Shutdown, send, shutdown};

use super::bulk::Traffic;

/// The most that a direction reads at once, and so holds, unless the tunnel is a bulk transfer.
const USUAL_READ_BYTES: usize = 64 << 10;
const EVENTS_AT_ONCE: usize = 256;
/// How many reads a direction gets before the other tunnels have their turn.
const READS_IN_A_TURN: usize = 8;

pub struct Tunnels(Arc<Shared>);

struct Shared {
    /// Edge-triggered. An event's data is twice its tunnel's key, plus one on the host's side.
    epoll: OwnedFd,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    tunnels: BTreeMap<u64, Tunnel>,
    last_key: u64,
}

/// Neither socket blocks.
struct Tunnel {
    host: OwnedFd,
    server: OwnedFd,
    to_server: Direction,
    to_host: Direction,
    frames: Unframer,
    traffic: Traffic,
    /// A write has taken the error of the server's reset, so a read will find a plain end.
    was_reset: bool,
}

#[derive(Default)]
struct Direction {
    /// What was read and found no room.
    unsent: VecDeque<u8>,
    /// Nothing follows `unsent`.
    ended: bool,
}

/// Where the host's stream is within a frame.
#[derive(Default)]
struct Unframer {
    header: [u8; HEADER_BYTES],
    header_bytes: usize,
    payload_left: usize,
}

/// How many bytes at the buffer's start are to be sent, and whether they are the last.
type Taken = (usize, bool);

enum Fault {
    SenderCut,
    Refused(Errno),
}

#[derive(PartialEq)]
enum Progress {
    Waiting,
    HasMore,
    Over,
}

impl Tunnels {
    pub fn start() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let shared = Arc::new(Shared { epoll, open: Mutex::default() });
        let served = shared.clone();
        thread::Builder::new().spawn(move || served.run())?;
        Ok(Self(shared))
    }

    /// If the guest has no memory to watch them, both are closed.
    pub fn add(&self, host: OwnedFd, server: OwnedFd) {
        // Until both directions have ended, a close is a reset.
        let _ = set_socket_linger(&server, Some(Duration::ZERO));
        let mut open = self.0.open();
        open.last_key += 1;
        let key = open.last_key;
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        let watch = |socket, data| epoll::add(&self.0.epoll, socket, EventData::new_u64(data), flags);
        if watch(&server, 2 * key).and_then(|()| watch(&host, 2 * key + 1)).is_ok() {
            let (to_server, to_host, frames, traffic) = Default::default();
            open.tunnels
                .insert(key, Tunnel { host, server, to_server, to_host, frames, traffic, was_reset: false });
        }
    }
}

impl Shared {
    fn open(&self) -> MutexGuard<'_, Open> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let mut buffer = vec![0; HEADER_BYTES + CHUNK_BYTES];
        let mut events = Vec::with_capacity(EVENTS_AT_ONCE);
        let mut due = BTreeSet::new();
        loop {
            let timeout = (!due.is_empty()).then(Timespec::default);
            // It fails only when it is interrupted.
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref());
            for epoll::Event { flags, data, .. } in events.drain(..) {
                let key = data.u64() / 2;
                let is_host = data.u64() % 2 == 1;
                // After a fork or a resume: no one is left at the other end.
                if is_host && flags.contains(EventFlags::ERR) {
                    self.open().tunnels.remove(&key);
                }
                due.insert(key);
            }
            due.retain(|key| {
                let tunnels = &mut self.open().tunnels;
                let progress = tunnels.get_mut(key).map(|tunnel| tunnel.advance(&mut buffer));
                if progress == Some(Progress::Over) {
                    tunnels.remove(key);
                }
                progress == Some(Progress::HasMore)
            });
        }
    }
}

impl Tunnel {
    fn advance(&mut self, buffer: &mut [u8]) -> Progress {
        let Self { host, server, to_server, to_host, frames, traffic, was_reset } = self;
        let buffer = if traffic.is_bulk() { buffer } else { &mut buffer[..USUAL_READ_BYTES] };
        let mut count = |(bytes, _): &Taken| traffic.count_on_socket(&*host, *bytes);
        let had_ended = to_server.is_over();
        let inward =
            match to_server.copy(server, buffer, |buffer| frames.read(host, buffer).inspect(&mut count)) {
                Ok(progress) => progress,
                Err(Fault::SenderCut) => return Progress::Over,
                // A server may answer and close before it has read everything. Its answer still counts.
                Err(Fault::Refused(error)) => {
                    // After the server's FIN, the error is EPIPE.
                    *was_reset = error != Errno::PIPE;
                    *to_server = Direction { unsent: VecDeque::new(), ended: true };
                    let _ = shutdown(&*host, Shutdown::Read);
                    Progress::Over
                }
            };
        if inward == Progress::Over && !had_ended {
            let _ = shutdown(&*server, Shutdown::Write);
        }
        match (
            inward,
            to_host
                .copy(host, buffer, |buffer| read_as_frame(server, buffer, *was_reset).inspect(&mut count)),
        ) {
            (_, Err(_)) => Progress::Over,
            (Progress::Over, Ok(Progress::Over)) => {
                let _ = set_socket_linger(&*server, None);
                Progress::Over
            }
            (Progress::HasMore, _) | (_, Ok(Progress::HasMore)) => Progress::HasMore,
            // The host's stream is no longer read, so only a write tells that it has closed.
            (Progress::Over, _) if send_some(host, &[]).is_err() => Progress::Over,
            _ => Progress::Waiting,
        }
    }
}

impl Direction {
    fn is_over(&self) -> bool {
        self.ended && self.unsent.is_empty()
    }

    fn copy(
        &mut self,
        to: &OwnedFd,
        buffer: &mut [u8],
        mut take: impl FnMut(&mut [u8]) -> Result<Taken, Errno>,
    ) -> Result<Progress, Fault> {
        for _ in 0..READS_IN_A_TURN {
            while !self.unsent.is_empty() {
                match send_some(to, self.unsent.make_contiguous()).map_err(Fault::Refused)? {
                    0 => return Ok(Progress::Waiting),
                    sent if sent == self.unsent.len() => self.unsent = VecDeque::new(),
                    sent => _ = self.unsent.drain(..sent),
                }
            }
            if self.ended {
                return Ok(Progress::Over);
            }
            match take(buffer) {
                Err(Errno::AGAIN) => return Ok(Progress::Waiting),
                Err(Errno::INTR) => {}
                Err(_) => return Err(Fault::SenderCut),
                Ok((0, is_last)) => self.ended = is_last,
                Ok((count, is_last)) => {
                    let sent = send_some(to, &buffer[..count]).map_err(Fault::Refused)?;
                    self.unsent = buffer[sent..count].to_vec().into();
                    self.ended = is_last;
                }
            }
        }
        Ok(if self.is_over() { Progress::Over } else { Progress::HasMore })
    }
}

impl Unframer {
    /// Reads some of a header, or of a payload.
    fn read(&mut self, host: &OwnedFd, buffer: &mut [u8]) -> Result<Taken, Errno> {
        let read_some = |room: &mut [u8]| match read(host, room)? {
            0 => Err(Errno::CONNRESET),
            count => Ok(count),
        };
        if self.payload_left > 0 {
            let room = self.payload_left.min(buffer.len());
            let count = read_some(&mut buffer[..room])?;
            self.payload_left -= count;
            return Ok((count, false));
        }
        self.header_bytes += read_some(&mut self.header[self.header_bytes..])?;
        if self.header_bytes < HEADER_BYTES {
            return Ok((0, false));
        }
        self.header_bytes = 0;
        self.payload_left = parse_data_header(self.header).map_err(|_| Errno::PROTO)?;
        Ok((0, self.payload_left == 0))
    }
}

fn read_as_frame(server: &OwnedFd, buffer: &mut [u8], was_reset: bool) -> Result<Taken, Errno> {
    let (header, payload) = buffer.split_at_mut(HEADER_BYTES);
    let count = read(server, payload)?;
    if count == 0 && was_reset {
        return Err(Errno::CONNRESET);
    }
    header.copy_from_slice(&data_header(count));
    Ok((HEADER_BYTES + count, count == 0))
}

fn send_some(to: &OwnedFd, bytes: &[u8]) -> Result<usize, Errno> {
    match send(to, bytes, SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        result => result,
    }
}
