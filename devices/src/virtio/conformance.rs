//! What every virtio device must do. A device's tests invoke [`suite`].

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use virtio_bindings::virtio_config::{VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::desc::split::Descriptor;
use vm_memory::ByteValued;

use super::fake::{Driver, HEAP, INDIRECT, NEXT, Part, RAM_BYTES, WRITE, new_ram};
use super::{Device, MmioState, Registers};
use crate::Error;

pub trait Subject: Device + Sized {
    /// A queue whose requests the device completes at once.
    const QUEUE: usize;

    fn make() -> Self;

    /// A valid request for that queue.
    fn request(driver: &mut Driver<Self>) -> Vec<Part>;
}

macro_rules! suite {
    ($device:ty) => {
        $crate::virtio::conformance::suite!($device:
            accepts_only_features_that_it_offers
            serves_nothing_until_the_driver_is_ready
            works_again_after_a_reset_and_without_event_idx
            raises_one_interrupt_for_a_batch_and_none_unasked
            follows_indirect_descriptors
            answers_interrupt_registers_while_busy
            restored_copy_and_original_both_go_on
            refuses_bad_saved_state
            returns_and_counts_malformed_chains
            survives_garbage_rings
            survives_garbage_register_accesses
        );
    };
    ($device:ty: $($test:ident)*) => {
        $(#[test] fn $test() { $crate::virtio::conformance::$test::<$device>() })*
    };
}
pub(crate) use suite;

fn submit<D: Subject>(driver: &mut Driver<D>) {
    let request = D::request(driver);
    driver.add(D::QUEUE, &request);
}

fn assert_serves<D: Subject>(driver: &mut Driver<D>) {
    let before = driver.counter("requests");
    submit(driver);
    driver.run();
    assert!(driver.take_used(D::QUEUE).is_some());
    assert_eq!(driver.counter("requests"), before + 1);
    assert!(driver.interrupts() > 0);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 1);
}

fn for_seeded_cases<S: Strategy>(strategy: S, test: impl Fn(S::Value)) {
    let config =
        Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let case = |value| {
        test(value);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, case).unwrap();
}

pub fn accepts_only_features_that_it_offers<D: Subject>() {
    let driver = Driver::new(D::make(), new_ram());
    let identity = [VIRTIO_MMIO_MAGIC_VALUE, VIRTIO_MMIO_VERSION, VIRTIO_MMIO_DEVICE_ID];
    assert_eq!(identity.map(|register| driver.get(register)), [0x7472_6976, 2, D::ID]);
    let offered = driver.offered_features();
    let common = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;
    assert_eq!(offered & common, common);
    assert!(driver.negotiate(offered));
    assert!(!driver.negotiate(offered | 1 << VIRTIO_F_RING_PACKED));
    assert!(!driver.negotiate(offered & !(1 << VIRTIO_F_VERSION_1)));
    driver.set(VIRTIO_MMIO_QUEUE_SEL, D::QUEUE_SIZES.len() as u32);
    assert_eq!(driver.get(VIRTIO_MMIO_QUEUE_NUM_MAX), 0);
}

pub fn serves_nothing_until_the_driver_is_ready<D: Subject>() {
    let driver = Driver::started(D::make());
    let mut driver = driver.restore(D::make(), &MmioState { status: 11, ..driver.mmio.save() }).unwrap();
    submit(&mut driver);
    driver.run();
    assert_eq!(driver.take_used(D::QUEUE), None);
    driver.set(VIRTIO_MMIO_STATUS, 15);
    driver.run();
    assert!(driver.take_used(D::QUEUE).is_some());
}

pub fn works_again_after_a_reset_and_without_event_idx<D: Subject>() {
    let mut driver = Driver::new(D::make(), new_ram());
    let fresh = driver.mmio.save();
    for features in [u64::MAX, !(1 << VIRTIO_RING_F_EVENT_IDX), u64::MAX] {
        driver.start(features);
        // More than once round a small ring.
        (0..40).for_each(|_| assert_serves(&mut driver));
        assert_eq!(driver.counter("badRegisterAccesses"), 0);
        driver.set(VIRTIO_MMIO_STATUS, 0);
        assert_eq!(driver.mmio.save(), fresh);
    }
}

pub fn raises_one_interrupt_for_a_batch_and_none_unasked<D: Subject>() {
    let mut driver = Driver::started(D::make());
    (0..4).for_each(|_| submit(&mut driver));
    driver.run();
    assert_eq!((driver.counter("requests"), driver.interrupts()), (4, 1));
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, 1);
    // The driver has not caught up with the used ring, so it needs no further interrupt.
    submit(&mut driver);
    driver.run();
    assert_eq!((driver.counter("requests"), driver.interrupts()), (5, 0));
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

pub fn follows_indirect_descriptors<D: Subject>() {
    let mut driver = Driver::started(D::make());
    let request = D::request(&mut driver);
    let table = driver.indirect(&request);
    driver.add(D::QUEUE, &[table]);
    driver.run();
    assert_eq!((driver.counter("requests"), driver.counter("malformedChains")), (1, 0));
}

pub fn answers_interrupt_registers_while_busy<D: Subject>() {
    let mut driver = Driver::started(D::make());
    assert_serves(&mut driver);
    // Any of these that took the device's lock would never return.
    driver.mmio.with(|_| {
        assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 1);
        driver.set(VIRTIO_MMIO_INTERRUPT_ACK, 1);
        assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
        assert_eq!(driver.get(VIRTIO_MMIO_STATUS), 15);
        driver.get(VIRTIO_MMIO_CONFIG);
        driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    });
}

