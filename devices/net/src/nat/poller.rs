//! The NAT's sockets and its one timer, behind one descriptor.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, connect, socket_with};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use super::FlowId;

pub const EVENTS_PER_TURN: usize = 256;

pub struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
    armed_for: Option<Instant>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &timer, EventData::new_u64(FlowId::NONE.0), EventFlags::IN | EventFlags::ET)?;
        Ok(Self { epoll, timer, armed_for: None })
    }

    pub fn event(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// A socket that is connected, or on its way, and whose edges are reported under `id`.
    pub fn connect(
        &self,
        id: FlowId,
        kind: SocketType,
        protocol: Option<Protocol>,
        to: SocketAddr,
    ) -> Result<OwnedFd> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?;
        match connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error),
        }
        let of_streams = if kind == SocketType::STREAM {
            EventFlags::OUT | EventFlags::RDHUP
        } else {
            EventFlags::empty()
        };
        epoll::add(
            &self.epoll,
            &socket,
            EventData::new_u64(id.0),
            EventFlags::IN | EventFlags::ET | of_streams,
        )?;
        Ok(socket)
    }

    pub fn events(&mut self, now: Instant) -> Vec<(FlowId, EventFlags)> {
        self.armed_for.take_if(|armed| *armed <= now);
        let mut events = Vec::with_capacity(EVENTS_PER_TURN);
        // It cannot be interrupted, as it does not wait.
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&Timespec::default()));
        let events: Vec<_> = events.iter().map(|event| (FlowId({ event.data }.u64()), event.flags)).collect();
        self.armed_for.take_if(|_| events.iter().any(|event| event.0 == FlowId::NONE));
        events
    }

    /// Makes sure of an edge at `deadline`, or before.
    pub fn wake_by(&mut self, deadline: Instant, now: Instant) {
        if self.armed_for.is_none_or(|armed| deadline < armed) {
            // Zero would stop the timer.
            let wait = deadline.duration_since(now).max(Duration::from_nanos(1));
            let time = Itimerspec {
                it_interval: Timespec::default(),
                it_value: wait.try_into().unwrap_or_default(),
            };
            self.armed_for =
                timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time).ok().map(|_| deadline);
        }
    }
}
