#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use rustix::net::{AddressFamily, SocketType, socket};

use super::process::deny_paths;
use super::{ONE_HEAP, Role, Spawner, confine_process};

const ROLES: [Role; 5] = [Role::Main, Role::Vcpu, Role::Disk, Role::Devices, Role::Helper];
const CASE: &str = "CONFINED_CASE";
const REACHED: i32 = 42;

/// Runs the calling test again for each of `cases`, in a process of its own that does `action`.
fn statuses<T: Copy>(cases: &[T], action: impl Fn(T)) -> Vec<ExitStatus> {
    if let Ok(index) = std::env::var(CASE) {
        rustix::process::setrlimit(
            rustix::process::Resource::Core,
            rustix::process::Rlimit { current: Some(0), maximum: Some(0) },
        )
        .unwrap();
        action(cases[index.parse::<usize>().unwrap()]);
        // SAFETY: it only ends the process, whose test harness could not go on under a filter.
        unsafe { libc::_exit(REACHED) }
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let run = |index: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test, "--exact", "--test-threads=2"]).envs([(CASE, &*index.to_string()), ONE_HEAP]);
        command.output().unwrap().status
    };
    (0..cases.len()).map(run).collect()
}

/// The roles in which a thread survives `action`. The others must be killed by their filter.
fn allowed_to(action: fn()) -> Vec<Role> {
    let statuses = statuses(&ROLES, |role| {
        confine_process().unwrap();
        let mut spawner = Spawner::new().unwrap();
        if role == Role::Main {
            spawner.finish();
            return action();
        }
        let thread = spawner.spawn(role, "confined", action).unwrap();
        spawner.finish();
        thread.join().unwrap();
    });
    let survived = |(role, status): &(Role, ExitStatus)| {
        assert!(
            status.code() == Some(REACHED) || status.signal() == Some(libc::SIGSYS),
            "{role:?}: {status}"
        );
        status.code().is_some()
    };
    ROLES.into_iter().zip(statuses).filter(survived).map(|(role, _)| role).collect()
}

/// On no descriptor, so that a request which the filter allows does nothing.
fn ask_kvm(request: libc::Ioctl) {
    // SAFETY: the call fails before it reads its argument.
    unsafe { libc::ioctl(-1, request, 0) };
}

#[test]
fn every_thread_can_allocate_and_give_memory_back() {
    let churn = || drop(std::hint::black_box((vec![1u8; 8 << 20], vec![vec![1u8; 60_000]; 100])));
    assert_eq!(allowed_to(churn), ROLES);
}

#[test]
fn no_thread_can_open_a_path() {
    assert_eq!(allowed_to(|| drop(File::open("/dev/null"))), []);
}

#[test]
fn no_thread_can_start_a_program() {
    assert_eq!(allowed_to(|| drop(Command::new("/bin/true").status())), []);
}

#[test]
fn no_thread_can_make_a_unix_socket() {
    assert_eq!(allowed_to(|| drop(socket(AddressFamily::UNIX, SocketType::STREAM, None))), []);
}

#[test]
fn no_thread_can_listen() {
    assert_eq!(allowed_to(|| drop(TcpListener::bind("127.0.0.1:0"))), []);
}

#[test]
fn only_the_devices_make_tcp_sockets() {
    assert_eq!(allowed_to(|| drop(socket(AddressFamily::INET, SocketType::STREAM, None))), [Role::Devices]);
}

#[test]
fn only_a_vcpu_runs_the_guest() {
    assert_eq!(allowed_to(|| ask_kvm(0xae80)), [Role::Vcpu]);
}

#[test]
fn only_the_threads_that_run_devices_raise_interrupts() {
    assert_eq!(allowed_to(|| ask_kvm(0x4008_ae61)), [Role::Vcpu, Role::Disk, Role::Devices]);
}

#[test]
fn no_thread_makes_another_vm() {
    assert_eq!(allowed_to(|| ask_kvm(0xae01)), []);
}

#[test]
fn a_bad_access_is_not_mistaken_for_a_forbidden_call() {
    let signals = [libc::SIGBUS, libc::SIGSEGV];
    let statuses = statuses(&signals, |signal| {
        confine_process().unwrap();
        Spawner::new().unwrap().finish();
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(signal) };
    });
    assert_eq!(Vec::from_iter(statuses.iter().map(ExitStatus::signal)), signals.map(Some));
}

#[test]
fn a_starting_runner_has_threads_but_no_file_process_or_inherited_descriptor() {
    let [status] = statuses(&[()], |()| {
        let inherited = std::os::fd::IntoRawFd::into_raw_fd(File::open("/dev/null").unwrap());
        drop(confine_process().unwrap());
        let opened = std::thread::spawn(|| File::open("/dev/null")).join().unwrap();
        assert_eq!(opened.unwrap_err().raw_os_error(), Some(libc::ENOSYS));
        // SAFETY: none takes a pointer, and a child, which the filter must prevent, only fails the test.
        unsafe {
            assert_eq!((libc::fork(), libc::fcntl(inherited, libc::F_GETFD)), (-1, -1));
            assert_ne!(libc::sched_getscheduler(0), -1, "batching asks for it");
        }
    })[..] else {
        unreachable!()
    };
    assert_eq!(status.code(), Some(REACHED));
}

/// Landlock holds only the thread that asks for it.
#[test]
fn landlock_alone_keeps_a_runner_from_another_vms_files_and_from_programs() {
    let other = tempfile::tempdir().unwrap();
    let layer = other.path().join("layer");
    fs::write(&layer, "another VM's").unwrap();
    let (mut given, _peer) = UnixStream::pair().unwrap();
    let confined = || {
        let expected = deny_paths().unwrap().map(|_| ErrorKind::PermissionDenied);
        let errors = [
            fs::read(&layer).err(),
            fs::write(&layer, "").err(),
            fs::read_dir(other.path()).err(),
            fs::remove_file(&layer).err(),
            Command::new("/bin/true").status().err(),
        ];
        assert_eq!(errors.map(|error| error.map(|error| error.kind())), [expected; 5]);
        std::io::Write::write_all(&mut given, b"still open").unwrap();
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
}
