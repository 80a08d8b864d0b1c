//! The system calls that each of a runner's threads keeps. None opens a path or starts a program.

use std::collections::BTreeMap;

use libc::c_long;
use ramet_snapshot::memory::PAGEMAP_SCAN;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The only thread of a runner that has yet to make its VM. All other filters are stacked on top of this
    /// one.
    Starting,
    /// The same thread once the VM exists. It executes the launcher's orders.
    Main,
    Vcpu,
    Disk,
    /// Every device but the disk.
    Devices,
    /// The one that works on the guest's memory.
    Helper,
}

use Role::{Devices, Disk, Helper, Main, Vcpu};

const EVERY: &[Role] = &[Main, Vcpu, Disk, Devices, Helper];
/// A vCPU ends connections when it resets a device, and the main thread when the policy changes.
const WITH_SOCKETS: &[Role] = &[Main, Vcpu, Devices];
const ONLY_STARTING: &[Role] = &[];

/// The system calls that are allowed with any arguments, grouped by the roles that may make them. A starting
/// runner may make them all.
const CALLS: &[(&[Role], &[c_long])] = &[
    (EVERY, &[libc::SYS_read, libc::SYS_write, libc::SYS_close, libc::SYS_getrandom]),
    (EVERY, &[libc::SYS_futex, libc::SYS_sched_yield, libc::SYS_restart_syscall, libc::SYS_clock_gettime]),
    (EVERY, &[libc::SYS_brk, libc::SYS_madvise, libc::SYS_mremap, libc::SYS_munmap]),
    (EVERY, &[libc::SYS_getpid, libc::SYS_gettid, libc::SYS_exit, libc::SYS_exit_group]),
    (EVERY, &[libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn, libc::SYS_sigaltstack]),
    (WITH_SOCKETS, &[libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_sendto, libc::SYS_sendmsg]),
    (WITH_SOCKETS, &[libc::SYS_shutdown, libc::SYS_setsockopt]),
    (&[Main, Vcpu, Disk, Devices], &[libc::SYS_epoll_ctl, libc::SYS_timerfd_settime]),
    (&[Disk, Devices], &[libc::SYS_epoll_wait, libc::SYS_epoll_pwait]),
    (&[Main, Devices], &[libc::SYS_ppoll]),
    // It cannot bind or listen, and accepts only on the vsock listener that it was given.
    (&[Devices], &[libc::SYS_connect, libc::SYS_accept4, libc::SYS_readv, libc::SYS_writev]),
    (&[Main, Disk], &[libc::SYS_pread64, libc::SYS_pwrite64, libc::SYS_fallocate, libc::SYS_fstatfs]),
    (&[Disk], &[libc::SYS_preadv, libc::SYS_pwritev, libc::SYS_fdatasync]),
    (&[Main], &[libc::SYS_sync_file_range]),
    (&[Main, Helper], &[libc::SYS_lseek, libc::SYS_fstat]),
    (&[Helper], &[libc::SYS_pread64, libc::SYS_clock_nanosleep]),
    (ONLY_STARTING, &[libc::SYS_eventfd2, libc::SYS_epoll_create1, libc::SYS_timerfd_create]),
    (ONLY_STARTING, &[libc::SYS_rt_sigaction, libc::SYS_statx, libc::SYS_sched_getscheduler]),
    // The first steps of a thread, up to its own filter.
    (ONLY_STARTING, &[libc::SYS_rseq, libc::SYS_set_robust_list, libc::SYS_sched_getaffinity]),
    (ONLY_STARTING, &[libc::SYS_seccomp]),
];

/// The numbers of KVM's requests, from `linux/kvm.h`.
const KVM_REQUESTS: &[(Role, &[u8])] = &[
    // RUN
    (Vcpu, &[0x80]),
    // IRQ_LINE
    (Vcpu, &[0x61]),
    (Disk, &[0x61]),
    (Devices, &[0x61]),
    // PRE_FAULT_MEMORY
    (Helper, &[0xd5]),
    // GET_DIRTY_LOG, SET_USER_MEMORY_REGION, KVMCLOCK_CTRL
    (Main, &[0x42, 0x46, 0xad]),
    // GET_ IRQCHIP, CLOCK, REGS, SREGS, MSRS, LAPIC, MP_STATE, VCPU_EVENTS, DEBUGREGS, XSAVE and XCRS
    (Main, &[0x62, 0x7c, 0x81, 0x83, 0x88, 0x8e, 0x98, 0x9f, 0xa1, 0xa4, 0xa6]),
];
/// The type byte of a KVM request, which lies above its number.
const KVM: i32 = 0xae00;

/// Asks that the argument at an index, under a mask, has a value.
type Test = (u8, i32, i32);
const WHOLE: i32 = -1;

