//! The devices of a VM, wired to KVM and to the addresses at which a vCPU reaches them.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kvm_ioctls::{IoEventAddress, VmFd};
use ramet_devices::balloon::Balloon;
use ramet_devices::block::Block;
use ramet_devices::entropy::Entropy;
use ramet_devices::net::Net;
use ramet_devices::serial::Serial;
use ramet_devices::virtio::{Device, Mmio, MmioState, QUEUE_NOTIFY, Registers};
use ramet_devices::vsock::Vsock;
use ramet_devices::{GuestRam, Irq};
use ramet_protocol::limits::BUDGET_CHECK_MILLIS;
use ramet_protocol::net::RateLimits;
use ramet_snapshot::disk::Disk;
use ramet_snapshot::memory::Handle;
use ramet_snapshot::{Change, Context, Draft, Pages};
use vm_memory::{Bytes, GuestAddress};

use super::batching::Batching;
use super::io_thread::Subscriber;
use super::state::DevicesState;
use super::storage::LayeredDisk;
use crate::orders::{Counters, Ending, Wiring};
use crate::x86::chipset;
use crate::x86::layout::{self, Slot};
use crate::{Error, Result};

/// Freed memory is taken back in aligned pieces of at least 2 MiB, the least that Linux reports, and
/// large enough that a guest cannot cut its memory into more mappings than this.
const LEAST_RELEASE_BYTES: u64 = 2 << 20;
const MAX_RELEASE_PIECES: u64 = 32_768;

/// Tells the launcher that a flush waits for it, or that memory was freed.
#[derive(Clone)]
pub struct LauncherSignal(pub Arc<File>);

impl LauncherSignal {
    pub fn call(&self) {
        // The write fails only if the counter is full, and then the event is signalled already.
        let _ = (&*self.0).write(&1u64.to_ne_bytes());
    }
}

/// The host's side of the devices.
pub struct Backends {
    pub console: UnixStream,
    pub vsock: UnixListener,
    pub attention: LauncherSignal,
    pub disk: Option<Disk>,
    pub net: Option<Net>,
    pub releaser: Handle,
}

pub struct Board {
    ram: GuestRam,
    serial: Serial,
    block: Option<Mmio<Block<LayeredDisk>>>,
    net: Option<Mmio<Net>>,
    vsock: Mmio<Vsock>,
    entropy: Mmio<Entropy>,
    balloon: Mmio<Balloon>,
    settled: Arc<AtomicBool>,
}

impl Board {
    /// New devices, or those of `state`.
    pub fn new(
        vm: &Arc<VmFd>,
        ram: &GuestRam,
        backends: Backends,
        state: Option<&DevicesState>,
    ) -> Result<Self> {
        let Backends { console, vsock, attention, disk, net, releaser } = backends;
        if state.is_some_and(|state| state.block.is_some() != disk.is_some()) {
            return Err(Error::bad_request("its saved devices do not match its disk"));
        }
        let interrupt = interrupt_line(vm, layout::SERIAL_IRQ);
        let serial = match state {
            Some(state) => Serial::restore(console, interrupt, &state.serial)?,
            None => Serial::new(console, interrupt)?,
        };
        let settled = Arc::new(AtomicBool::new(false));
        let block = disk.map(|disk| {
            Block::new(LayeredDisk { disk, settled: settled.clone(), attention: attention.clone() })
        });
        let block = block
            .transpose()?
            .map(|block| plug(vm, ram, Slot::Block, block, state.and_then(|state| state.block.as_ref())));
        let net = net.map(|net| plug(vm, ram, Slot::Net, net, state.and_then(|state| state.net.as_ref())));
        let balloon = Balloon::new(Box::new(move |address, bytes| {
            if release(&releaser, address, bytes) {
                attention.call();
            }
        }));
        Ok(Self {
            ram: ram.clone(),
            serial,
            block: block.transpose()?,
            net: net.transpose()?,
            vsock: plug(vm, ram, Slot::Vsock, Vsock::new(vsock)?, state.map(|state| &state.vsock))?,
            entropy: plug(vm, ram, Slot::Entropy, Entropy::new(), state.map(|state| &state.entropy))?,
            balloon: plug(vm, ram, Slot::Balloon, balloon, state.map(|state| &state.balloon))?,
            settled,
        })
    }

