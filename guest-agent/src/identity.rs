//! What makes this guest differ from the others that came from the same snapshot.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use ramet_protocol::agent::Hello;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::overwrite::overwrite;
use crate::server::Machine;
use crate::{RUN_DIRECTORY, cannot, disk, init, log, systemd};

/// A process that outlives a fork finds its new id here; its `RAMET_VM_ID` is stale.
pub const VM_ID_FILE: &str = "/run/ramet/vm-id";
const HOSTS_FILE: &str = "/etc/hosts";
const HOST_NAME_FILE: &str = "/etc/hostname";
/// Marks our line of the hosts file, and is followed by the VM's id. The line also gives the guest
/// its identity back after a reboot, even while no daemon runs to greet it.
const MARK: &str = " # ramet ";
/// A larger hosts file is someone's block list, and is left alone.
const MAX_HOSTS_BYTES: u64 = 1 << 20;
/// How long the first greeting may have waited for the agent to start.
const MAX_GREETING_AGE: Duration = Duration::from_secs(60);

// From linux/random.h.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

#[derive(Debug, Default, PartialEq, Eq)]
struct Identity {
    vm_id: String,
    host_name: String,
}

/// The real guest.
pub struct Guest {
    random: File,
    identity: Identity,
    greeted: bool,
}

impl Guest {
    pub fn open() -> io::Result<Self> {
        let random = File::open("/dev/urandom").map_err(cannot("open /dev/urandom"))?;
        let mut guest = Self { random, identity: Identity::default(), greeted: false };
        if let Some(identity) = read_hosts().ok().as_deref().and_then(recorded_identity) {
            guest.assume(identity).unwrap_or_else(log);
        }
        Ok(guest)
    }

    fn assume(&mut self, identity: Identity) -> io::Result<()> {
        rustix::system::sethostname(identity.host_name.as_bytes()).map_err(cannot("set the host name"))?;
        // A guest that has filled or broken its file systems must still resume and fork.
        overwrite(VM_ID_FILE, &format!("{}\n", identity.vm_id)).unwrap_or_else(log);
        self.identity = identity;
        Ok(())
    }

    fn set_clock(&mut self, time: Duration) -> io::Result<()> {
        // A guest that has just booted has the right time already, and its logs should not run backwards.
        let ahead = SystemTime::UNIX_EPOCH.elapsed().ok().and_then(|now| now.checked_sub(time));
        if !std::mem::replace(&mut self.greeted, true) && ahead.is_some_and(|by| by < MAX_GREETING_AGE) {
            return Ok(());
        }
        Ok(clock_settime(ClockId::Realtime, Timespec::try_from(time).map_err(io::Error::other)?)?)
    }

    fn record_identity(&self) {
        read_hosts()
            .and_then(|hosts| overwrite(HOSTS_FILE, &with_identity(&hosts, &self.identity)))
            .unwrap_or_else(log);
        // The default image's is a link to the kernel's own.
        if !Path::new(HOST_NAME_FILE).is_symlink() {
            overwrite(HOST_NAME_FILE, &format!("{}\n", self.identity.host_name)).unwrap_or_else(log);
        }
    }

    /// Mixed-in entropy alone would reach the kernel's generator only at its next timed reseed.
    fn reseed(&self, entropy: [u8; 32]) -> io::Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: libc::c_int,
            length: libc::c_int,
            bytes: [u8; 32],
        }
        let info = PoolInfo { bits: 256, length: 32, bytes: entropy };
        let random = self.random.as_raw_fd();
        // SAFETY: `info` is a `rand_pool_info` followed by `length` bytes. The second call has no argument.
        let failed = unsafe {
            libc::ioctl(random, RNDADDENTROPY, &raw const info) != 0
                || libc::ioctl(random, RNDRESEEDCRNG) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Machine for Guest {
    /// After a resume this is three system calls; only a new identity touches files.
    fn greet(&mut self, hello: &Hello) -> io::Result<()> {
        self.set_clock(Duration::from_nanos(hello.unix_nanos)).map_err(cannot("set the clock"))?;
        self.reseed(hello.entropy).map_err(cannot("renew the random state"))?;
        let identity = Identity { vm_id: hello.vm_id.clone(), host_name: hello.host_name.clone() };
        if identity != self.identity {
            self.assume(identity)?;
            self.record_identity();
        }
        Ok(())
    }

    fn vm_id(&self) -> &str {
        &self.identity.vm_id
    }

    fn address(&self) -> Option<IpAddr> {
        // Connecting a UDP socket sends nothing, and picks the address that leads to the router.
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        socket.connect((ramet_protocol::net::GATEWAY_ADDRESS, 9)).ok()?;
        Some(socket.local_addr().ok()?.ip())
    }

    fn power_off(&mut self) -> io::Result<()> {
        if systemd::is_init() { systemd::request_power_off() } else { init::request_power_off() }
    }

    fn directory(&self) -> &Path {
        Path::new(RUN_DIRECTORY)
    }

    fn grow_disk(bytes: u64) -> io::Result<()> {
        disk::grow_to(bytes)
    }
}

fn read_hosts() -> io::Result<String> {
    let mut hosts = String::new();
    let file = match File::open(HOSTS_FILE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            // It may be a link that leads nowhere.
            let _ = fs::remove_file(HOSTS_FILE);
            return Ok(hosts);
        }
        file => file,
    };
    match file.and_then(|file| file.take(MAX_HOSTS_BYTES).read_to_string(&mut hosts)) {
        Ok(length) if length as u64 == MAX_HOSTS_BYTES => Err(io::ErrorKind::FileTooLarge.into()),
        result => result.map(|_| hosts),
    }
    .map_err(cannot("read /etc/hosts"))
}

fn with_identity(hosts: &str, Identity { vm_id, host_name }: &Identity) -> String {
    let others: String =
        hosts.lines().filter(|line| !line.contains(MARK)).flat_map(|line| [line, "\n"]).collect();
    // An image made for containers has an empty file, or none.
    let has_localhost = others.split_whitespace().any(|word| word == "localhost");
    let localhost = if has_localhost { "" } else { "127.0.0.1 localhost\n::1 localhost\n" };
    format!("{localhost}{others}127.0.1.1 {host_name}{MARK}{vm_id}\n")
}

fn recorded_identity(hosts: &str) -> Option<Identity> {
    let (entry, vm_id) = hosts.lines().find_map(|line| line.split_once(MARK))?;
    Some(Identity { vm_id: vm_id.into(), host_name: entry.split_whitespace().nth(1)?.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_identity_replaces_the_old_one_and_keeps_the_users_hosts() {
        let identity = |name: &str| Identity { vm_id: format!("id-{name}"), host_name: name.into() };
        let parent = with_identity("127.0.0.1 localhost", &identity("parent")) + "10.0.0.1 db\n";
        let child = with_identity(&parent, &identity("child"));
        assert_eq!(child, "127.0.0.1 localhost\n10.0.0.1 db\n127.0.1.1 child # ramet id-child\n");
        assert_eq!(recorded_identity(&child), Some(identity("child")));
        assert!(with_identity("", &identity("bare")).starts_with("127.0.0.1 localhost\n"));
    }
}
