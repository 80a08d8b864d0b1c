//! A driver for tests, which uses a device as Linux does: through registers and rings alone.

use event_manager::{EventManager, SubscriberOps};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::*;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

use super::{Device, Mmio, MmioState, Registers};
use crate::{Error, GuestRam, Irq, new_event, signal};

pub const RAM_BYTES: u64 = 4 << 20;
/// RAM is two regions that meet here.
pub const SEAM: u64 = RAM_BYTES / 2;
const PAGE: usize = 4096;
/// The rings lie below this address, and buffers above.
pub const HEAP: u64 = 0x10000;
pub const NEXT: u16 = VRING_DESC_F_NEXT as u16;
pub const WRITE: u16 = VRING_DESC_F_WRITE as u16;
pub const INDIRECT: u16 = VRING_DESC_F_INDIRECT as u16;

/// An address, a length and descriptor flags.
pub type Part = (u64, u32, u16);

#[derive(Clone, Default)]
pub struct Ring {
    size: u16,
    pub table: u64,
    pub available: u64,
    used: u64,
    next_descriptor: u16,
    added: u16,
    seen: u16,
}

pub struct Driver<D: Device> {
    pub mmio: Mmio<D>,
    pub ram: GuestRam,
    pub rings: Vec<Ring>,
    interrupt: EventFd,
    event_loop: EventManager<Mmio<D>>,
    event_idx: bool,
    heap: u64,
}

pub fn new_ram() -> GuestRam {
    GuestRam::from_ranges(&[(GuestAddress(0), SEAM as usize), (GuestAddress(SEAM), SEAM as usize)]).unwrap()
}

/// A line whose edges add up in `event`.
pub fn irq_to(event: &EventFd) -> Irq {
    let event = event.try_clone().unwrap();
    Box::new(move || signal(&event))
}

pub fn clear_dirty(ram: &GuestRam) {
    ram.iter().for_each(|region| (**region).bitmap().reset());
}

pub fn is_dirty(ram: &GuestRam, address: u64) -> bool {
    let region = ram.find_region(GuestAddress(address)).unwrap();
    (**region).bitmap().is_addr_set((address - region.start_addr().0) as usize)
}

impl<D: Device> Driver<D> {
    /// A driver that has not touched its device yet.
    pub fn new(device: D, ram: GuestRam) -> Self {
        let interrupt = new_event().unwrap();
        Self::attach(Mmio::new(device, ram.clone(), irq_to(&interrupt)).unwrap(), ram, interrupt)
    }

    pub fn started(device: D) -> Self {
        let mut driver = Self::new(device, new_ram());
        driver.start(u64::MAX);
        driver
    }

    fn attach(mmio: Mmio<D>, ram: GuestRam, interrupt: EventFd) -> Self {
        let mut event_loop = EventManager::new().unwrap();
        event_loop.add_subscriber(mmio.clone());
        Self { mmio, ram, rings: Vec::new(), interrupt, event_loop, event_idx: false, heap: HEAP }
    }

    /// A copy of this guest, on a device that is restored from `state` by way of CBOR.
    pub fn restore(&self, device: D, state: &MmioState<D::State>) -> Result<Self, Error> {
        let mut cbor = Vec::new();
        ciborium::into_writer(state, &mut cbor).unwrap();
        let state = ciborium::from_reader(&cbor[..]).unwrap();
        let ram = new_ram();
        ram.write_slice(&self.peek(0, RAM_BYTES as usize), GuestAddress(0)).unwrap();
        self.restore_on(ram, device, &state)
    }

    pub fn restore_on(&self, ram: GuestRam, device: D, state: &MmioState<D::State>) -> Result<Self, Error> {
        let interrupt = new_event().unwrap();
        let mmio = Mmio::restore(device, ram.clone(), irq_to(&interrupt), state)?;
        let Self { event_idx, heap, .. } = *self;
        Ok(Self { rings: self.rings.clone(), event_idx, heap, ..Self::attach(mmio, ram, interrupt) })
    }

