//! A stream to the host, read and written without ever waiting.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use ramet_protocol::agent::frame::{self, Frame, Kind};
use ramet_protocol::agent::{Answer, Reply};
use ramet_protocol::limits::LAST_INPUT_SECONDS;
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::{Errno, ioctl_fionbio};

use super::bulk::Traffic;
use super::inbox::Inbox;
use super::{Interest, Key, readable};

const LAST_INPUT_TIME: Duration = Duration::from_secs(LAST_INPUT_SECONDS);

pub struct Connection {
    /// Absent once closed.
    stream: Option<OwnedFd>,
    serial: Option<Serial>,
    traffic: Traffic,
    inbox: Inbox,
    outbox: Vec<u8>,
    /// How much of `outbox` has been written.
    sent: usize,
    /// The command whose output this connection gets, and whose input it gives.
    pub following: Option<Key>,
    /// Whether it closes as soon as the host has disconnected, even if input is still waiting.
    pub closes_on_hangup: bool,
    /// Whether the command that it follows still gets the input of a host that has left.
    pub keeps_input: bool,
    /// Once that host has left: when its input is dropped, unless the command takes more of it.
    deadline: Option<Instant>,
    /// Whether it gets an answer to each input frame instead of the command's output.
    pub only_feeds: bool,
    pub carries_calls: bool,
}

/// A serial port outlives its host's connections. Between them it polls as ready all the time, so
/// the wait for the next one goes through an edge-triggered epoll.
struct Serial {
    changes: OwnedFd,
    hung_up: bool,
}

impl Connection {
    pub fn new(stream: OwnedFd) -> Self {
        Self {
            stream: Some(stream),
            serial: None,
            traffic: Traffic::default(),
            inbox: Inbox::default(),
            outbox: Vec::new(),
            sent: 0,
            following: None,
            closes_on_hangup: false,
            keeps_input: false,
            deadline: None,
            only_feeds: false,
            carries_calls: false,
        }
    }

    pub fn serial(port: OwnedFd) -> io::Result<Self> {
        ioctl_fionbio(&port, true)?;
        let changes = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(
            &changes,
            &port,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN | epoll::EventFlags::ET,
        )?;
        Ok(Self { serial: Some(Serial { changes, hung_up: false }), ..Self::new(port) })
    }

    pub fn is_open(&self) -> bool {
        self.stream.is_some()
    }

    pub fn is_serial(&self) -> bool {
        self.serial.is_some()
    }

    /// Whether the host has yet to take something.
    pub fn is_behind(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether the host gets the output of the command that it follows.
    pub fn is_reading(&self) -> bool {
        !self.only_feeds && self.deadline.is_none()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn enforce_deadline(&mut self, now: Instant) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.close();
        }
    }

    pub fn interest(&self) -> Option<Interest<'_>> {
        if let Some(Serial { changes, hung_up: true }) = &self.serial {
            return Some(readable(changes));
        }
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.inbox.wants_more());
        flags.set(PollFlags::OUT, self.is_behind());
        flags.set(PollFlags::RDHUP, self.closes_on_hangup);
        Some((self.stream.as_ref()?.as_fd(), flags)).filter(|_| !flags.is_empty())
    }

    pub fn on_ready(&mut self) {
        if let Some(serial) = self.serial.as_mut().filter(|serial| serial.hung_up) {
            let _ = epoll::wait(&serial.changes, &mut [MaybeUninit::uninit(); 1], Some(&Timespec::default()));
            serial.hung_up = false;
        }
        if let Some(stream) = self.stream.as_ref().filter(|_| self.inbox.wants_more()) {
            match self.inbox.read(stream) {
                Some(count) => self.traffic.count_on_socket(stream, count),
                None => self.close(),
            }
        } else if self.closes_on_hangup && self.host_has_left() {
            self.close();
        }
    }

    fn host_has_left(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| {
            poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
        })
    }

    pub fn next_frame(&mut self) -> Option<Frame> {
        let frame = self.inbox.next_frame().map_err(|_| self.close()).ok()??;
        self.deadline = self.deadline.map(|_| Instant::now() + LAST_INPUT_TIME);
        Some(frame)
    }

    pub fn reply(&mut self, reply: &Reply) {
        match frame::message(reply) {
            Ok(message) => self.outbox.extend(message),
            Err(error) => self.reply(&Reply::Failed(error.into())),
        }
    }

    /// Answers a call from a program in the guest.
    pub fn answer(&mut self, answer: &Answer) {
        self.outbox.extend(frame::message(answer).unwrap_or_default());
        self.flush();
    }

    pub fn unread_bytes(&self) -> usize {
        self.inbox.unread_bytes()
    }

    pub fn data(&mut self, kind: Kind, bytes: &[u8]) {
        frame::put_data(&mut self.outbox, kind, bytes);
    }

    pub fn flush(&mut self) {
        while let Some(stream) = self.stream.as_ref().filter(|_| self.sent < self.outbox.len()) {
            match rustix::io::write(stream, &self.outbox[self.sent..]) {
                Ok(0) | Err(Errno::AGAIN | Errno::INTR) => return,
                Ok(count) => {
                    self.sent += count;
                    self.traffic.count_on_socket(stream, count);
                }
                Err(_) if self.keeps_input && self.following.is_some() => {
                    self.deadline.get_or_insert_with(|| Instant::now() + LAST_INPUT_TIME);
                    break;
                }
                Err(_) => self.close(),
            }
        }
        self.outbox.clear();
        self.sent = 0;
    }

    pub fn duplicate_stream(&self) -> io::Result<OwnedFd> {
        self.stream.as_ref().ok_or(io::ErrorKind::NotConnected)?.try_clone()
    }

    pub fn close(&mut self) {
        self.inbox = Inbox::default();
        self.outbox = Vec::new();
        self.sent = 0;
        self.following = None;
        self.carries_calls = false;
        self.deadline = None;
        match &mut self.serial {
            Some(serial) => serial.hung_up = true,
            None => self.stream = None,
        }
    }
}
