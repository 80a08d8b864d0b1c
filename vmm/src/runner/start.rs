//! Making a VM, by boot or by restore. No half-made one is ever handed out.

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use ramet_devices::GuestRam;
use ramet_snapshot::disk::Disk;
use ramet_snapshot::memory::{Grain, Memory};
use ramet_snapshot::{Capture, Context, Draft, Machine, Stack, cbor};
use rustix::io::{Errno, retry_on_intr};
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{Bytes, GuestAddress};

use super::board::{Backends, Board, LauncherSignal};
use super::chores::Chores;
use super::confine::{Confined, Role, Spawner};
use super::freezer::Freezer;
use super::helper::{self, Helper};
use super::io_thread::IoThread;
use super::ram::{Ram, Writers};
use super::state::{VcpuState, VmState};
use super::vcpu::{self, Prepared, Vcpus};
use super::vm::{Pause, Threads, Vm};
use super::warm_up::{self, WarmUp};
use super::{draft, network};
use crate::channel::{Channel, Descriptors};
use crate::orders::{Start, StartConditions, Started};
use crate::stopwatch::Stopwatch;
use crate::x86::{baseline, boot, chipset, cpu, cpuid, layout, msr};
use crate::{Error, Result};

const NEEDED: [Cap; 6] =
    [Cap::Irqchip, Cap::Ioeventfd, Cap::ImmediateExit, Cap::AdjustClock, Cap::Xsave, Cap::Xcrs];

const DISK_THREAD: &str = "disk";
const DEVICES_THREAD: &str = "devices";

/// The parts that every VM needs. The runner makes them while it waits to be given its VM.
pub struct Ready {
    confined: Confined,
    kvm: Kvm,
    fd: Arc<VmFd>,
    spawner: Spawner,
}

pub fn prepare(confined: Confined, mut descriptors: Descriptors) -> Result<Ready> {
    let kvm = open_kvm(descriptors.take()?)?;
    let fd = Arc::new(create_vm(&kvm)?);
    cpu::turn_counters_off(&fd)?;
    let mut spawner = Spawner::new()?;
    spawner.start_ahead(Role::Helper, helper::NAME)?;
    spawner.start_ahead(Role::Disk, DISK_THREAD)?;
    spawner.start_ahead(Role::Devices, DEVICES_THREAD)?;
    spawner.start_ahead(Role::Vcpu, &vcpu::thread_name(0))?;
    Ok(Ready { confined, kvm, fd, spawner })
}

