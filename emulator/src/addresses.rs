//! The real host's addresses, which nothing in the emulated host could tell from any others.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;
use std::{io, ptr, thread};

use crate::link::{Frame, Link, Message};

const LOOK: Duration = Duration::from_millis(250);

/// Tells the emulated host of each address that is not among those that it `knows`, until it has ended.
pub(crate) fn report_new_addresses(link: &Link, mut knows: BTreeSet<Ipv4Addr>) -> io::Result<()> {
    loop {
        thread::sleep(LOOK);
        for address in
            own_addresses().unwrap_or_default().into_iter().filter(|address| knows.insert(*address))
        {
            link.send(&Frame::Message(Message::RealAddress(address)))?;
        }
    }
}

pub fn own_addresses() -> io::Result<BTreeSet<Ipv4Addr>> {
    let mut list = ptr::null_mut();
    // SAFETY: it writes one pointer.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut addresses = BTreeSet::new();
    let mut next = list;
    // SAFETY: the list is valid until it is freed below. Each pointer in it is null or leads to an
    // entry or to a socket address, whose family says which kind it is.
    unsafe {
        while let Some(entry) = next.as_ref() {
            if entry.ifa_addr.as_ref().is_some_and(|address| i32::from(address.sa_family) == libc::AF_INET) {
                let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                addresses.insert(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()));
            }
            next = entry.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    #[test]
    fn loopback_is_among_a_hosts_addresses() {
        assert!(super::own_addresses().unwrap().contains(&std::net::Ipv4Addr::LOCALHOST));
    }
}
