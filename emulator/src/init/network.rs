//! Loopback, and the fixed addresses of QEMU's user networking (see netdevice(7)).
#![allow(unsafe_code)]

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::{io, mem};

use libc::{__c_anonymous_ifr_ifru as Setting, Ioctl};

use crate::job::REAL_HOST;

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);

pub fn start() -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let up = Setting { ifru_flags: libc::IFF_UP as _ };
    configure(&socket, "lo", libc::SIOCSIFFLAGS, up)?;
    configure(&socket, "eth0", libc::SIOCSIFADDR, Setting { ifru_addr: address(ADDRESS) })?;
    configure(&socket, "eth0", libc::SIOCSIFNETMASK, Setting { ifru_netmask: address(NETMASK) })?;
    configure(&socket, "eth0", libc::SIOCSIFFLAGS, up)?;

    let route = libc::rtentry {
        rt_dst: address(Ipv4Addr::UNSPECIFIED),
        rt_genmask: address(Ipv4Addr::UNSPECIFIED),
        rt_gateway: address(REAL_HOST),
        rt_flags: libc::RTF_UP | libc::RTF_GATEWAY,
        // SAFETY: the other fields are numbers and one pointer, which may be null.
        ..unsafe { mem::zeroed() }
    };
    // SAFETY: this request reads one `rtentry`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &route) })
}

fn configure(socket: &UdpSocket, interface: &str, request: Ioctl, setting: Setting) -> io::Result<()> {
    let name = std::array::from_fn(|index| interface.as_bytes().get(index).map_or(0, |&byte| byte as _));
    let mut argument = libc::ifreq { ifr_name: name, ifr_ifru: setting };
    // SAFETY: each request used above takes one `ifreq`, and follows no pointer in it.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut argument) })
}

/// A `sockaddr_in` with port 0.
fn address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut data = [0; 14];
    data[2..6].copy_from_slice(&ip.octets().map(|byte| byte as _));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: data }
}

fn check(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
