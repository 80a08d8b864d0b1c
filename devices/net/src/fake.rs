//! What the tests and the fuzzer need to play a guest.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddrV4};

use ramet_protocol::net::{Base, Egress, GATEWAY_ADDRESS, GUEST_ADDRESS};

use crate::frame::LINK_BYTES;
use crate::{Config, wire};

pub const DNS_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY_ADDRESS, 53);

thread_local! {
    /// Makes this thread's NAT work as it must before Linux 6.9.
    pub static LACKS_PEEK_OFFSET: Cell<bool> = const { Cell::new(false) };
}

/// It has no resolver, so a test outside a namespace can reach nothing but loopback.
pub fn config(base: Base, allow: &[&str], deny: &[&str]) -> Config {
    let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    let egress = Egress { base, allow: rules(allow), deny: rules(deny) };
    Config { egress, host: Ipv4Addr::LOCALHOST, servers: Vec::new(), hosts: Default::default() }
}

pub fn frame(destination: Ipv4Addr, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let ip = wire::ip_header(GUEST_ADDRESS, destination, protocol, 1, payload.len());
    [&[0; LINK_BYTES - 2][..], &[8, 0], &ip, payload].concat()
}

pub fn udp(port: u16, data: &[u8]) -> Vec<u8> {
    [[7000, port, 8 + data.len() as u16, 0].map(u16::to_be_bytes).as_flattened(), data].concat()
}
