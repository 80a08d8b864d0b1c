//! Copying between the host's streams and the guest's servers, on one thread for all of them.
//!
//! A direction reads only once its last read has been written, so a slow reader holds the writer
//! back. The two directions end apart from each other, so a half-close gets through.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use ramet_protocol::agent::frame::CHUNK_BYTES;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, read};
use rustix::net::{SendFlags, Shutdown, send, shutdown};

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
}

#[derive(Default)]
struct Direction {
    /// What was read and found no room.
    unsent: Vec<u8>,
    ended: bool,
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
        let mut open = self.0.open();
        open.last_key += 1;
        let key = open.last_key;
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        let watch = |socket, data| epoll::add(&self.0.epoll, socket, EventData::new_u64(data), flags);
        if watch(&server, 2 * key).and_then(|()| watch(&host, 2 * key + 1)).is_ok() {
            let (to_server, to_host) = Default::default();
            open.tunnels.insert(key, Tunnel { host, server, to_server, to_host });
        }
    }
}

impl Shared {
    fn open(&self) -> MutexGuard<'_, Open> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let mut buffer = vec![0; CHUNK_BYTES];
        let mut events = Vec::with_capacity(EVENTS_AT_ONCE);
        let mut due = BTreeSet::new();
        loop {
            let timeout = (!due.is_empty()).then(Timespec::default);
            // It fails only when it is interrupted.
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref());
            for epoll::Event { flags, data, .. } in events.drain(..) {
                let (key, is_host) = (data.u64() / 2, data.u64() % 2 == 1);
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
        let inward = self.to_server.copy(&self.host, &self.server, buffer).unwrap_or_else(|_| {
            // A server may answer and close before it has read everything. Its answer still counts.
            self.to_server = Direction { unsent: Vec::new(), ended: true };
            let _ = shutdown(&self.host, Shutdown::Read);
            Progress::Over
        });
        match (inward, self.to_host.copy(&self.server, &self.host, buffer)) {
            (_, Err(_)) | (Progress::Over, Ok(Progress::Over)) => Progress::Over,
            (Progress::HasMore, _) | (_, Ok(Progress::HasMore)) => Progress::HasMore,
            // Only a write tells a host that has closed from one that has finished sending.
            (Progress::Over, _) if send_some(&self.host, &[]).is_err() => Progress::Over,
            _ => Progress::Waiting,
        }
    }
}

impl Direction {
    /// Fails if `to` takes no more.
    fn copy(&mut self, from: &OwnedFd, to: &OwnedFd, buffer: &mut [u8]) -> Result<Progress, Errno> {
        if self.ended {
            return Ok(Progress::Over);
        }
        for _ in 0..READS_IN_A_TURN {
            while !self.unsent.is_empty() {
                match send_some(to, &self.unsent)? {
                    0 => return Ok(Progress::Waiting),
                    sent => self.unsent = self.unsent.split_off(sent),
                }
            }
            match read(from, &mut *buffer) {
                Err(Errno::AGAIN) => return Ok(Progress::Waiting),
                Err(Errno::INTR) => {}
                Ok(0) | Err(_) => {
                    self.ended = true;
                    let _ = shutdown(to, Shutdown::Write);
                    return Ok(Progress::Over);
                }
                Ok(count) => self.unsent = buffer[send_some(to, &buffer[..count])?..count].to_vec(),
            }
        }
        Ok(Progress::HasMore)
    }
}

fn send_some(to: &OwnedFd, bytes: &[u8]) -> Result<usize, Errno> {
    match send(to, bytes, SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        result => result,
    }
}
