//! A device on the MMIO transport, and its place in the event loop.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::EventFd;

use super::{Device, Queue, Turn};
use crate::{Error, GuestRam, Irq, clear, new_event, signal};

/// The tag of a device's own descriptor in the event loop. A queue's event has the queue's index.
const HOST_EVENT: u32 = u32::MAX;

/// A virtio device behind MMIO registers (virtio 1.2, 4.2). Clones are handles to the same device.
pub struct Mmio<D: Device>(pub(super) Arc<Shared<D>>);

/// A vCPU can reach every field but `locked` while the device is busy, as in a long flush.
pub(super) struct Shared<D> {
    locked: Mutex<Locked<D>>,
    config: Mutex<Config>,
    /// Written only under the lock.
    pub status: AtomicU32,
    pub interrupt_status: AtomicU32,
    pub bad_accesses: AtomicU64,
    interrupt: Irq,
    queue_events: Vec<EventFd>,
}

pub(super) struct Config {
    pub bytes: Vec<u8>,
    /// Lets a driver see that a field changed between two of its reads (virtio 1.2, 2.5.1).
    pub generation: u32,
}

pub(super) struct Locked<D> {
    pub device: D,
    pub queues: Vec<Queue>,
    pub driver_features: u64,
    pub device_features_select: u32,
    pub driver_features_select: u32,
    pub queue_select: u32,
    /// The configuration has changed, or the driver had yet to acknowledge an interrupt when the state was saved.
    pub owes_interrupt: bool,
    interrupts: u64,
}

impl<D: Device> Mmio<D> {
    pub(super) const FEATURES: u64 = D::FEATURES
        | 1 << VIRTIO_F_VERSION_1
        | 1 << VIRTIO_RING_F_EVENT_IDX
        | 1 << VIRTIO_RING_F_INDIRECT_DESC;

    pub fn new(device: D, ram: GuestRam, interrupt: Irq) -> Result<Self, Error> {
        let ram = Arc::new(ram);
        let queue = |&size| {
            let ring = virtio_queue::Queue::new(size).expect("a queue's size is a power of two");
            Queue::new(ring, ram.clone())
        };
        Ok(Self(Arc::new(Shared {
            config: Mutex::new(Config { bytes: device.config(), generation: 0 }),
            status: AtomicU32::new(0),
            interrupt_status: AtomicU32::new(0),
            bad_accesses: AtomicU64::new(0),
            interrupt,
            queue_events: D::QUEUE_SIZES.iter().map(|_| new_event()).collect::<Result<_, _>>()?,
            locked: Mutex::new(Locked {
                device,
                queues: D::QUEUE_SIZES.iter().map(queue).collect(),
                driver_features: 0,
                device_features_select: 0,
                driver_features_select: 0,
                queue_select: 0,
                owes_interrupt: false,
                interrupts: 0,
            }),
        })))
    }

    /// Signalling one has the effect of writing its index to [`super::QUEUE_NOTIFY`].
    pub fn queue_events(&self) -> &[EventFd] {
        &self.0.queue_events
    }

    /// Lends the device, between two of its turns.
    pub fn with<R>(&self, f: impl FnOnce(&mut D) -> R) -> R {
        f(&mut self.lock().device)
    }

    /// Like [`Mmio::with`], for a change to the configuration space. The next turn tells the driver.
    pub fn reconfigure<R>(&self, f: impl FnOnce(&mut D) -> R) -> R {
        let mut locked = self.lock();
        let result = f(&mut locked.device);
        let mut config = self.config();
        *config = Config { bytes: locked.device.config(), generation: config.generation.wrapping_add(1) };
        // A driver that is still starting may have read the old value already.
        if self.0.status.load(Ordering::SeqCst) != 0 {
            self.0.interrupt_status.fetch_or(VIRTIO_MMIO_INT_CONFIG, Ordering::SeqCst);
            locked.owes_interrupt = true;
            self.kick();
        }
        result
    }

    /// Has the device look at every queue.
    pub fn kick(&self) {
        self.queue_events().iter().for_each(signal);
    }

    /// Totals since this process made the device. Waits for a turn that is under way.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let locked = self.lock();
        let mut counters = vec![
            ("requests", locked.queues.iter().map(|queue| queue.completed).sum()),
            ("malformedChains", locked.queues.iter().map(|queue| queue.malformed).sum()),
            ("badRegisterAccesses", self.0.bad_accesses.load(Ordering::Relaxed)),
            ("interrupts", locked.interrupts),
        ];
        counters.extend(locked.device.counters());
        counters
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Locked<D>> {
        self.0.locked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn config(&self) -> MutexGuard<'_, Config> {
        self.0.config.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the device one turn, and raises at most one interrupt for all of it.
    fn take_turn(&self) -> Turn {
        let locked = &mut *self.lock();
        let mut interrupt = std::mem::take(&mut locked.owes_interrupt);
        let mut turn = Turn::Done;
        if self.0.status.load(Ordering::SeqCst) & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            locked.queues.iter_mut().for_each(Queue::begin_turn);
            turn = locked.device.process(&mut locked.queues, locked.driver_features);
            for queue in &mut locked.queues {
                if queue.needs_interrupt() {
                    self.0.interrupt_status.fetch_or(VIRTIO_MMIO_INT_VRING, Ordering::SeqCst);
                    interrupt = true;
                }
                if queue.turn() == Turn::Again {
                    turn = Turn::Again;
                }
            }
        }
        if interrupt {
            locked.interrupts += 1;
            (self.0.interrupt)();
        }
        turn
    }
}

impl<D: Device> Clone for Mmio<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Device> MutEventSubscriber for Mmio<D> {
    fn init(&mut self, ops: &mut EventOps) {
        let queues = self.queue_events().iter().zip(0..);
        let queues = queues.map(|(event, index)| Events::with_data(event, index, EventSet::IN));
        let host = self.with(|device| [device.host_event(), device.timer_event()]).into_iter().flatten();
        let host =
            host.map(|fd| Events::with_data_raw(fd, HOST_EVENT, EventSet::IN | EventSet::EDGE_TRIGGERED));
        for events in queues.chain(host) {
            ops.add(events).expect("the event loop takes a device's descriptors");
        }
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        if let Some(event) = self.queue_events().get(events.data() as usize) {
            clear(event);
        }
        if self.take_turn() == Turn::Again {
            signal(&self.queue_events()[0]);
        }
    }
}