    pub fn fork(&self, device: D) -> Self {
        self.restore(device, &self.mmio.save()).unwrap()
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut bytes = [0; 4];
        self.mmio.read(register.into(), &mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    pub fn offered_features(&self) -> u64 {
        let half = |select| {
            self.set(VIRTIO_MMIO_DEVICE_FEATURES_SEL, select);
            u64::from(self.get(VIRTIO_MMIO_DEVICE_FEATURES))
        };
        half(0) | half(1) << 32
    }

    /// Resets the device, and says whether it then accepts `features`.
    pub fn negotiate(&self, features: u64) -> bool {
        [0, 1, 3].into_iter().for_each(|status| self.set(VIRTIO_MMIO_STATUS, status));
        for select in 0..2 {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, select);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * select)) as u32);
        }
        self.set(VIRTIO_MMIO_STATUS, 11);
        self.get(VIRTIO_MMIO_STATUS) == 11
    }

    /// Initialises the device, with those of its features that are in `wanted`.
    pub fn start(&mut self, wanted: u64) {
        assert!(self.negotiate(self.offered_features() & wanted));
        self.event_idx = wanted & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        self.poke(0, &[0; HEAP as usize]);
        self.rings.clear();
        for index in 0..D::QUEUE_SIZES.len() as u32 {
            self.set(VIRTIO_MMIO_QUEUE_SEL, index);
            let size = self.get(VIRTIO_MMIO_QUEUE_NUM_MAX);
            let table = 0x4000 * index;
            self.set(VIRTIO_MMIO_QUEUE_NUM, size);
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, table);
            self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, table + 0x1000);
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, table + 0x2000);
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
            let size = size as u16;
            let table = u64::from(table);
            self.rings.push(Ring {
                size,
                table,
                available: table + 0x1000,
                used: table + 0x2000,
                ..Ring::default()
            });
        }
        self.set(VIRTIO_MMIO_STATUS, 15);
    }

    pub fn peek(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.ram.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn load<T: ByteValued>(&self, address: u64) -> T {
        self.ram.read_obj(GuestAddress(address)).unwrap()
    }

    /// A buffer for the device to write.
    pub fn room(&mut self, length: usize) -> Part {
        let address = self.heap;
        self.heap += length.next_multiple_of(16) as u64;
        (address, length as u32, WRITE)
    }

    /// A buffer for the device to read.
    pub fn data(&mut self, bytes: &[u8]) -> Part {
        let (address, length, _) = self.room(bytes.len());
        self.poke(address, bytes);
        (address, length, 0)
    }

    /// One descriptor that stands for all of `parts`.
    pub fn indirect(&mut self, parts: &[Part]) -> Part {
        let mut table = Vec::new();
        for (&(address, length, flags), next) in parts.iter().zip(1..) {
            let link = if usize::from(next) < parts.len() { NEXT } else { 0 };
            table.extend(Descriptor::new(address, length, flags | link, next).as_slice());
        }
        let (address, length, _) = self.data(&table);
        (address, length, INDIRECT)
    }

    pub fn add(&mut self, queue: usize, parts: &[Part]) {
        let head = self.rings[queue].next_descriptor;
        for (position, &(address, length, flags)) in parts.iter().enumerate() {
            let ring = &mut self.rings[queue];
            let slot = ring.table + 16 * u64::from(ring.next_descriptor);
            ring.next_descriptor = (ring.next_descriptor + 1) % ring.size;
            let link = if position + 1 < parts.len() { NEXT } else { 0 };
            let descriptor = Descriptor::new(address, length, flags | link, ring.next_descriptor);
            self.poke(slot, descriptor.as_slice());
        }
        self.offer(queue, head);
    }

    /// Makes a chain available, and kicks only if the device has asked for that.
    pub fn offer(&mut self, queue: usize, head: u16) {
        let Ring { size, available, used, added, .. } = self.rings[queue];
        self.poke(available + 4 + 2 * u64::from(added % size), &head.to_le_bytes());
        self.poke(available + 2, &(added + 1).to_le_bytes());
        self.rings[queue].added += 1;
        if !self.event_idx || self.load::<u16>(used + 4 + 8 * u64::from(size)) == added {
            self.set(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32);
        }
    }

    /// The next used chain: the address of its first buffer, and the length that the device gave.
    pub fn take_used(&mut self, queue: usize) -> Option<(u64, u32)> {
        let Ring { size, table, available, used, seen, .. } = self.rings[queue];
        if self.load::<u16>(used + 2) == seen {
            return None;
        }
        let [head, length]: [u32; 2] = self.load(used + 4 + 8 * u64::from(seen % size));
        self.rings[queue].seen += 1;
        self.poke(available + 4 + 2 * u64::from(size), &(seen + 1).to_le_bytes());
        Some((self.load(table + 16 * u64::from(head)), length))
    }

    /// One pass of the event loop. Says whether it had anything to do.
    pub fn step(&mut self) -> bool {
        self.event_loop.run_with_timeout(0).unwrap() > 0
    }

    /// Runs the event loop until it is idle. Every test thereby checks that the device does not spin,
    /// and that it marks each page that it changes.
    pub fn run(&mut self) {
        self.run_watching(RAM_BYTES as usize);
    }

    /// The same, with a look at only the first `bytes` of RAM.
    pub fn run_watching(&mut self, bytes: usize) {
        let before = self.peek(0, bytes);
        clear_dirty(&self.ram);
        assert!((0..2000).any(|_| !self.step()), "the device never goes idle");
        let after = self.peek(0, bytes);
        for (page, (old, new)) in before.chunks(PAGE).zip(after.chunks(PAGE)).enumerate() {
            assert!(old == new || is_dirty(&self.ram, (page * PAGE) as u64), "page {page} is not marked");
        }
    }

    /// How many edges the interrupt has had since the last call.
    pub fn interrupts(&self) -> u64 {
        self.interrupt.read().unwrap_or(0)
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.mmio.counters().into_iter().find(|counter| counter.0 == name).unwrap().1
    }
}