/// The calls whose arguments are looked at. Each entry allows those that pass all of its tests.
fn checked_calls() -> Vec<(&'static [Role], c_long, Vec<Test>)> {
    let first = |value| vec![(0, WHOLE, value)];
    let second = |value| vec![(1, WHOLE, value)];
    let not_executable = || vec![(2, libc::PROT_EXEC, 0)];
    // The type's higher bits are flags.
    let socket = |family, kind, protocol| vec![(0, WHOLE, family), (1, 0xf, kind), (2, WHOLE, protocol)];
    let own_policy = |policy| vec![(0, WHOLE, 0), (1, WHOLE, policy)];
    let mut calls: Vec<(&[Role], _, _)> = vec![
        (EVERY, libc::SYS_mmap, not_executable()),
        (EVERY, libc::SYS_mprotect, not_executable()),
        (EVERY, libc::SYS_tgkill, first(std::process::id().cast_signed())),
        (EVERY, libc::SYS_fcntl, second(libc::F_GETFD)),
        (&[Main], libc::SYS_fcntl, second(libc::F_DUPFD_CLOEXEC)),
        (&[Main], libc::SYS_fcntl, second(libc::F_GET_SEALS)),
        (&[Main], libc::SYS_fcntl, second(libc::F_ADD_SEALS)),
        (&[Main], libc::SYS_ioctl, second(PAGEMAP_SCAN as i32)),
        // The egress policy uses such a socket to find out whether an address is the host's own.
        (&[Main, Devices], libc::SYS_socket, socket(libc::AF_INET, libc::SOCK_DGRAM, 0)),
        (&[Devices], libc::SYS_socket, socket(libc::AF_INET, libc::SOCK_STREAM, 0)),
        (&[Devices], libc::SYS_socket, socket(libc::AF_INET, libc::SOCK_DGRAM, libc::IPPROTO_ICMP)),
        // A DNS resolver may have an IPv6 address.
        (&[Devices], libc::SYS_socket, socket(libc::AF_INET6, libc::SOCK_STREAM, 0)),
        (&[Devices], libc::SYS_socket, socket(libc::AF_INET6, libc::SOCK_DGRAM, 0)),
        (&[Devices], libc::SYS_ioctl, second(libc::FIONBIO as i32)),
        (&[Devices], libc::SYS_ioctl, second(libc::TUNSETOFFLOAD as i32)),
        (&[Devices], libc::SYS_sched_setscheduler, own_policy(libc::SCHED_OTHER)),
        (&[Devices], libc::SYS_sched_setscheduler, own_policy(libc::SCHED_BATCH)),
        (ONLY_STARTING, libc::SYS_ioctl, vec![(1, 0xff00, KVM)]),
        (ONLY_STARTING, libc::SYS_clone, vec![(0, libc::CLONE_THREAD, libc::CLONE_THREAD)]),
        (ONLY_STARTING, libc::SYS_fcntl, second(libc::F_GETFL)),
        (ONLY_STARTING, libc::SYS_fcntl, second(libc::F_SETFL)),
        (ONLY_STARTING, libc::SYS_prctl, first(libc::PR_SET_NAME)),
        (ONLY_STARTING, libc::SYS_prctl, first(libc::PR_SET_NO_NEW_PRIVS)),
    ];
    for (role, numbers) in KVM_REQUESTS {
        let request = |number: &u8| vec![(1, 0xffff, KVM | i32::from(*number))];
        calls.extend(
            numbers.iter().map(|number| (std::slice::from_ref(role), libc::SYS_ioctl, request(number))),
        );
    }
    calls
}

pub struct Filter(BpfProgram);

impl Filter {
    pub fn of(role: Role) -> Result<Self> {
        filter(role).map(Self).map_err(failure)
    }

    /// Puts the calling thread, and those that it starts, under this filter.
    pub fn apply(&self) -> Result<()> {
        seccompiler::apply_filter(&self.0).map_err(failure)
    }
}

fn failure(error: seccompiler::Error) -> Error {
    Error::internal(error).during("confine the VM's process")
}

fn filter(role: Role) -> std::result::Result<BpfProgram, seccompiler::Error> {
    let applies = |roles: &[Role]| role == Role::Starting || roles.contains(&role);
    let unchecked = CALLS.iter().filter(|(roles, _)| applies(roles)).flat_map(|(_, calls)| *calls);
    let mut rules: BTreeMap<_, _> = unchecked.map(|call| (*call, Vec::new())).collect();
    for (_, call, tests) in checked_calls().into_iter().filter(|(roles, ..)| applies(roles)) {
        let condition = |(index, mask, value): Test| {
            let compare = SeccompCmpOp::MaskedEq(mask.cast_unsigned().into());
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, compare, value.cast_unsigned().into())
        };
        let conditions = tests.into_iter().map(condition).collect::<std::result::Result<_, _>>()?;
        rules.entry(call).or_default().push(SeccompRule::new(conditions)?);
    }
    let otherwise = match role {
        // The C library tries some calls that it can do without. One is `clone3`, whose flags no
        // filter can see.
        Role::Starting => SeccompAction::Errno(libc::ENOSYS.cast_unsigned()),
        _ => SeccompAction::KillProcess,
    };
    Ok(SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()?)
}
