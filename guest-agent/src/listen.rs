//! The ways in which the host reaches the agent.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use ramet_protocol::agent::{PORT, SERIAL_PORT_ARG};
use ramet_protocol::limits::MAX_AGENT_CONNECTIONS;
use rustix::io::{FdFlags, fcntl_setfd, ioctl_fionbio};
use rustix::net::{AddressFamily, SocketFlags, SocketType, listen, socket_with};

use crate::cannot;

/// The socket that systemd passed to this process (see sd_listen_fds(3)), or else a new one.
/// Call it once, before any file is opened.
pub fn inherited_or_vsock() -> io::Result<OwnedFd> {
    if !std::env::var("LISTEN_PID").is_ok_and(|pid| pid.parse() == Ok(std::process::id())) {
        return vsock();
    }
    // SAFETY: the variable says that this descriptor is open, and nothing else here owns it.
    let socket = unsafe { OwnedFd::from_raw_fd(3) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

pub fn vsock() -> io::Result<OwnedFd> {
    let bind = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
        let address = libc::sockaddr_vm {
            svm_family: libc::AF_VSOCK as _,
            svm_reserved1: 0,
            svm_port: PORT,
            svm_cid: libc::VMADDR_CID_ANY,
            svm_zero: [0; 4],
        };
        // SAFETY: the pointer and the length describe `address`, which outlives the call.
        if unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _) }
            != 0
        {
            return Err(io::Error::last_os_error());
        }
        listen(&socket, MAX_AGENT_CONNECTIONS as i32)?;
        Ok(socket)
    };
    bind().map_err(cannot("listen on vsock"))
}

/// The virtio-serial port that the kernel's command line names, if it names one.
pub fn serial_port() -> io::Result<Option<File>> {
    let arguments = fs::read("/proc/cmdline")?;
    let arguments = String::from_utf8_lossy(&arguments);
    let name =
        arguments.split_whitespace().find_map(|word| word.strip_prefix(SERIAL_PORT_ARG)?.strip_prefix('='));
    let Some(name) = name else { return Ok(None) };
    // Ports and their names come in messages that the driver handles some time after its probe.
    let start = Instant::now();
    loop {
        match open_port(name) {
            Err(_) if start.elapsed() < Duration::from_secs(30) => thread::sleep(Duration::from_millis(1)),
            result => return result.map(Some).map_err(cannot(format_args!("open the serial port {name}"))),
        }
    }
}

fn open_port(name: &str) -> io::Result<File> {
    let mut ports = fs::read_dir("/sys/class/virtio-ports")?.flatten();
    let port =
        ports.find(|port| fs::read_to_string(port.path().join("name")).is_ok_and(|text| text.trim() == name));
    let device = Path::new("/dev").join(port.ok_or(io::ErrorKind::NotFound)?.file_name());
    File::options().read(true).write(true).open(device)
}
