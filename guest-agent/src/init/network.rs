//! The guest's interfaces (see netdevice(7)). Their addresses are the same in every VM.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::{fs, io, mem};

use libc::__c_anonymous_ifr_ifru as Setting;
use ramet_protocol::net::{GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_NETWORK};
use rustix::net::{AddressFamily, SocketType, socket};

use crate::cannot;

const RESOLV_CONF: &str = "/etc/resolv.conf";
const UP: Setting = Setting { ifru_flags: libc::IFF_UP as _ };

pub fn start() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    configure(&socket, "lo", libc::SIOCSIFFLAGS, UP).map_err(cannot("bring up lo"))?;
    match raise_ethernet(&socket) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        Err(error) => Err(cannot("bring up eth0")(error)),
        Ok(()) => name_resolver().map_err(cannot("write /etc/resolv.conf")),
    }
}

fn raise_ethernet(socket: &OwnedFd) -> io::Result<()> {
    configure(socket, "eth0", libc::SIOCSIFADDR, Setting { ifru_addr: address(GUEST_ADDRESS) })?;
    configure(
        socket,
        "eth0",
        libc::SIOCSIFNETMASK,
        Setting { ifru_netmask: address(GUEST_NETWORK.netmask()) },
    )?;
    // With IPv6 on, an idle guest would keep waking to look for a router. The write fails if the kernel has
    // no IPv6.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    // A frame costs an exit whatever its size, so TCP should fill it: 44 segments are 64 KiB.
    let _ = fs::write("/proc/sys/net/ipv4/tcp_min_tso_segs", "44");
    configure(socket, "eth0", libc::SIOCSIFFLAGS, UP)?;
    let route = libc::rtentry {
        rt_dst: address(Ipv4Addr::UNSPECIFIED),
        rt_genmask: address(Ipv4Addr::UNSPECIFIED),
        rt_gateway: address(GATEWAY_ADDRESS),
        rt_flags: libc::RTF_UP | libc::RTF_GATEWAY,
        // SAFETY: the other fields are numbers and one pointer, which may be null.
        ..unsafe { mem::zeroed() }
    };
    // SAFETY: the request reads one `rtentry`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &raw const route) })
}

/// An image's file names the resolver of wherever it was built. One that names ours, even in a
/// comment, has been through here and may have been edited since.
fn name_resolver() -> io::Result<()> {
    let line = format!("nameserver {GATEWAY_ADDRESS}\n");
    if fs::read_to_string(RESOLV_CONF).is_ok_and(|text| text.contains(&line)) {
        return Ok(());
    }
    // It may be a link to a file that nothing here will make.
    let _ = fs::remove_file(RESOLV_CONF);
    fs::write(RESOLV_CONF, line)?;
    fs::set_permissions(RESOLV_CONF, PermissionsExt::from_mode(0o644))
}

fn configure(socket: &OwnedFd, interface: &str, request: libc::Ioctl, setting: Setting) -> io::Result<()> {
    let name = std::array::from_fn(|at| interface.as_bytes().get(at).map_or(0, |byte| *byte as _));
    let mut argument = libc::ifreq { ifr_name: name, ifr_ifru: setting };
    // SAFETY: each request used above takes one `ifreq`, and follows no pointer in it.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut argument) })
}

/// A `sockaddr_in` with port 0.
fn address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut data = [0; 14];
    data[2..6].copy_from_slice(&ip.octets().map(|byte| byte as _));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: data }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
