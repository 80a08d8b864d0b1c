//! DNS for the guest: what the host knows of names, and the relay to its resolvers.

pub(crate) mod message;
pub(crate) mod query;
pub(crate) mod session;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ramet_protocol::limits::{MAX_DNS_SERVERS, MAX_HOSTS_NAMES};

pub(crate) const PORT: u16 = 53;

/// The servers of a resolv.conf. With none, the host itself is asked, as resolv.conf(5) says.
pub fn servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |line: &str| match *line.split_whitespace().take(2).collect::<Vec<_>>() {
        ["nameserver", address] => address.parse::<IpAddr>().ok(),
        _ => None,
    };
    let mut servers: Vec<_> = resolv_conf.lines().filter_map(server).take(MAX_DNS_SERVERS).collect();
    if servers.is_empty() {
        servers.push(Ipv4Addr::LOCALHOST.into());
    }
    servers.into_iter().map(|address| SocketAddr::new(address, PORT)).collect()
}

/// The IPv4 names of a hosts file. The first line with a name counts.
pub fn hosts(file: &str) -> BTreeMap<String, Ipv4Addr> {
    let entries = file.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address: Ipv4Addr = words.next()?.parse().ok()?;
        Some(words.map(move |name| (name.trim_end_matches('.').to_ascii_lowercase(), address)))
    });
    entries.flatten().take(MAX_HOSTS_NAMES).collect::<Vec<_>>().into_iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolv_conf_gives_its_servers_in_order() {
        let found =
            servers("# nameserver 127.0.0.9\nsearch a\nnameserver\t127.0.0.53 # stub\r\nnameserver ::1");
        assert_eq!(found, ["127.0.0.53:53".parse().unwrap(), "[::1]:53".parse().unwrap()]);
        assert_eq!(servers(""), ["127.0.0.1:53".parse().unwrap()]);
    }

    #[test]
    fn the_first_line_of_a_hosts_file_wins() {
        let found = hosts("10.0.0.1 DB db.corp # old\n::1 six\n10.0.0.2 db\n");
        let address = Ipv4Addr::new(10, 0, 0, 1);
        assert_eq!(found, [("db".to_owned(), address), ("db.corp".to_owned(), address)].into());
    }
}
