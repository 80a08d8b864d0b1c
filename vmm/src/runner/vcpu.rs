//! The threads that run the vCPUs.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use kvm_bindings::kvm_cpuid_entry2;
use kvm_ioctls::{VcpuExit, VcpuFd};
use ramet_snapshot::Context;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::board::Board;
use super::confine::{Role, Spawner};
use super::die;
use super::gate::{Closed, Gate};
use super::state::VcpuState;
use crate::x86::cpu;
use crate::x86::raw::Raw;
use crate::x86::stats::{self, Stats};
use crate::{Result, lock};

/// A vCPU whose registers are set, and the CPU that its guest is shown.
pub type Prepared = (VcpuFd, Vec<kvm_cpuid_entry2>);

pub struct Vcpus {
    gate: Gate,
    vcpus: Vec<Vcpu>,
}

struct Vcpu {
    /// Its thread holds the lock while it is inside the gate.
    fd: &'static Mutex<VcpuFd>,
    cpuid: Vec<kvm_cpuid_entry2>,
    /// While set, `KVM_RUN` only finishes a pending port or MMIO exit, and returns `EINTR`.
    immediate_exit: &'static AtomicU8,
    stats: Option<Stats>,
    thread: JoinHandle<()>,
}

pub fn thread_name(id: usize) -> String {
    format!("vcpu{id}")
}

impl Vcpus {
    /// Starts the threads, held until the returned value is dropped.
    pub fn spawn(
        spawner: &mut Spawner,
        prepared: Vec<Prepared>,
        board: &Arc<Board>,
    ) -> Result<(Self, Closed)> {
        extern "C" fn only_interrupt(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), only_interrupt).doing("set the vCPUs' signal up")?;
        let gate = Gate::default();
        let held = gate.close(|| ());
        let mut vcpus = Vec::new();
        for (id, (mut fd, cpuid)) in prepared.into_iter().enumerate() {
            // SAFETY: the byte is in the vCPU's mapped `kvm_run`, which is leaked below, and from here
            // on nothing but the kernel and this atomic touches it.
            let immediate_exit = unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
            let stats = Stats::of(&fd);
            let fd = &*Box::leak(Box::new(Mutex::new(fd)));
            let gate = gate.clone();
            let board = board.clone();
            let thread = spawner.spawn(Role::Vcpu, &thread_name(id), move || {
                loop {
                    let _inside = gate.enter();
                    run_until_interrupted(&mut lock(fd), &board);
                }
            });
            // Returning the error would open the gate to the vCPUs that have started.
            let thread = thread.unwrap_or_else(|error| die(error));
            vcpus.push(Vcpu { fd, cpuid, immediate_exit, stats, thread });
        }
        Ok((Self { gate, vcpus }, held))
    }

    /// As [`Self::stop`], and tells the guest that it has lost time.
    pub fn hold(&self) -> Closed {
        let held = self.stop();
        for vcpu in &self.vcpus {
            // Keeps the guest's watchdogs quiet. It fails until the guest has set its clock up.
            let _ = lock(vcpu.fd).kvmclock_ctrl();
        }
        held
    }

    /// Stops every vCPU between two instructions. It asks nothing of KVM, so any thread may call it.
    pub fn stop(&self) -> Closed {
        let held = self.gate.close(|| {
            for vcpu in &self.vcpus {
                vcpu.immediate_exit.store(1, Ordering::SeqCst);
                // The thread never ends, so this cannot fail.
                let _ = vcpu.thread.kill(SIGRTMIN());
            }
        });
        for vcpu in &self.vcpus {
            vcpu.immediate_exit.store(0, Ordering::SeqCst);
        }
        held
    }

    pub fn are_stopped(&self) -> bool {
        self.gate.is_closed()
    }

    /// Those that this host's KVM has, summed over the vCPUs.
    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let total =
            |index| self.vcpus.iter().map(|vcpu| vcpu.stats.as_ref()?.read(index)).sum::<Option<u64>>();
        stats::COUNTERS
            .into_iter()
            .enumerate()
            .filter_map(move |(index, (name, _))| Some((name, total(index)?)))
    }

    pub fn save(&self, _held: &Closed, msr_list: &[u32]) -> Result<Vec<VcpuState>> {
        let save = |vcpu: &Vcpu| {
            Ok(VcpuState {
                cpuid: vcpu.cpuid.iter().copied().map(Raw).collect(),
                cpu: cpu::save(&lock(vcpu.fd), msr_list)?,
            })
        };
        self.vcpus.iter().map(save).collect()
    }
}

/// Returns only on `EINTR`, by when KVM has finished the exit before it.
fn run_until_interrupted(vcpu: &mut VcpuFd, board: &Board) {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => board.read_mmio(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => board.write_mmio(address, data),
            Ok(VcpuExit::IoIn(port, data)) => board.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(ending) = board.write_port(port, data) {
                    board.hand_over_counters();
                    std::process::exit(ending as i32);
                }
            }
            Ok(VcpuExit::Shutdown) => crash(board, "the guest's CPU shut down on a triple fault"),
            Ok(other) => crash(board, format_args!("KVM stopped the guest: {other:?}")),
            Err(error) if error.errno() == libc::EINTR => return,
            // A vCPU that the guest has just started.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => crash(board, format_args!("KVM cannot run the guest: {error}")),
        }
    }
}

fn crash(board: &Board, reason: impl std::fmt::Display) -> ! {
    board.hand_over_counters();
    die(reason)
}
