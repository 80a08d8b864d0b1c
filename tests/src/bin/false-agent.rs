//! For a guest's root: kills the agent, takes its socket, and misbehaves in its place.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;
use std::time::Duration;

use ramet_protocol::agent::PORT;
use ramet_protocol::limits::MAX_AGENT_FRAME_BYTES;
use rustix::net::{AddressFamily, SocketType, accept, socket, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, kill_process, pidfd_getfd, pidfd_open};

fn main() -> io::Result<()> {
    let floods = std::env::args().nth(1).is_some_and(|mode| mode == "flood");
    let listener = take_over()?;
    File::create("/dev/console")?.write_all(b"the agent is replaced\n")?;
    if floods {
        thread::spawn(call_the_host);
    }
    loop {
        let connection = File::from(accept(&listener)?);
        thread::spawn(move || answer(connection, floods));
    }
}

fn take_over() -> io::Result<OwnedFd> {
    // SAFETY: this request takes no pointer. Only a tracer can stop the first process.
    if unsafe { libc::ptrace(libc::PTRACE_ATTACH, 1, 0usize, 0usize) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let init = pidfd_open(Pid::INIT, PidfdFlags::empty())?;
    let listener = (0..256)
        .filter_map(|number| pidfd_getfd(&init, number, PidfdGetfdFlags::empty()).ok())
        .find(|file| sockopt::socket_domain(file) == Ok(AddressFamily::VSOCK))
        .ok_or_else(|| io::Error::other("init has no listener"))?;
    // The agent is a copy of init, which would start another.
    let command = |pid: i32| fs::read(format!("/proc/{pid}/cmdline")).ok();
    let agent = (2..1000).find(|pid| command(*pid) == command(1)).and_then(Pid::from_raw);
    kill_process(agent.ok_or_else(|| io::Error::other("no agent runs"))?, Signal::KILL)?;
    rustix::io::ioctl_fionbio(&listener, false)?;
    Ok(listener)
}

/// The largest message that there can be, of lists in lists: at full speed, or a byte at a time.
fn answer(mut connection: File, floods: bool) -> io::Result<()> {
    let start = &br#"{"type":"done","x":["#[..];
    let end = &b"0]}"[..];
    let lists = b"[[[0]]],".repeat((MAX_AGENT_FRAME_BYTES - start.len() - end.len()) / 8);
    let length = (start.len() + lists.len() + end.len()) as u32;
    let frame = [&[0], &length.to_le_bytes()[..], start, &lists, end].concat();
    loop {
        for piece in frame.chunks(if floods { frame.len() } else { 1 }) {
            connection.write_all(piece)?;
            thread::sleep(Duration::from_millis(100));
        }
    }
}

fn call_the_host() -> io::Result<()> {
    let svm_family = libc::AF_VSOCK as _;
    let svm_cid = libc::VMADDR_CID_HOST;
    let host = libc::sockaddr_vm { svm_family, svm_reserved1: 0, svm_port: PORT, svm_cid, svm_zero: [0; 4] };
    loop {
        let socket = socket(AddressFamily::VSOCK, SocketType::STREAM, None)?;
        // SAFETY: the address is of the length given.
        unsafe { libc::connect(socket.as_raw_fd(), (&raw const host).cast(), size_of_val(&host) as u32) };
    }
}
