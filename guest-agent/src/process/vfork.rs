//! A `posix_spawn` that can also change user and start inside a cgroup.
//!
//! The child borrows this process's memory until it executes, so no page table is copied. It is
//! born in its cgroup, because moving there afterwards waits for an RCU grace period.
#![allow(unsafe_code)]

use std::arch::asm;
use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{io, mem, ptr};

use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use rustix::{stdio, termios, thread};

use super::user::Credentials;

/// From linux/sched.h; the libc crate's constant is too narrow for it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

const CONTINUE_INTERVAL: Duration = Duration::from_millis(20);
/// How long a child may take to reach `execve`. It can hang, for example on a file system that its user
/// serves.
const START_LIMIT: Duration = Duration::from_secs(30);

/// All that the child needs, made beforehand since it must not allocate.
pub struct Plan<'a> {
    /// The paths to try, in order. The first that can be executed is run.
    pub programs: Vec<CString>,
    pub argv: Vec<CString>,
    pub environment: Vec<CString>,
    pub home: CString,
    pub workdir: Option<CString>,
    pub credentials: Option<&'a Credentials>,
    pub stdio: [BorrowedFd<'a>; 3],
    pub tty: bool,
    /// The arguments of a program that leads the terminal's session. The command is then a second
    /// process in that session, and also a child of this process.
    pub leader: Option<Vec<CString>>,
}

pub struct Started {
    pub pid: Pid,
    pub pidfd: OwnedFd,
    pub leader: Option<Pid>,
}

#[derive(Clone, Copy)]
pub enum Step {
    Clone,
    Prepare,
    Workdir,
    Execute,
}

struct Child<'a> {
    plan: &'a Plan<'a>,
    argv: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    /// Empty if the command leads its own session.
    leader_argv: Vec<*const c_char>,
    /// The end of the stack for a command that a leader starts, and that command's pid.
    second_stack: u64,
    second_pid: Cell<Option<Pid>>,
    failure: Cell<Option<(Step, Errno)>>,
}

#[repr(align(16))]
struct Stack(MaybeUninit<[u8; 16 << 10]>);

/// Returns once the child runs its program. Only a child with a cgroup can be given its `pid`.
pub fn spawn(
    plan: &Plan,
    cgroup: Option<BorrowedFd>,
    pid: Option<libc::pid_t>,
) -> Result<Started, (Step, Errno)> {
    let pointers =
        |strings: &[CString]| strings.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
    let mut second_stack = Stack(MaybeUninit::uninit());
    let child = Child {
        plan,
        argv: pointers(&plan.argv),
        environment: pointers(&plan.environment),
        leader_argv: plan.leader.as_deref().map(pointers).unwrap_or_default(),
        second_stack: second_stack.0.as_mut_ptr() as u64 + size_of::<Stack>() as u64,
        second_pid: Cell::new(None),
        failure: Cell::new(None),
    };
    let mut stack = Stack(MaybeUninit::uninit());
    let stack = stack.0.as_mut_ptr() as u64;
    let stack_size = size_of::<Stack>() as u64;
    let mut pidfd: libc::c_int = -1;
    let pidfd_address = &raw mut pidfd as u64;
    let flags = (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD) as u64;
    let signal = libc::SIGCHLD as u64;

    let result = match cgroup {
        Some(cgroup) => {
            let flags = flags | CLONE_INTO_CGROUP;
            let cgroup = cgroup.as_raw_fd() as u64;
            let (pids, count) = pid.as_ref().map_or((0, 0), |pid| (ptr::from_ref(pid) as u64, 1));
            // A `struct clone_args`.
            let arguments = [flags, pidfd_address, 0, 0, signal, stack, stack_size, 0, pids, count, cgroup];
            let arguments = [arguments.as_ptr() as u64, size_of_val(&arguments) as u64, 0];
            // SAFETY: the flags are as required, and the stack, `pid` and `pidfd` outlive the call.
            unsafe { clone(libc::SYS_clone3, arguments, enter, &child) }
        }
        // The older call works too where a seccomp filter refuses `clone3`.
        // SAFETY: as above.
        None => unsafe {
            clone(libc::SYS_clone, [flags | signal, stack + stack_size, pidfd_address], enter, &child)
        },
    };
    let pid = Pid::from_raw(result.max(0)).ok_or_else(|| (Step::Clone, Errno::from_raw_os_error(-result)))?;
    // SAFETY: the call succeeded, so it stored a new descriptor.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
    let started = match (child.failure.get(), child.second_pid.get()) {
        (Some(failure), _) => Err(failure),
        (None, None) => Ok(Started { pid, pidfd, leader: None }),
        (None, Some(second)) => match process::pidfd_open(second, PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Started { pid: second, pidfd, leader: Some(pid) }),
            Err(errno) => Err((Step::Prepare, errno)),
        },
    };
    if started.is_err() {
        child.second_pid.get().into_iter().chain([pid]).for_each(kill_child);
    }
    started
}

/// Kills a child of this process, if it still runs, and reaps it.
pub fn kill_child(pid: Pid) {
    let _ = process::kill_process(pid, Signal::KILL);
    let _ = process::waitpid(Some(pid), WaitOptions::empty());
}

/// Makes the system call, and runs `enter` in the child. Returns a pid or a negated error.
///
/// # Safety
/// The arguments must ask for `CLONE_VM | CLONE_VFORK` and give an unused, aligned stack.
unsafe fn clone(
    call: libc::c_long,
    arguments: [u64; 3],
    enter: extern "C" fn(&Child) -> !,
    child: &Child,
) -> i32 {
    let result: libc::c_long;
    // SAFETY: this thread stands still until the child executes or exits. The child has its own
    // stack and never returns here.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call r13",
            "2:",
            in("r13") enter,
            inlateout("rax") call => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r12") ptr::from_ref(child),
            out("rcx") _,
            out("r11") _,
        );
    }
    result as i32
}