    pub fn save(&self) -> DevicesState {
        DevicesState {
            serial: self.serial.save(),
            block: self.block.as_ref().map(Mmio::save),
            vsock: self.vsock.save(),
            entropy: self.entropy.save(),
            balloon: self.balloon.save(),
            net: self.net.as_ref().map(Mmio::save),
        }
    }

    /// The disk has a thread of its own, so that a slow flush delays nothing else.
    pub fn disk_subscribers(&self) -> Vec<Subscriber> {
        self.block.iter().map(|block| Box::new(block.clone()) as Subscriber).collect()
    }

    pub fn other_subscribers(&self) -> Vec<Subscriber> {
        let always: [Subscriber; 4] = [
            Box::new(self.serial.clone()),
            Box::new(self.vsock.clone()),
            Box::new(self.entropy.clone()),
            Box::new(self.balloon.clone()),
        ];
        let net = self.net.iter().map(|net| Box::new(Batching::new(net.clone())) as Subscriber);
        always.into_iter().chain(net).collect()
    }

    pub fn slots(&self) -> Vec<Slot> {
        self.virtio().map(|(slot, _)| slot).collect()
    }

    pub fn with_disk<T>(&self, action: impl FnOnce(&mut Disk) -> T) -> Option<T> {
        self.block.as_ref().map(|block| block.with(|block| action(&mut block.storage().disk)))
    }

    pub fn grow_disk(&self, top: Draft, pages: u64) -> Option<ramet_snapshot::Result<Change>> {
        self.block.as_ref().map(|block| block.reconfigure(|block| block.storage().disk.grow(top, pages)))
    }

    pub fn hold_flushes(&self) {
        self.settled.store(false, Ordering::Release);
    }

    pub fn allow_flushes(&self) {
        self.settled.store(true, Ordering::Release);
        self.block.iter().for_each(Mmio::kick);
    }

    pub fn limit(&self, limits: &RateLimits) {
        if let Some(block) = &self.block {
            block.with(|block| block.limit(limits));
            block.kick();
        }
        if let Some(net) = &self.net {
            net.with(|net| net.limit(limits));
            net.kick();
        }
    }

    pub fn allow(&self, network_bytes: Option<u64>) {
        if let Some(net) = &self.net {
            net.with(|net| net.allow(network_bytes));
            net.kick();
        }
    }

    /// The counters end with this process, so a guest could hide its traffic by rebooting between two readings.
    /// Where they are charged, this hands their sum to the launcher, and leaves time to read the CPU time.
    pub fn hand_over_counters(&self) {
        if let Some(bytes) = self.net.as_ref().and_then(|net| net.with(|net| net.close_if_metered())) {
            let _ = writeln!(std::io::stdout(), "{bytes}");
            // The seccomp filter allows a futex but no sleep, so park instead. Nothing unparks a vCPU's
            // thread.
            std::thread::park_timeout(Duration::from_millis(2 * BUDGET_CHECK_MILLIS));
        }
    }

    pub fn rewire(&self, wiring: Wiring) {
        self.limit(&wiring.limits);
        if let Some((net, config)) = self.net.as_ref().zip(wiring.nat) {
            net.with(|net| net.link().configure(config));
            net.kick();
        }
    }

