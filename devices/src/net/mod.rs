//! The virtio network device (virtio 1.2, 5.1).
//!
//! A frame is read straight into the guest's buffers. With mergeable ones, enough for the largest
//! frame are joined first, and the frame takes those that it needs.

#[cfg(test)]
mod tests;

use std::io::IoSliceMut;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant, SystemTime};

use ramet_net::{Link, LinkState, Offloads, is_traffic};
use ramet_protocol::net::{GUEST_MAC, RateLimits};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use crate::Error;
use crate::throttle::{Bucket, Timer};
use crate::virtio::{Device, Queue, Turn};

const HEADER_BYTES: usize = size_of::<virtio_net_hdr_v1>();
/// From an Ethernet header alone, to one with a VLAN tag and the largest IP packet.
const FRAME_BYTES: RangeInclusive<usize> = HEADER_BYTES + 14..=HEADER_BYTES + 18 + 65_535;
/// The least that a driver without mergeable buffers may offer (5.1.6.3.1).
const LEAST_UNMERGED_BYTES: usize = 1526;
/// A turn ends after this much in one direction, so that a pause and the guest's interrupt come soon.
const TURN_BYTES: usize = 2 << 20;
/// A guest that sends this much at once has more to follow.
const STREAM_BYTES: usize = 32 << 10;
/// Only a new allowance ends this wait, and that comes with a kick.
const SPENT_WAIT: Duration = Duration::from_secs(1);

pub struct Net {
    link: Box<dyn Link>,
    sent: Direction,
    received: Direction,
    /// The limit on bytes in both directions together. The frame that crosses it still goes through.
    allowance: Option<u64>,
    /// Set once traffic is stopped for good, whatever allowance comes later.
    is_closed: bool,
    timer: Timer,
    dropped: u64,
    is_streaming: bool,
    last_traffic: Option<SystemTime>,
}

#[derive(Default)]
struct Direction {
    bucket: Bucket,
    bytes: u64,
    frames: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetState {
    pub link: LinkState,
}

/// What one turn has done in one direction.
#[derive(Default)]
struct Moved {
    bytes: usize,
    traffic: bool,
    /// How long the rate limit holds back the next frame.
    wait: Option<Duration>,
}

impl Direction {
    fn count(&mut self, frame_bytes: usize, moved: &mut Moved, now: Instant) {
        let bytes = frame_bytes.saturating_sub(HEADER_BYTES) as u64;
        self.bucket.spend(bytes, now);
        self.bytes += bytes;
        self.frames += 1;
        moved.bytes += frame_bytes;
    }
}

impl Net {
    pub fn new(link: Box<dyn Link>) -> Result<Self, Error> {
        let (sent, received) = Default::default();
        Ok(Self {
            link,
            sent,
            received,
            allowance: None,
            is_closed: false,
            timer: Timer::new()?,
            dropped: 0,
            is_streaming: false,
            last_traffic: None,
        })
    }

    /// A change must be followed by a kick.
    pub fn link(&mut self) -> &mut dyn Link {
        &mut *self.link
    }

    /// This must be followed by a kick.
    pub fn limit(&mut self, limits: &RateLimits) {
        self.sent.bucket.set_rate(limits.network_bytes_per_second.0);
        self.received.bucket.set_rate(limits.network_bytes_per_second.0);
    }

    /// This must be followed by a kick.
    pub fn allow(&mut self, bytes: Option<u64>) {
        self.allowance = bytes;
    }

    /// Stops all traffic for good if there is an allowance, and then returns how much there has been.
    pub fn close_if_metered(&mut self) -> Option<u64> {
        self.is_closed |= self.allowance.is_some();
        self.is_closed.then_some(self.sent.bytes + self.received.bytes)
    }

    /// How long the next frame of a direction is held back, if it is.
    fn wait(&self, direction: &Direction, now: Instant) -> Option<Duration> {
        let is_spent = self.allowance.is_some_and(|bytes| self.sent.bytes + self.received.bytes >= bytes);
        (is_spent || self.is_closed).then_some(SPENT_WAIT).or_else(|| direction.bucket.wait(now))
    }

    /// Whether the guest's last frames came in bulk.
    pub fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    fn take_frames(&mut self, queue: &mut Queue, now: Instant) -> Moved {
        let mut moved = Moved::default();
        while moved.bytes < TURN_BYTES
            && let Some(request) = queue.pop()
        {
            moved.wait = self.wait(&self.sent, now);
            if moved.wait.is_some() {
                queue.put_back(request);
                break;
            }
            let length = request.readable.len();
            if !FRAME_BYTES.contains(&length) {
                queue.reject(request);
                continue;
            }
            let sent = request.readable.read_with(|frame| {
                moved.traffic = moved.traffic || is_traffic(frame);
                self.link.send(frame)
            });
            self.sent.count(length, &mut moved, now);
            if sent.is_ok() { queue.complete(request, 0) } else { queue.reject(request) }
        }
        if moved.bytes > 0 {
            self.is_streaming = moved.bytes >= STREAM_BYTES;
        }
        moved
    }

