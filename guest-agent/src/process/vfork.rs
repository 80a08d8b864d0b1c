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
use rustix::process::{self, Pid, WaitOptions};
use rustix::{stdio, thread};

use super::user::Credentials;

/// From linux/sched.h; the libc crate's constant is too narrow for it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

const CONTINUE_INTERVAL: Duration = Duration::from_millis(20);
/// For a child that hangs all the same, as on a file system that its user serves.
const START_LIMIT: Duration = Duration::from_secs(30);

/// All that the child needs, made beforehand since it must not allocate.
pub struct Plan<'a> {
    /// The first of these that can be executed is.
    pub programs: Vec<CString>,
    pub argv: Vec<CString>,
    pub environment: Vec<CString>,
    pub home: CString,
    pub workdir: Option<CString>,
    pub credentials: Option<&'a Credentials>,
    pub stdio: [BorrowedFd<'a>; 3],
    pub tty: bool,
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
    failure: Cell<Option<(Step, Errno)>>,
}

#[repr(align(16))]
struct Stack(MaybeUninit<[u8; 16 << 10]>);

/// Returns the child's pid and pidfd once it runs its program. Only a child with a cgroup can be
/// given its `pid`.
pub fn spawn(
    plan: &Plan,
    cgroup: Option<BorrowedFd>,
    pid: Option<libc::pid_t>,
) -> Result<(Pid, OwnedFd), (Step, Errno)> {
    let pointers =
        |strings: &[CString]| strings.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
    let child = Child {
        plan,
        argv: pointers(&plan.argv),
        environment: pointers(&plan.environment),
        failure: Cell::new(None),
    };
    let mut stack = Stack(MaybeUninit::uninit());
    let (stack, stack_size) = (stack.0.as_mut_ptr() as u64, size_of::<Stack>() as u64);
    let mut pidfd: libc::c_int = -1;
    let pidfd_address = &raw mut pidfd as u64;
    let flags = (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD) as u64;
    let signal = libc::SIGCHLD as u64;

    let result = match cgroup {
        Some(cgroup) => {
            let (flags, cgroup) = (flags | CLONE_INTO_CGROUP, cgroup.as_raw_fd() as u64);
            let (pids, count) = pid.as_ref().map_or((0, 0), |pid| (ptr::from_ref(pid) as u64, 1));
            // A `struct clone_args`.
            let arguments = [flags, pidfd_address, 0, 0, signal, stack, stack_size, 0, pids, count, cgroup];
            let arguments = [arguments.as_ptr() as u64, size_of_val(&arguments) as u64, 0];
            // SAFETY: the flags are as required, and the stack, `pid` and `pidfd` outlive the call.
            unsafe { clone(libc::SYS_clone3, arguments, &child) }
        }
        // The older call works too where a seccomp filter refuses `clone3`.
        // SAFETY: as above.
        None => unsafe {
            clone(libc::SYS_clone, [flags | signal, stack + stack_size, pidfd_address], &child)
        },
    };
    let pid = Pid::from_raw(result.max(0)).ok_or_else(|| (Step::Clone, Errno::from_raw_os_error(-result)))?;
    // SAFETY: the call succeeded, so it stored a new descriptor.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
    match child.failure.get() {
        None => Ok((pid, pidfd)),
        Some(failure) => {
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
            Err(failure)
        }
    }
}

/// Makes the system call, and runs [`enter`] in the child. Returns a pid or a negated error.
///
/// # Safety
/// The arguments must ask for `CLONE_VM | CLONE_VFORK` and give an unused, aligned stack.
unsafe fn clone(call: libc::c_long, arguments: [u64; 3], child: &Child) -> i32 {
    let result: libc::c_long;
    // SAFETY: this thread stands still until the child executes or exits. The child has its own
    // stack and never returns here.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {enter}",
            "2:",
            enter = sym enter,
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
    let Err(failure) = become_command(child);
    child.failure.set(Some(failure));
    // SAFETY: it ends only the child, and runs none of the parent's exit handlers.
    unsafe { libc::_exit(127) }
}

fn become_command(child: &Child) -> Result<Infallible, (Step, Errno)> {
    let plan = child.plan;
    prepare(plan).map_err(|errno| (Step::Prepare, errno))?;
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

fn prepare(plan: &Plan) -> Result<(), Errno> {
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

/// The kernel drops such a timer at `execve`. One that cannot be had is no reason to refuse a command.
fn signal_until_exec(signal: libc::c_int, interval: Duration) {
    let interval =
        libc::timespec { tv_sec: interval.as_secs().cast_signed(), tv_nsec: interval.subsec_nanos().into() };
    let (times, mut timer) =
        (libc::itimerspec { it_interval: interval, it_value: interval }, 0 as libc::c_int);
    // SAFETY: all zeros are a valid `sigevent`, and each pointer is to a live value of the kernel's type.
    unsafe {
        let mut event: libc::sigevent = mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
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
