//! What a guest may reach.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ramet_protocol::limits::MAX_REMEMBERED_ANSWERS;
use ramet_protocol::net::{Base, Cidr, Egress, GUEST_NETWORK, HOST_ADDRESS, HOST_NAME, Rule, Target};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

const fn block(a: u8, b: u8, c: u8, prefix: u8) -> Cidr {
    Cidr::new(Ipv4Addr::new(a, b, c, 0), prefix)
}

/// No rule opens these. A socket would take the first two to mean the host.
const NOWHERE: [Cidr; 4] = [block(0, 0, 0, 8), block(127, 0, 0, 8), block(224, 0, 0, 4), GUEST_NETWORK];

const LINK_LOCAL: Cidr = block(169, 254, 0, 16);

/// The blocks for documentation are not here: nothing lives in them, and tests need public addresses.
const NOT_PUBLIC: [Cidr; 9] = [
    block(10, 0, 0, 8),
    block(100, 64, 0, 10),
    LINK_LOCAL,
    block(172, 16, 0, 12),
    block(192, 0, 0, 24),
    block(192, 168, 0, 16),
    block(198, 18, 0, 15),
    block(240, 0, 0, 4),
    // Azure's platform services, which answer only its own machines.
    Cidr::new(Ipv4Addr::new(168, 63, 129, 16), 32),
];

pub struct Policy {
    pub egress: Egress,
    /// Where [`HOST_ADDRESS`] leads.
    pub host: Ipv4Addr,
    pub answers: Answers,
}

impl Policy {
    /// The address to connect to for the guest, or why there is none. A ping has no port.
    pub fn route(&self, address: Ipv4Addr, port: Option<u16>) -> Result<Ipv4Addr, String> {
        let is_nowhere = address.is_broadcast() || NOWHERE.iter().any(|block| block.contains(address));
        if is_nowhere && address != HOST_ADDRESS {
            return Err("the NAT does not carry packets to that address".into());
        }
        let is_host = address == HOST_ADDRESS || address == self.host;
        let addresses: &[_] = if is_host { &[HOST_ADDRESS, Ipv4Addr::LOCALHOST] } else { &[address] };
        let names: Vec<_> = self.answers.names(address).chain(is_host.then_some(HOST_NAME)).collect();
        let real = if is_host { self.host } else { address };
        let applies = |rule: &Rule, addresses: &[Ipv4Addr]| {
            rule.ports.as_ref().is_none_or(|ports| port.is_some_and(|port| ports.contains(&port)))
                && match &rule.target {
                    Target::Any => true,
                    Target::Addresses(block) => addresses.iter().any(|address| block.contains(*address)),
                    target => names.iter().any(|name| covers(target, name)),
                }
        };
        // A block that merely holds the address behind the host's name denies it, but does not open it.
        let denied = [addresses, &[real]].concat();
        if let Some(rule) = self.egress.deny.iter().find(|rule| applies(rule, &denied)) {
            return Err(format!("denied by the rule {rule}"));
        }
        let mut allowing = self.egress.allow.iter().filter(|rule| applies(rule, addresses)).peekable();
        if self.egress.base == Base::None && allowing.peek().is_none() {
            return Err("no rule allows it".into());
        }
        if allowing.any(|rule| is_specific(&rule.target)) {
            Ok(real)
        } else if is_host || NOT_PUBLIC.iter().any(|block| block.contains(address)) || is_own(address)? {
            Err("the host and private addresses need an allow rule for the address or its exact name".into())
        } else {
            Ok(address)
        }
    }

    /// Whether a DNS server may tie a name to `address`. Whoever runs an allowed name's DNS must not
    /// be able to open the host, or a cloud's metadata service.
    pub fn believes(&self, address: Ipv4Addr) -> Result<bool, String> {
        let is_near = NOWHERE.iter().chain([&LINK_LOCAL]).any(|block| block.contains(address));
        Ok(!(is_near || address == self.host || is_own(address)?))
    }

    /// A name resolves if it could be reached on some port.
    pub fn may_resolve(&self, name: &str) -> Result<(), String> {
        let applies = |rule: &&Rule| covers(&rule.target, name);
        if let Some(rule) = self.egress.deny.iter().filter(applies).find(|rule| rule.ports.is_none()) {
            Err(format!("denied by the rule {rule}"))
        } else if self.egress.base == Base::None && !self.egress.allow.iter().any(|rule| applies(&rule)) {
            Err("no rule allows it".into())
        } else {
            Ok(())
        }
    }
}

fn covers(target: &Target, name: &str) -> bool {
    match target {
        Target::Any => true,
        Target::Name(exact) => name == exact,
        Target::Below(parent) => name.strip_suffix(parent.as_str()).is_some_and(|start| start.ends_with('.')),
        Target::Addresses(block) => block.prefix() == 0,
    }
}

fn is_specific(target: &Target) -> bool {
    match target {
        Target::Name(_) => true,
        Target::Addresses(block) => block.prefix() > 0,
        Target::Any | Target::Below(_) => false,
    }
}

/// Whether an interface of the host has `address` at this moment. Linux takes only such an address
/// as a socket's multicast interface, whereas `ip_nonlocal_bind` would let it bind to any.
fn is_own(address: Ipv4Addr) -> Result<bool, String> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    match socket.and_then(|socket| sockopt::set_ip_multicast_if(socket, &address)) {
        Ok(()) => Ok(true),
        Err(Errno::ADDRNOTAVAIL) => Ok(false),
        Err(error) => Err(format!("cannot tell whether it is the host's own address: {error}")),
    }
}

/// The addresses that the guest was given for names. They outlast their TTL, as programs keep
/// addresses for longer, and so does a suspended VM.
#[derive(Default)]
pub struct Answers {
    by_address: BTreeMap<(Ipv4Addr, String), u64>,
    by_age: BTreeSet<(u64, Ipv4Addr, String)>,
    clock: u64,
}

impl Answers {
    pub fn remember(&mut self, address: Ipv4Addr, name: &str) {
        self.clock += 1;
        if let Some(before) = self.by_address.insert((address, name.to_owned()), self.clock) {
            self.by_age.remove(&(before, address, name.to_owned()));
        }
        self.by_age.insert((self.clock, address, name.to_owned()));
        if self.by_age.len() > MAX_REMEMBERED_ANSWERS
            && let Some((_, address, name)) = self.by_age.pop_first()
        {
            self.by_address.remove(&(address, name));
        }
    }

    pub fn names(&self, address: Ipv4Addr) -> impl Iterator<Item = &str> {
        let from_there = self.by_address.range((address, String::new())..).map(|(pair, _)| pair);
        from_there.take_while(move |pair| pair.0 == address).map(|pair| pair.1.as_str())
    }

    pub fn oldest_first(&self) -> Vec<(Ipv4Addr, String)> {
        self.by_age.iter().map(|(_, address, name)| (*address, name.clone())).collect()
    }
}