pub fn start(
    ready: Ready,
    order: &Start,
    mut descriptors: Descriptors,
    launcher: &Channel,
) -> Result<(Vm, Started)> {
    let mut watch = Stopwatch::start();
    let mut conditions = order.conditions.clone();
    let Ready { confined: Confined { landlock, page_map }, kvm, fd, mut spawner } = ready;
    let console = descriptors.take()?;
    let vsock = descriptors.take()?;
    let attention = LauncherSignal(Arc::new(descriptors.take()?));
    let vcpus_to_freeze = Arc::new(OnceLock::new());
    let freezer = Freezer::new(descriptors.take()?, vcpus_to_freeze.clone());
    let net = network::device(&conditions.wiring, &mut descriptors)?;
    let capture = Capture::from_manifest(&order.manifest, &mut |layer| descriptors.take_layer(layer))?;
    let Capture { machine, disk, memory: saved } = capture;
    let disk = disk.zip(draft(order.top, &mut descriptors)?).map(|(stack, top)| Disk::new(stack, top));
    let generation = random()?;
    let mut warm_up = saved
        .as_ref()
        .map(|saved| WarmUp::plan(saved, generation[0].into(), order.is_standby))
        .unwrap_or_default();
    let (stack, state) = match saved {
        Some(saved) => {
            let state = cbor::decode::<VmState>(&saved.state);
            let mut state = state.map_err(|error| {
                Error::bad_request(format_args!("its saved state is not usable: {error}"))
            })?;
            if let Some(net) = state.devices.net.as_mut().filter(|_| saved.untrusted) {
                net.device.link.forget_answers();
            }
            (saved.stack, Some(state))
        }
        None => (Stack::zeros(machine.memory_pages), None),
    };
    let top = Draft { id: order.memory_top, file: descriptors.take()? };
    let grain = Grain::of(&stack);
    let memory = Memory::new(stack, top, page_map, grain)?;
    if state.is_none() {
        // Saves most of a boot's page faults.
        let filled = boot::filled_at_boot(machine.memory_pages);
        filled.into_iter().for_each(|pages| memory.handle().give_huge_pages(pages));
    }
    watch.lap("mapMemory");

    // Memory first: later, a change of slots waits for the grace periods that other calls start.
    let ram = Ram::attach(fd.clone(), &memory)?;
    chipset::create(&fd)?;
    watch.lap("createVm");

    let has_net = state.as_ref().map_or(conditions.wiring.needs_device, |state| state.devices.net.is_some());
    if conditions.wiring.needs_device && !has_net {
        return Err(Error::bad_request(
            "the VM was booted without a network device; boot it again to add one",
        ));
    }
    let backends =
        Backends { console, vsock, attention, disk, net: has_net.then_some(net), releaser: memory.handle() };
    let board = Arc::new(Board::new(&fd, ram.guest(), backends, state.as_ref().map(|state| &state.devices))?);
    board.limit(&conditions.wiring.limits);
    watch.lap("devices");

    let (vcpus, spare) = match &state {
        Some(state) => recreate_vcpus(&kvm, &fd, &machine, state, order.may_pre_fault)?,
        None => {
            let entry = boot::load(ram.guest(), &machine, &board.slots(), order.is_emulated)?;
            (boot(&kvm, &fd, &machine, entry)?, None)
        }
    };
    let msr_list = msr::list(&kvm, machine.cpu_baseline)?;
    let memory_address = memory.mapping().address(memory.mapping().all()) as u64;
    if order.is_standby {
        std::mem::take(&mut warm_up).run(memory.mapping(), spare.as_ref());
        launcher.send(&Ok::<_, Error>(Started { memory_address, landlock, phases: watch.finish() }), &[])?;
        conditions = launcher.receive::<StartConditions>()?.0;
        watch = Stopwatch::start();
        board.rewire(conditions.wiring);
    }
    if conditions.has_allowance {
        board.allow(Some(0));
    }
    state.iter().try_for_each(|state| restore_state(&fd, &machine, state, &vcpus, spare.as_ref()))?;
    let tsc_khz = match &state {
        Some(state) => state.tsc_khz,
        None => vcpus[0].0.get_tsc_khz().doing("read the TSC's rate")?,
    };
    new_generation(&fd, ram.guest(), generation, state.is_some())?;
    watch.lap(if state.is_some() { "restoreVcpus" } else { "loadKernel" });

    drop(kvm);
    let helper = Helper::spawn(&mut spawner, memory.handle(), move |memory| {
        warm_up.run(memory.mapping(), spare.as_ref())
    })?;
    let (disk, _disk) = IoThread::spawn(&mut spawner, Role::Disk, DISK_THREAD, board.disk_subscribers())?;
    let mut subscribers = board.other_subscribers();
    subscribers.push(Box::new(freezer));
    let (devices, _devices) = IoThread::spawn(&mut spawner, Role::Devices, DEVICES_THREAD, subscribers)?;
    let (vcpus, held_vcpus) = Vcpus::spawn(&mut spawner, vcpus, &board)?;
    let vcpus = vcpus_to_freeze.get_or_init(|| Arc::new(vcpus)).clone();
    let pause = Pause { vcpus: held_vcpus, _devices, _disk };
    spawner.finish();
    watch.lap("confine");

    let writers = Writers { ram, vcpus: vcpus.clone(), helper };
    let threads = Threads { disk, devices, vcpus };
    let held = conditions.paused.then_some(pause);
    let vm = Vm {
        fd,
        memory,
        writers,
        board,
        threads,
        msr_list,
        tsc_khz,
        check_seals: order.check_seals,
        held,
        chores: Chores::default(),
    };
    Ok((vm, Started { memory_address, landlock, phases: watch.finish() }))
}

