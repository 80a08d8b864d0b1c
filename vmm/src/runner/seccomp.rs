//! The system calls that a runner keeps once its guest can run.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use crate::{Error, Result};

/// None of these opens a path, makes a socket, or starts a program or a thread.
const ALLOWED: &[libc::c_long] = &[
    // Descriptors that the runner was given.
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_pread64,
    libc::SYS_preadv,
    libc::SYS_pwrite64,
    libc::SYS_pwritev,
    libc::SYS_lseek,
    libc::SYS_fallocate,
    libc::SYS_fdatasync,
    libc::SYS_fstat,
    libc::SYS_close,
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_shutdown,
    // The NAT's sockets. It cannot bind or listen.
    libc::SYS_connect,
    libc::SYS_setsockopt,
    // Waiting.
    libc::SYS_timerfd_settime,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_ppoll,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_restart_syscall,
    libc::SYS_clock_gettime,
    // Memory.
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_getrandom,
    // Signals, the first steps of a thread that was started just before the filter, and the end.
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    libc::SYS_rseq,
    libc::SYS_set_robust_list,
    libc::SYS_sched_getaffinity,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// What making a VM takes besides threads: events, and the filter that follows. Still no file is
/// opened, no process started and no other process signalled.
const TO_START: &[libc::c_long] = &[
    libc::SYS_rt_sigaction,
    libc::SYS_eventfd2,
    libc::SYS_epoll_create1,
    libc::SYS_timerfd_create,
    libc::SYS_statx,
    libc::SYS_prctl,
    libc::SYS_seccomp,
];

/// A runner's one variable. Before glibc shrinks any heap but its first, it opens a file in /proc.
pub const ONE_HEAP: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.arena_max=1");

/// The type byte of every KVM ioctl.
const KVM_IOCTL: u64 = 0xae00;

/// Puts every thread of this process under the filter. Any other call ends the process.
pub fn confine() -> Result<()> {
    apply(false, SeccompAction::KillProcess)
}

/// As [`confine`], for a runner that has yet to read a stranger's data and make its VM of it. Any other
/// call is said not to exist, since the C library tries some that it can do without. One is `clone3`,
/// whose flags no filter can see.
pub fn confine_early() -> Result<()> {
    apply(true, SeccompAction::Errno(libc::ENOSYS as u32))
}

fn apply(is_early: bool, otherwise: SeccompAction) -> Result<()> {
    let result =
        filter(is_early, otherwise).and_then(|program| seccompiler::apply_filter_all_threads(&program));
    result.map_err(|error| Error::internal(error).during("confine the VM's process"))
}

fn filter(is_early: bool, otherwise: SeccompAction) -> std::result::Result<BpfProgram, seccompiler::Error> {
    let argument = |index, compare, value| {
        SeccompRule::new(vec![SeccompCondition::new(index, SeccompCmpArgLen::Dword, compare, value)?])
    };
    let equals = |index, value: i32| argument(index, SeccompCmpOp::Eq, value as u64);
    let not_executable = || argument(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0);
    let commands = [libc::F_GETFD, libc::F_DUPFD_CLOEXEC, libc::F_GET_SEALS, libc::F_ADD_SEALS];

    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|call| (*call, Vec::new())).collect();
    rules.extend([
        (
            libc::SYS_ioctl,
            vec![
                argument(1, SeccompCmpOp::MaskedEq(0xff00), KVM_IOCTL)?,
                equals(1, libc::FIONBIO as i32)?,
                equals(1, libc::TUNSETOFFLOAD as i32)?,
            ],
        ),
        (libc::SYS_socket, internet_sockets()?),
        (libc::SYS_mmap, vec![not_executable()?]),
        (libc::SYS_mprotect, vec![not_executable()?]),
        (
            libc::SYS_fcntl,
            commands.into_iter().map(|command| equals(1, command)).collect::<std::result::Result<_, _>>()?,
        ),
        (libc::SYS_sched_setscheduler, own_fair_policies()?),
        (libc::SYS_tgkill, vec![equals(0, std::process::id() as i32)?]),
        (libc::SYS_prctl, vec![equals(0, libc::PR_SET_NAME)?, equals(0, libc::PR_SET_THP_DISABLE)?]),
    ]);
    if is_early {
        let thread = libc::CLONE_THREAD as u64;
        rules.extend(TO_START.iter().map(|call| (*call, Vec::new())));
        rules.insert(libc::SYS_clone, vec![argument(0, SeccompCmpOp::MaskedEq(thread), thread)?]);
        rules
            .entry(libc::SYS_fcntl)
            .or_default()
            .extend([equals(1, libc::F_GETFL)?, equals(1, libc::F_SETFL)?]);
    }
    Ok(SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()?)
}

