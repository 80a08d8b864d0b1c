//! Marking the real host's addresses, so that guests are kept from them as they are natively.
//!
//! A VMM asks the kernel whether an address is its host's own. So each is given to the loopback
//! device here, and the local route that comes with it is removed: a packet that the policy does
//! allow then still leaves for the real host. See rtnetlink(7) for the messages.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::{fs, io};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

use crate::job::REAL_HOST;

const LOOPBACK_INDEX: u32 = 1;
const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();

/// Call it once the loopback device is up, since that would add the routes again.
pub fn mark(addresses: &BTreeSet<Ipv4Addr>) -> io::Result<()> {
    // The real host's answers come from those addresses.
    fs::write("/proc/sys/net/ipv4/conf/eth0/accept_local", "1")?;
    let kernel = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let is_used_here =
        |address: &Ipv4Addr| address.is_loopback() || address.octets()[..3] == REAL_HOST.octets()[..3];
    let family = libc::AF_INET as u8;
    for address in addresses.iter().filter(|address| !is_used_here(address)) {
        let interface = [[family, 32, 0, libc::RT_SCOPE_HOST], LOOPBACK_INDEX.to_ne_bytes()].concat();
        request(&kernel, libc::RTM_NEWADDR, &interface, libc::IFA_LOCAL, address)?;
        let route =
            [family, 32, 0, 0, libc::RT_TABLE_LOCAL, 0, libc::RT_SCOPE_HOST, libc::RTN_LOCAL, 0, 0, 0, 0];
        request(&kernel, libc::RTM_DELROUTE, &route, libc::RTA_DST, address)?;
    }
    Ok(())
}

/// Sends a message that has one attribute, and waits for the kernel's verdict.
fn request(kernel: &OwnedFd, kind: u16, body: &[u8], attribute: u16, address: &Ipv4Addr) -> io::Result<()> {
    let attribute = [&8u16.to_ne_bytes()[..], &attribute.to_ne_bytes(), &address.octets()].concat();
    let length = (HEADER_BYTES + body.len() + attribute.len()) as u32;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body, &attribute];
    send(kernel, &message.concat(), SendFlags::empty())?;
    let mut reply = [0; HEADER_BYTES + 4];
    recv(kernel, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
