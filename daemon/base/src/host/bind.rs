//! Taking a TCP port on the host that this process runs on.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::num::NonZeroU16;
use std::ops::Range;
use std::time::Duration;

use ramet_protocol::api::Code;
use ramet_protocol::limits::PORT_BACKLOG;
use rustix::net::sockopt;

use crate::error::{Error, Result};
use crate::util::random;

/// Below the range from which Linux gives ports to outgoing connections, so that none of those
/// takes a VM's port while no daemon holds it.
const CHOSEN_PORTS: Range<u16> = 20_000..32_768;
const CHOICES: usize = 200;
const KEEPALIVE_IDLE: Duration = Duration::from_secs(120);

/// With no address, listens on 127.0.0.1, and on ::1 if the host has it. With no port, finds a free one.
pub fn bind(address: Option<IpAddr>, port: Option<NonZeroU16>) -> Result<(NonZeroU16, Vec<TcpListener>)> {
    if let Some(port) = port {
        return Ok((port, bind_port(address, port).map_err(|error| explain(address, port, &error))?));
    }
    for _ in 0..CHOICES {
        let offset = u16::from_le_bytes(random()?) % (CHOSEN_PORTS.end - CHOSEN_PORTS.start);
        let Some(port) = NonZeroU16::new(CHOSEN_PORTS.start + offset) else { continue };
        match bind_port(address, port) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return Ok((port, bound.map_err(|error| explain(address, port, &error))?)),
        }
    }
    let Range { start, end } = CHOSEN_PORTS;
    Err(Error::new(Code::PortInUse, format!("no host port from {start} to {} is free", end - 1)))
}

fn bind_port(address: Option<IpAddr>, port: NonZeroU16) -> io::Result<Vec<TcpListener>> {
    let listen = |address: IpAddr| {
        let listener = TcpListener::bind((address, port.get()))?;
        rustix::net::listen(&listener, PORT_BACKLOG)?;
        // Each connection inherits these options. Without them, a client that has vanished would count
        // against the connection limit for ever.
        sockopt::set_socket_keepalive(&listener, true)?;
        sockopt::set_tcp_keepidle(&listener, KEEPALIVE_IDLE)?;
        io::Result::Ok(listener)
    };
    let mut listeners = vec![listen(address.unwrap_or(Ipv4Addr::LOCALHOST.into()))?];
    if address.is_none() {
        match listen(Ipv6Addr::LOCALHOST.into()) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)) => {}
            // If another program has it there, `localhost` would lead some clients to that program.
            listener => listeners.push(listener?),
        }
    }
    Ok(listeners)
}

fn explain(address: Option<IpAddr>, port: NonZeroU16, error: &io::Error) -> Error {
    match (error.kind(), address) {
        (ErrorKind::AddrInUse, _) => Error::new(Code::PortInUse, format!("host port {port} is in use")),
        (ErrorKind::PermissionDenied, _) => {
            Error::bad_request(format!("this user may not listen on host port {port}; choose one above 1023"))
        }
        (ErrorKind::AddrNotAvailable, Some(address)) => {
            Error::bad_request(format!("{address} is not an address of the daemon's host"))
        }
        _ => Error::internal(format!("cannot listen on host port {port}: {error}")),
    }
}
