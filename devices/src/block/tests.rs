use std::io::{Read, Write};

use virtio_bindings::virtio_mmio::*;

use super::*;
use crate::GuestRam;
use crate::virtio::conformance::{Subject, suite};
use crate::virtio::fake::{Driver, Part, SEAM, WRITE, clear_dirty, is_dirty};

const SECTORS: u64 = 4096;
const OK: u32 = VIRTIO_BLK_S_OK;

#[derive(Default)]
struct Disk {
    bytes: Vec<u8>,
    failure: Option<ErrorKind>,
    flushes: u32,
    /// Its bitmap is cleared during each read, as by a seal that runs beside the device.
    sealed_ram: Option<GuestRam>,
}

impl Disk {
    fn outcome(&self) -> io::Result<()> {
        match self.failure {
            Some(kind) => Err(kind.into()),
            None => Ok(()),
        }
    }
}

impl Storage for Disk {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read(&mut self, offset: u64, buffers: &mut [IoSliceMut]) -> io::Result<()> {
        self.sealed_ram.iter().for_each(clear_dirty);
        let mut source = &self.bytes[offset as usize..];
        buffers.iter_mut().try_for_each(|buffer| source.read_exact(buffer)).and(self.outcome())
    }

    fn write(&mut self, offset: u64, buffers: &mut [IoSlice]) -> io::Result<()> {
        self.outcome()?;
        let mut target = &mut self.bytes[offset as usize..];
        buffers.iter().try_for_each(|buffer| target.write_all(buffer))
    }

    fn discard(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.bytes[offset as usize..][..length as usize].fill(0);
        self.outcome()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.flushes += 1;
        self.outcome()
    }
}

type Guest = Driver<Block<Disk>>;

impl Subject for Block<Disk> {
    const QUEUE: usize = 0;

    fn make() -> Self {
        Self::new(Disk { bytes: vec![7; SECTORS as usize * 512], ..Disk::default() }).unwrap()
    }

    fn request(guest: &mut Guest) -> Vec<Part> {
        let room = guest.room(512);
        guest.chain(VIRTIO_BLK_T_IN, 0, &[room])
    }
}

suite!(Block<Disk>);