/// For the calling thread alone, and to no real-time policy.
fn own_fair_policies() -> std::result::Result<Vec<SeccompRule>, seccompiler::BackendError> {
    let is =
        |index, value| SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64);
    let rule = |policy: i32| SeccompRule::new(vec![is(0, 0)?, is(1, policy)?]);
    [libc::SCHED_OTHER, libc::SCHED_BATCH].into_iter().map(rule).collect()
}

/// TCP and UDP, over IPv6 too since a resolver may be there, and ping.
fn internet_sockets() -> std::result::Result<Vec<SeccompRule>, seccompiler::BackendError> {
    const TYPE_WITHOUT_FLAGS: u64 = 0xf;
    let kinds = [
        (libc::AF_INET, libc::SOCK_STREAM, 0),
        (libc::AF_INET, libc::SOCK_DGRAM, 0),
        (libc::AF_INET, libc::SOCK_DGRAM, libc::IPPROTO_ICMP),
        (libc::AF_INET6, libc::SOCK_STREAM, 0),
        (libc::AF_INET6, libc::SOCK_DGRAM, 0),
    ];
    let is =
        |index, compare, value| SeccompCondition::new(index, SeccompCmpArgLen::Dword, compare, value as u64);
    let rule = |(family, kind, protocol): (i32, i32, i32)| {
        let kind = is(1, SeccompCmpOp::MaskedEq(TYPE_WITHOUT_FLAGS), kind)?;
        SeccompRule::new(vec![is(0, SeccompCmpOp::Eq, family)?, kind, is(2, SeccompCmpOp::Eq, protocol)?])
    };
    kinds.into_iter().map(rule).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    /// Runs `test` again in a process of its own, which confines itself and then does `action`.
    fn signal_after(test: &str, action: fn()) -> Option<i32> {
        if std::env::var_os("CONFINE").is_some() {
            super::confine().unwrap();
            action();
            std::process::exit(0);
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command
            .args([test, "--test-threads=2"])
            .envs([("CONFINE", "1"), super::ONE_HEAP])
            .output()
            .unwrap();
        assert!(output.status.success() || output.status.signal().is_some());
        output.status.signal()
    }

    #[test]
    fn an_early_filter_allows_threads_and_the_later_filter_but_no_file() {
        const TEST: &str = "an_early_filter_allows_threads_and_the_later_filter_but_no_file";
        const REACHED: i32 = 42;
        if std::env::var_os("CONFINE").is_some() {
            super::confine_early().unwrap();
            let opened = std::thread::spawn(|| std::fs::File::open("/dev/null")).join().unwrap();
            assert_eq!(opened.unwrap_err().raw_os_error(), Some(libc::ENOSYS));
            // SAFETY: a child, which the filter must prevent, only fails the assertion.
            #[allow(unsafe_code)]
            let forked = unsafe { libc::fork() };
            assert_eq!(forked, -1);
            super::confine().unwrap();
            std::process::exit(REACHED);
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.arg(TEST).envs([("CONFINE", "1"), super::ONE_HEAP]).output().unwrap();
        assert_eq!(output.status.code(), Some(REACHED), "{output:?}");
    }

    #[test]
    fn a_confined_process_can_allocate() {
        assert_eq!(
            signal_after("a_confined_process_can_allocate", || drop(std::hint::black_box(vec![
                1u8;
                8 << 20
            ]))),
            None
        );
    }

    #[test]
    fn a_confined_thread_can_give_memory_back() {
        let churn = || drop(std::hint::black_box(vec![vec![1u8; 60_000]; 100]));
        assert_eq!(signal_after("a_confined_thread_can_give_memory_back", churn), None);
    }

    #[test]
    fn a_confined_process_cannot_open_a_path() {
        let open = || drop(std::fs::File::open("/dev/null"));
        assert_eq!(signal_after("a_confined_process_cannot_open_a_path", open), Some(libc::SIGSYS));
    }

    #[test]
    fn a_confined_process_cannot_make_a_unix_socket() {
        let make = || drop(std::os::unix::net::UnixDatagram::unbound());
        assert_eq!(signal_after("a_confined_process_cannot_make_a_unix_socket", make), Some(libc::SIGSYS));
    }

    #[test]
    fn a_confined_process_cannot_listen() {
        let listen = || drop(std::net::TcpListener::bind("127.0.0.1:0"));
        assert_eq!(signal_after("a_confined_process_cannot_listen", listen), Some(libc::SIGSYS));
    }

    #[test]
    fn a_confined_process_cannot_start_a_program() {
        let start = || drop(Command::new("/bin/true").status());
        assert_eq!(signal_after("a_confined_process_cannot_start_a_program", start), Some(libc::SIGSYS));
    }
}