    pub fn counters(&self) -> Counters {
        let devices = [
            ("block", self.block.as_ref().map(Mmio::counters).unwrap_or_default()),
            ("net", self.net.as_ref().map(Mmio::counters).unwrap_or_default()),
            ("vsock", self.vsock.counters()),
            ("entropy", self.entropy.counters()),
            ("balloon", self.balloon.counters()),
        ];
        let named = |(device, counters): (&'static str, Vec<(&'static str, u64)>)| {
            counters.into_iter().map(move |(name, count)| (format!("{device}.{name}"), count))
        };
        devices.into_iter().flat_map(named).collect()
    }

    /// An address with no device reads as all ones, and ignores writes, as on a real bus.
    pub fn read_mmio(&self, address: u64, data: &mut [u8]) {
        match self.registers_at(address) {
            Some((registers, offset)) => registers.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        if let Some((registers, offset)) = self.registers_at(address) {
            registers.write(offset, data);
        }
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match (serial_offset(port), port) {
            (Some(offset), _) => data.fill_with(|| self.serial.read(offset)),
            // Linux waits for the keyboard controller to be idle before it resets through it.
            (None, layout::RESET_PORT | layout::SLEEP_PORT) => data.fill(0),
            (None, _) => data.fill(0xff),
        }
    }

    /// Returns how the guest has ended itself, if this write does that.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<Ending> {
        if let Some(offset) = serial_offset(port) {
            data.iter().for_each(|byte| self.serial.write(offset, *byte));
        }
        match (port, data) {
            (layout::SLEEP_PORT, [layout::SLEEP_POWER_OFF]) => Some(Ending::PoweredOff),
            (layout::RESET_PORT, [layout::RESET_VALUE]) => {
                Some(match self.ram.read_obj(layout::RESET_FLAG) {
                    Ok(layout::WARM_RESET) => Ending::Panicked,
                    _ => Ending::Rebooted,
                })
            }
            _ => None,
        }
    }

    fn virtio(&self) -> impl Iterator<Item = (Slot, &dyn Registers)> {
        let others: [(Slot, &dyn Registers); 3] =
            [(Slot::Vsock, &self.vsock), (Slot::Entropy, &self.entropy), (Slot::Balloon, &self.balloon)];
        let net = self.net.iter().map(|net| (Slot::Net, net as &dyn Registers));
        self.block.iter().map(|block| (Slot::Block, block as &dyn Registers)).chain(others).chain(net)
    }

    fn registers_at(&self, address: u64) -> Option<(&dyn Registers, u64)> {
        self.virtio().find_map(|(slot, registers)| Some((registers, slot.offset_of(address)?)))
    }
}

fn serial_offset(port: u16) -> Option<u8> {
    port.checked_sub(layout::SERIAL_PORT)
        .filter(|offset| *offset < layout::SERIAL_PORTS)
        .map(|offset| offset as u8)
}

/// Not an irqfd: for a pin of the IOAPIC, KVM passes each of its edges through a kernel thread.
fn interrupt_line(vm: &Arc<VmFd>, irq: u32) -> Irq {
    let vm = vm.clone();
    // This fails only for a VM that has no interrupt controller.
    Box::new(move || drop(chipset::pulse(&vm, irq)))
}

fn plug<D: Device>(
    vm: &Arc<VmFd>,
    ram: &GuestRam,
    slot: Slot,
    device: D,
    state: Option<&MmioState<D::State>>,
) -> Result<Mmio<D>> {
    let interrupt = interrupt_line(vm, slot.irq());
    let device = match state {
        Some(state) => Mmio::restore(device, ram.clone(), interrupt, state)?,
        None => Mmio::new(device, ram.clone(), interrupt)?,
    };
    for (event, queue) in device.queue_events().iter().zip(0u32..) {
        vm.register_ioevent(event, &IoEventAddress::Mmio(slot.address() + QUEUE_NOTIFY), queue)
            .doing("connect a device's queue")?;
    }
    Ok(device)
}

/// Returns whether anything was released. A guest may assume nothing about the content of pages that it
/// reports free, so failing to release some is not an error.
fn release(releaser: &Handle, address: GuestAddress, bytes: u64) -> bool {
    let offset = layout::memory_offset(address);
    let unit =
        (releaser.mapping().all().bytes() / MAX_RELEASE_PIECES).next_power_of_two().max(LEAST_RELEASE_BYTES);
    let start = offset.next_multiple_of(unit);
    let end = (offset + bytes) / unit * unit;
    start < end && releaser.release(Pages::inside(start, end - start)).is_ok()
}