impl Guest {
    fn chain(&mut self, kind: u32, sector: u64, data: &[Part]) -> Vec<Part> {
        let header = self.data(&[u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat());
        let status = self.data(&[0xff]);
        [&[header], data, &[(status.0, 1, WRITE)]].concat()
    }

    fn submit(&mut self, kind: u32, sector: u64, data: &[Part]) -> u64 {
        let chain = self.chain(kind, sector, data);
        self.add(0, &chain);
        chain[chain.len() - 1].0
    }

    /// Returns the status.
    fn ask(&mut self, kind: u32, sector: u64, data: &[Part]) -> u32 {
        let status = self.submit(kind, sector, data);
        self.run();
        self.take_used(0).unwrap();
        self.peek(status, 1)[0].into()
    }

    fn discard(&mut self, sector: u64, sectors: u32, flags: u32) -> u32 {
        let range =
            self.data(&[&sector.to_le_bytes()[..], &sectors.to_le_bytes(), &flags.to_le_bytes()].concat());
        self.ask(VIRTIO_BLK_T_DISCARD, 0, &[range])
    }

    fn disk<R>(&self, f: impl FnOnce(&mut Disk) -> R) -> R {
        self.mmio.with(|block| f(block.storage()))
    }
}

fn guest() -> Guest {
    Driver::started(Block::make())
}

#[test]
fn describes_its_geometry_and_serial_number() {
    let mut guest = guest();
    // Capacity, segments, sector size, topology, and discard's size, segments and alignment.
    let config = [0, 12, 20, 24, 36, 40, 44].map(|offset| guest.get(VIRTIO_MMIO_CONFIG + offset));
    assert_eq!(config, [SECTORS as u32, 254, 512, 8 << 16 | 3, 1 << 22, 1, 8]);
    let room = guest.room(20);
    assert_eq!(guest.ask(VIRTIO_BLK_T_GET_ID, 0, &[room]), OK);
    assert_eq!(guest.peek(room.0, 11), b"ramet-disk\0");
}

#[test]
fn data_round_trips_however_it_is_cut_up() {
    let mut guest = guest();
    let bytes: Vec<u8> = (0..2048).map(|n| (n % 251) as u8).collect();
    let parts: Vec<_> = bytes.chunks(9).map(|chunk| guest.data(chunk)).collect();
    assert_eq!(guest.ask(VIRTIO_BLK_T_OUT, SECTORS - 4, &parts), OK);
    assert!(guest.disk(|disk| disk.bytes.ends_with(&bytes)));

    // A header in two parts, and one buffer across two regions for both the data and the status.
    let (header, ..) = guest.chain(VIRTIO_BLK_T_IN, SECTORS - 4, &[])[0];
    guest.poke(SEAM - 100, &[0xff; 2049]);
    guest.add(0, &[(header, 3, 0), (header + 3, 13, 0), (SEAM - 100, 2049, WRITE)]);
    guest.run();
    assert_eq!(guest.take_used(0), Some((header, 2049)));
    assert_eq!(guest.peek(SEAM - 100, 2049), [&bytes[..], &[0]].concat());
}

#[test]
fn pages_are_marked_after_the_read_even_if_it_fails() {
    for failure in [None, Some(ErrorKind::Other)] {
        let mut guest = guest();
        guest.disk(|disk| (disk.sealed_ram, disk.failure) = (Some(guest.ram.clone()), failure));
        guest.ask(VIRTIO_BLK_T_IN, 0, &[(SEAM - 4096, 8192, WRITE)]);
        let pages = [SEAM - 8192, SEAM - 4096, SEAM, SEAM + 4096];
        assert_eq!(pages.map(|page| is_dirty(&guest.ram, page)), [false, true, true, false]);
    }
}

#[test]
fn requests_outside_the_disk_or_of_part_sectors_fail() {
    let mut guest = guest();
    for (sector, length) in [(SECTORS, 512), (SECTORS - 1, 1024), (u64::MAX, 512), (1 << 55, 512), (0, 511)] {
        assert_eq!(guest.ask(VIRTIO_BLK_T_IN, sector, &[(SEAM, length, WRITE)]), VIRTIO_BLK_S_IOERR);
        assert_eq!(guest.ask(VIRTIO_BLK_T_OUT, sector, &[(SEAM, length, 0)]), VIRTIO_BLK_S_IOERR);
    }
    assert_eq!(guest.discard(SECTORS - 1, 2, 0), VIRTIO_BLK_S_IOERR);
    assert_eq!(guest.discard(0, 8, 1), VIRTIO_BLK_S_UNSUPP);
    assert_eq!(guest.ask(99, 0, &[]), VIRTIO_BLK_S_UNSUPP);
    assert!(guest.disk(|disk| disk.bytes.iter().all(|&byte| byte == 7)));
}

#[test]
fn discard_covers_exactly_its_range() {
    let mut guest = guest();
    assert_eq!(guest.discard(8, 16, 0), OK);
    assert_eq!(guest.disk(|disk| [4095, 4096, 12287, 12288].map(|at| disk.bytes[at])), [7, 0, 0, 7]);
}

#[test]
fn a_failed_flush_reaches_the_guest() {
    let mut guest = guest();
    guest.disk(|disk| disk.failure = Some(ErrorKind::Other));
    assert_eq!(guest.ask(VIRTIO_BLK_T_FLUSH, 0, &[]), VIRTIO_BLK_S_IOERR);
}

#[test]
fn a_write_to_a_full_disk_waits_in_its_ring_and_goes_on_with_no_kick() {
    for full in [ErrorKind::StorageFull, ErrorKind::QuotaExceeded] {
        let mut guest = guest();
        guest.disk(|disk| disk.failure = Some(full));
        let status = guest.submit(VIRTIO_BLK_T_OUT, 0, &[(SEAM, 512, 0)]);
        guest.run();
        assert_eq!((guest.take_used(0), guest.counter("waitsForSpace")), (None, 1));
        guest.disk(|disk| disk.failure = None);
        while guest.take_used(0).is_none() {
            std::thread::sleep(SPACE_RETRY / 4);
            guest.run();
        }
        assert_eq!((guest.peek(status, 1), guest.counter("waitsForSpace")), (vec![0], 0));
    }
}

#[test]
fn writes_are_flushed_only_for_a_driver_that_cannot_flush() {
    let mut guest = guest();
    for (features, flushes) in [(u64::MAX, 0), (!(1 << VIRTIO_BLK_F_FLUSH), 1)] {
        guest.start(features);
        assert_eq!(guest.ask(VIRTIO_BLK_T_OUT, 0, &[(SEAM, 512, 0)]), OK);
        assert_eq!(guest.disk(|disk| disk.flushes), flushes);
    }
}

#[test]
fn a_request_that_would_block_waits_for_a_kick_in_parent_and_child() {
    let mut parent = guest();
    parent.disk(|disk| disk.failure = Some(ErrorKind::WouldBlock));
    let status = parent.submit(VIRTIO_BLK_T_FLUSH, 0, &[]);
    parent.run();
    assert_eq!(parent.take_used(0), None);
    let child = parent.fork(Block::make());
    parent.disk(|disk| disk.failure = None);
    parent.mmio.kick();
    for mut guest in [parent, child] {
        guest.run();
        assert!(guest.take_used(0).is_some());
        assert_eq!(guest.peek(status, 1), [0]);
    }
}

#[test]
fn a_turn_ends_after_a_few_megabytes_and_before_a_flush() {
    let mut guest = guest();
    (0..6).for_each(|_| _ = guest.submit(VIRTIO_BLK_T_IN, 0, &[(SEAM, 1 << 20, WRITE)]));
    guest.submit(VIRTIO_BLK_T_FLUSH, 0, &[]);
    for completed in [4, 6, 7] {
        guest.step();
        assert_eq!(guest.counter("requests"), completed);
    }
}

#[test]
fn restore_refuses_a_disk_of_another_size() {
    let guest = guest();
    let error = guest.restore(Block::new(Disk::default()).unwrap(), &guest.mmio.save()).err().unwrap();
    assert_eq!(
        error.to_string(),
        "cannot restore the block device: the guest knows a disk of 4096 sectors, not 0"
    );
}

#[test]
fn either_rate_limit_holds_requests_back_until_it_is_lifted() {
    let by_bytes =
        RateLimits { disk_bytes_per_second: ramet_protocol::size::Size(1), ..RateLimits::default() };
    for limits in [by_bytes, RateLimits { disk_operations_per_second: 1, ..RateLimits::default() }] {
        let mut guest = Guest::started(Block::make());
        for _ in 0..30 {
            let request = Block::request(&mut guest);
            guest.add(0, &request);
        }
        guest.mmio.with(|block| block.limit(&limits));
        guest.run();
        assert!((1..30).contains(&guest.counter("requests")) && guest.counter("throttled") > 0);
        guest.mmio.with(|block| block.limit(&RateLimits::default()));
        guest.mmio.kick();
        guest.run();
        assert_eq!(guest.counter("requests"), 30);
    }
}

#[test]
fn a_disk_that_grows_tells_its_driver_even_if_it_is_saved_first() {
    let mut guest = guest();
    let room = guest.room(512);
    assert_eq!(guest.ask(VIRTIO_BLK_T_IN, SECTORS, &[room]), VIRTIO_BLK_S_IOERR);
    guest.set(VIRTIO_MMIO_INTERRUPT_ACK, u32::MAX);
    guest.interrupts();

    let bytes = vec![9; 2 * SECTORS as usize * 512];
    guest.mmio.reconfigure(|block| block.storage().bytes = bytes.clone());
    let child = guest.fork(Block::new(Disk { bytes, ..Disk::default() }).unwrap());
    for mut guest in [guest, child] {
        guest.run();
        assert_eq!(guest.interrupts(), 1);
        let registers = [VIRTIO_MMIO_INTERRUPT_STATUS, VIRTIO_MMIO_CONFIG_GENERATION, VIRTIO_MMIO_CONFIG];
        assert_eq!(registers.map(|at| guest.get(at)), [VIRTIO_MMIO_INT_CONFIG, 1, 2 * SECTORS as u32]);
        assert_eq!(guest.ask(VIRTIO_BLK_T_IN, SECTORS, &[room]), OK);
        assert_eq!(guest.peek(room.0, 512), [9; 512]);
    }
}