#[allow(unsafe_code)]
fn open_kvm(descriptor: OwnedFd) -> Result<Kvm> {
    // SAFETY: the descriptor is open, and its ownership moves into the result.
    let kvm = unsafe { Kvm::from_raw_fd(descriptor.into_raw_fd()) };
    match NEEDED.into_iter().find(|capability| !kvm.check_extension(*capability)) {
        Some(capability) => {
            Err(Error::internal(format_args!("this host's KVM lacks the capability {capability:?}")))
        }
        None => Ok(kvm),
    }
}

/// KVM gives up if anything is pending for this thread while it locks all of the process's mappings:
/// a stop, a cgroup's freeze, or the kernel's live patching.
fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    let create = || kvm.create_vm().map_err(|error| Errno::from_raw_os_error(error.errno()));
    Ok(retry_on_intr(create).doing("create a VM")?)
}

fn boot(kvm: &Kvm, vm: &VmFd, machine: &Machine, entry: GuestAddress) -> Result<Vec<Prepared>> {
    let offered = baseline::apply(cpuid::offered(kvm)?, machine.cpu_baseline, machine.memory_pages)?;
    let offered = cpuid::without_pinned_steal_time(kvm, offered);
    let prepare = |id: u32| {
        let vcpu = vm.create_vcpu(id.into()).doing("create a vCPU")?;
        let shown = cpuid::for_vcpu(&offered, id, machine.cpus);
        cpu::set_cpuid(&vcpu, &shown)?;
        cpu::reset(&vcpu)?;
        if id == 0 {
            boot::enter(&vcpu, entry)?;
        }
        Ok((vcpu, shown))
    };
    (0..machine.cpus).map(prepare).collect()
}

/// Returns the guest's vCPUs, and a spare one if the warm-up can use it.
fn recreate_vcpus(
    kvm: &Kvm,
    vm: &VmFd,
    machine: &Machine,
    state: &VmState,
    may_pre_fault: bool,
) -> Result<(Vec<Prepared>, Option<VcpuFd>)> {
    if state.vcpus.len() != machine.cpus as usize {
        return Err(Error::bad_request("its saved vCPUs do not match its machine"));
    }
    let offered = baseline::apply(cpuid::offered(kvm)?, machine.cpu_baseline, machine.memory_pages)?;
    let create = |(saved, id): (&VcpuState, u64)| {
        let shown: Vec<_> = saved.cpuid.iter().map(|entry| entry.0).collect();
        cpuid::check(&shown, &offered)?;
        let vcpu = vm.create_vcpu(id).doing("create a vCPU")?;
        cpu::set_cpuid(&vcpu, &shown)?;
        chipset::restore_tsc_rate(vm, &vcpu, state.tsc_khz)?;
        Ok((vcpu, shown))
    };
    let vcpus = state.vcpus.iter().zip(0..).map(create).collect::<Result<Vec<_>>>()?;
    let wants_spare = may_pre_fault && warm_up::wants_spare_vcpu(vm);
    let spare = wants_spare.then(|| create((&state.vcpus[0], machine.cpus.into())));
    Ok((vcpus, spare.transpose()?.map(|(vcpu, _)| vcpu)))
}

/// Call it only once all vCPUs exist: creating one writes its TSC, which would put it out of step with those
/// restored before.
fn restore_state(
    vm: &VmFd,
    machine: &Machine,
    state: &VmState,
    vcpus: &[Prepared],
    spare: Option<&VcpuFd>,
) -> Result<()> {
    cpu::prepare_tsc(&vcpus[0].0, spare, &state.vcpus[0].cpu)?;
    for ((vcpu, _), saved) in vcpus.iter().zip(&state.vcpus) {
        cpu::restore(vcpu, &saved.cpu, machine.cpu_baseline)?;
        // Keeps the guest's watchdogs quiet. It fails if the guest had not set its clock up.
        let _ = vcpu.kvmclock_ctrl();
    }
    chipset::restore(vm, &state.chipset)
}

fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty()).doing("draw a generation id")?;
    Ok(bytes)
}

/// Gives the guest a new VM generation id, so that no two restores share their random numbers.
fn new_generation(vm: &VmFd, ram: &GuestRam, id: [u8; 16], announce: bool) -> Result<()> {
    ram.write_slice(&id, layout::GENERATION_ID).map_err(Error::internal)?;
    if announce {
        chipset::pulse(vm, layout::GENERATION_IRQ)?;
    }
    Ok(())
}