extern "C" fn enter(child: &Child) -> ! {
    let Err(failure) = match begin_session(child.plan) {
        Err(errno) => Err((Step::Prepare, errno)),
        Ok(()) if child.leader_argv.is_empty() => become_command(child),
        Ok(()) => become_leader(child),
    };
    fail(child, failure)
}

/// Runs the command that a leader has started, as the terminal's foreground process group.
extern "C" fn enter_under_leader(child: &Child) -> ! {
    let Err(failure) =
        take_foreground().map_err(|errno| (Step::Prepare, errno)).and_then(|()| become_command(child));
    fail(child, failure)
}

fn fail(child: &Child, failure: (Step, Errno)) -> ! {
    child.failure.set(Some(failure));
    // SAFETY: it ends only the child, and runs none of the parent's exit handlers.
    unsafe { libc::_exit(127) }
}

fn become_leader(child: &Child) -> Result<Infallible, (Step, Errno)> {
    let flags = (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT | libc::SIGCHLD) as u64;
    // SAFETY: the flags are as required, and nothing else uses the second stack.
    let result = unsafe { clone(libc::SYS_clone, [flags, child.second_stack, 0], enter_under_leader, child) };
    let second =
        Pid::from_raw(result.max(0)).ok_or_else(|| (Step::Clone, Errno::from_raw_os_error(-result)))?;
    child.second_pid.set(Some(second));
    if let Some(failure) = child.failure.get() {
        return Err(failure);
    }
    // SAFETY: the descriptors are this child's own copies, and both lists end in a null pointer.
    unsafe {
        // The terminal's output ends only when no process has it open.
        for descriptor in 0..3 {
            libc::close(descriptor);
        }
        libc::execve(child.leader_argv[0], child.leader_argv.as_ptr(), [ptr::null()].as_ptr());
    }
    Err((Step::Prepare, Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::NOENT)))
}

fn take_foreground() -> Result<(), Errno> {
    process::setpgid(None, None)?;
    // SAFETY: the child has its own table of handlers. The signal would refuse it the terminal.
    let before = unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
    let taken = termios::tcsetpgrp(stdio::stdin(), process::getpid());
    // SAFETY: as above.
    unsafe { libc::signal(libc::SIGTTOU, before) };
    taken
}

fn become_command(child: &Child) -> Result<Infallible, (Step, Errno)> {
    let plan = child.plan;
    change_user(plan).map_err(|errno| (Step::Prepare, errno))?;
    // A user without a home starts in the agent's directory, which is the root.
    let _ = process::chdir(plan.home.as_c_str());
    if let Some(workdir) = &plan.workdir {
        process::chdir(workdir.as_c_str()).map_err(|errno| (Step::Workdir, errno))?;
    }
    let mut reason = Errno::NOENT;
    for program in &plan.programs {
        // SAFETY: all strings end in a zero, and both lists in a null pointer.
        unsafe { libc::execve(program.as_ptr(), child.argv.as_ptr(), child.environment.as_ptr()) };
        match Errno::from_io_error(&io::Error::last_os_error()) {
            None | Some(Errno::NOENT | Errno::NOTDIR) => {}
            Some(Errno::ACCESS) => reason = Errno::ACCESS,
            Some(errno) => return Err((Step::Execute, errno)),
        }
    }
    Err((Step::Execute, reason))
}

fn begin_session(plan: &Plan) -> Result<(), Errno> {
    // An ignored signal stays so in the new program. Rust ignores the first, and `nohup` and a shell's
    // `&` the others, which a terminal sends.
    for signal in [libc::SIGPIPE, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: the child has its own table of handlers.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    process::setsid()?;
    let [input, output, error] = plan.stdio;
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    stdio::dup2_stderr(error)?;
    if plan.tty {
        process::ioctl_tiocsctty(input)?;
    }
    Ok(())
}

fn change_user(plan: &Plan) -> Result<(), Errno> {
    // These are the bare system calls. The C library's would change the parent's threads too.
    if let Some(Credentials { uid, gid, groups }) = plan.credentials {
        if !uid.is_root() {
            // From here on that user can stop this child, and the whole agent waits for it.
            signal_until_exec(libc::SIGCONT, CONTINUE_INTERVAL);
            signal_until_exec(libc::SIGKILL, START_LIMIT);
        }
        thread::set_thread_groups(groups)?;
        thread::set_thread_gid(*gid)?;
        thread::set_thread_uid(*uid)?;
    }
    Ok(())
}

/// Sends `signal` to this process at each `interval`, by a timer that the kernel drops at `execve`. If no
/// timer can be made, the command runs without one.
fn signal_until_exec(signal: libc::c_int, interval: Duration) {
    let interval =
        libc::timespec { tv_sec: interval.as_secs().cast_signed(), tv_nsec: interval.subsec_nanos().into() };
    let times = libc::itimerspec { it_interval: interval, it_value: interval };
    let mut timer = 0 as libc::c_int;
    // SAFETY: all zeros are a valid `sigevent`, and each pointer is to a live value of the kernel's type.
    unsafe {
        let mut event: libc::sigevent = mem::zeroed();
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = signal;
        if libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &raw const event, &raw mut timer) == 0
        {
            libc::syscall(
                libc::SYS_timer_settime,
                timer,
                0,
                &raw const times,
                ptr::null::<libc::itimerspec>(),
            );
        }
    }
}