    fn give_frames(&mut self, queue: &mut Queue, features: u64, now: Instant) -> Moved {
        let (least, wanted) = match features & 1 << VIRTIO_NET_F_MRG_RXBUF {
            0 => (LEAST_UNMERGED_BYTES, LEAST_UNMERGED_BYTES),
            _ => (HEADER_BYTES, *FRAME_BYTES.end()),
        };
        let mut moved = Moved::default();
        while moved.bytes < TURN_BYTES && self.link.may_have_frames() && queue.gather(least, wanted) {
            moved.wait = self.wait(&self.received, now);
            let length = queue.fill_gathered(|room, chains_for| {
                let length = moved.wait.is_none().then(|| self.link.receive(room))??;
                set_buffer_count(room, length, chains_for(length) as u16);
                moved.traffic = moved.traffic || is_traffic(room);
                Some(length)
            });
            let Some(length) = length else { break };
            self.received.count(length, &mut moved, now);
        }
        moved
    }
}

fn set_buffer_count(room: &mut [IoSliceMut], length: usize, count: u16) {
    let frame = room.iter_mut().flat_map(|piece| piece.iter_mut()).take(length);
    let field = frame.skip(offset_of!(virtio_net_hdr_v1, num_buffers));
    field.zip(count.to_le_bytes()).for_each(|(byte, value)| *byte = value);
}

impl Device for Net {
    type State = NetState;

    const NAME: &'static str = "network";
    const ID: u32 = VIRTIO_ID_NET;
    const FEATURES: u64 = 1 << VIRTIO_NET_F_MAC
        | 1 << VIRTIO_NET_F_MTU
        | 1 << VIRTIO_NET_F_MRG_RXBUF
        | 1 << VIRTIO_NET_F_CSUM
        | 1 << VIRTIO_NET_F_HOST_TSO4
        | 1 << VIRTIO_NET_F_GUEST_CSUM
        | 1 << VIRTIO_NET_F_GUEST_TSO4;
    const QUEUE_SIZES: &'static [u16] = &[256, 256];

    /// The status and the number of queue pairs, between the two, belong to other features.
    fn config(&self) -> Vec<u8> {
        [&GUEST_MAC[..], &[0; 4], &self.link.mtu().to_le_bytes()].concat()
    }

    fn host_event(&self) -> Option<RawFd> {
        Some(self.link.event().as_raw_fd())
    }

    fn timer_event(&self) -> Option<RawFd> {
        Some(self.timer.event())
    }

    fn process(&mut self, queues: &mut [Queue], features: u64) -> Turn {
        let [to_guest, from_guest] = queues else { unreachable!("there are two queue sizes") };
        let now = Instant::now();
        let checksum = features & 1 << VIRTIO_NET_F_GUEST_CSUM != 0;
        let segmentation = checksum && features & 1 << VIRTIO_NET_F_GUEST_TSO4 != 0;
        let has_more = self.link.poll(now, Offloads { checksum, segmentation });
        let both = [self.take_frames(from_guest, now), self.give_frames(to_guest, features, now)];
        self.dropped = to_guest.malformed + from_guest.malformed;
        if both.iter().any(|moved| moved.traffic) {
            self.last_traffic = Some(SystemTime::now());
        }
        if let Some(wait) = both.iter().filter_map(|moved| moved.wait).min() {
            self.timer.wake_after(wait);
        }
        if has_more || both.iter().any(|moved| moved.bytes >= TURN_BYTES) { Turn::Again } else { Turn::Done }
    }

    fn reset(&mut self) {
        self.link.reset();
    }

    fn save(&self) -> NetState {
        NetState { link: self.link.save() }
    }

    fn load(&mut self, state: &NetState) -> Result<(), String> {
        self.link.load(&state.link);
        Ok(())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let last_traffic =
            self.last_traffic.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let mut counters = vec![
            ("sentBytes", self.sent.bytes),
            ("sentFrames", self.sent.frames),
            ("receivedBytes", self.received.bytes),
            ("receivedFrames", self.received.frames),
            ("dropped", self.dropped),
            ("throttled", self.timer.waits),
            ("lastTrafficUnixMillis", last_traffic.unwrap_or_default().as_millis() as u64),
        ];
        counters.extend(self.link.counters());
        counters
    }
}