pub fn restored_copy_and_original_both_go_on<D: Subject>() {
    let mut parent = Driver::started(D::make());
    assert_serves(&mut parent);
    let mut idle = parent.fork(D::make());
    assert_eq!((idle.mmio.save(), idle.interrupts()), (parent.mmio.save(), 0));
    idle.run();
    assert_eq!(idle.interrupts(), 1, "the unacknowledged interrupt is repeated");

    // This request's kick is not part of the saved state.
    submit(&mut parent);
    let child = parent.fork(D::make());
    for mut driver in [parent, child] {
        driver.run();
        assert!(driver.take_used(D::QUEUE).is_some());
        assert_serves(&mut driver);
    }
}

pub fn refuses_bad_saved_state<D: Subject>() {
    let driver = Driver::started(D::make());
    let faults: [fn(&mut MmioState<D::State>); 9] = [
        |state| state.status = 4,
        |state| state.interrupt_status = 8,
        |state| state.driver_features |= 1 << VIRTIO_F_RING_PACKED,
        |state| _ = state.queues.pop(),
        |state| state.queues[0].size = 3,
        |state| state.queues[0].size = 1 << 15,
        |state| state.queues[0].descriptor_table = 1,
        |state| state.queues[0].used_ring = RAM_BYTES - 4,
        |state| state.queues[0].available_ring = u64::MAX - 1,
    ];
    for fault in faults {
        let mut state = driver.mmio.save();
        fault(&mut state);
        assert!(matches!(driver.restore(D::make(), &state), Err(Error::BadState { .. })), "{state:?}");
    }
    for path in [&[][..], &["device"]] {
        let mut state = ciborium::Value::serialized(&driver.mmio.save()).unwrap();
        let mut map = state.as_map_mut().unwrap();
        for &key in path {
            map = map.iter_mut().find(|entry| entry.0 == key.into()).unwrap().1.as_map_mut().unwrap();
        }
        map.push(("unknown".into(), 1.into()));
        assert!(state.deserialized::<MmioState<D::State>>().is_err());
    }
}

pub fn returns_and_counts_malformed_chains<D: Subject>() {
    let mut driver = Driver::started(D::make());
    let too_long = driver.indirect(&[(HEAP, 1, WRITE); 2000]);
    let endless = driver.data(Descriptor::new(HEAP, 1, NEXT, 0).as_slice());
    let chains: [&[Part]; 6] = [
        &[(RAM_BYTES - 1, 4096, WRITE)],
        &[(u64::MAX, 64, 0)],
        &[(HEAP, 64, WRITE), (HEAP, 64, 0)],
        &[(HEAP, 17, INDIRECT)],
        &[(endless.0, endless.1, INDIRECT)],
        &[too_long],
    ];
    for (chain, count) in chains.into_iter().zip(1..) {
        driver.add(D::QUEUE, chain);
        driver.run();
        assert_eq!(driver.take_used(D::QUEUE), Some((chain[0].0, 0)));
        assert_eq!(driver.counter("malformedChains"), count);
    }
    assert_serves(&mut driver);
}

pub fn survives_garbage_rings<D: Subject>() {
    let address = prop_oneof![4 => HEAP..HEAP + 512, 1 => 0..RAM_BYTES + 4096, 1 => any::<u64>()];
    let length = prop_oneof![4 => 0..80u32, 2 => (0..16u32).prop_map(|n| n * 512), 1 => any::<u32>()];
    let descriptors = prop::collection::vec((address, length, 0..6u16, 0..18u16), 16);
    let content = prop::collection::vec(prop_oneof![5 => Just(0u8), 2 => 0..12u8, 1 => any::<u8>()], 600);
    for_seeded_cases((descriptors, content, 300..u16::MAX - 300), |(descriptors, content, index)| {
        let mut driver = Driver::started(D::make());
        driver.poke(HEAP, &content);
        for queue in 0..driver.rings.len() {
            for (&(address, length, flags, next), head) in descriptors.iter().zip(0..) {
                let slot = driver.rings[queue].table + 16 * u64::from(head);
                driver.poke(slot, Descriptor::new(address, length, flags, next).as_slice());
                driver.offer(queue, if head == 0 { index } else { head });
            }
        }
        driver.run();
        let malformed = driver.counter("malformedChains");
        assert!(malformed > 0);
        driver.poke(driver.rings[D::QUEUE].available + 2, &index.to_le_bytes());
        driver.mmio.kick();
        driver.run();
        assert!(driver.counter("malformedChains") > malformed);
        driver.start(u64::MAX);
        assert_serves(&mut driver);
    });
}

pub fn survives_garbage_register_accesses<D: Subject>() {
    let offset = prop_oneof![8 => (0..0x50u64).prop_map(|n| n * 4), 1 => 0..0x1000u64, 1 => any::<u64>()];
    let value = prop_oneof![0..17u64, 0..RAM_BYTES, any::<u64>()];
    let width = prop_oneof![8 => Just(4usize), 1 => 0..=8usize];
    for_seeded_cases(prop::collection::vec((offset, value, width), 200), |accesses| {
        let mut driver = Driver::started(D::make());
        for (offset, value, width) in accesses {
            driver.mmio.write(offset, &value.to_le_bytes()[..width]);
            driver.mmio.read(offset, &mut [0; 8][..width]);
            driver.step();
        }
        assert!(driver.counter("badRegisterAccesses") > 0);
        // Whatever state a guest reaches can be restored.
        let mut driver = driver.fork(D::make());
        driver.start(u64::MAX);
        assert_serves(&mut driver);
    });
}
