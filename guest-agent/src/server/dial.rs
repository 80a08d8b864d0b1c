//! Connecting to the guest's own servers, for published ports and the gateway.
//!
//! A server with a short backlog drops the connections that do not fit, and TCP would try those
//! again only after 1, 3, 7 seconds. So they wait here in a queue, and the first tries often.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use ramet_protocol::agent::{Failure, FailureCode, Reply, frame};
use ramet_protocol::limits::PORT_ACCEPT_SECONDS;

use super::connection::Connection;
use super::tunnel::Tunnels;
use crate::cannot;

/// Within one machine a handshake takes no time, unless the server's backlog is full.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(10);

/// Its threads start with the first call, so a guest that serves nothing pays nothing.
#[derive(Default)]
pub struct Dialer(Option<Sender<Call>>);

struct Call {
    host: File,
    port: u16,
    own_address: Option<IpAddr>,
}

/// The connections that wait for the server on one port, oldest first.
struct PortQueue {
    calls: VecDeque<Call>,
    last_moved: Instant,
}

impl Dialer {
    /// Takes the connection over.
    pub fn call(&mut self, port: u16, own_address: Option<IpAddr>, from: &mut Connection) -> io::Result<()> {
        if from.is_serial() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "a serial port cannot carry a connection"));
        }
        let call = Call { host: from.duplicate_stream()?.into(), port, own_address };
        let calls = match &self.0 {
            Some(calls) => calls,
            None => self.0.insert(start().map_err(cannot("start to carry connections"))?),
        };
        calls.send(call).map_err(|_| io::Error::other("connections are no longer carried"))?;
        from.close();
        Ok(())
    }
}

fn start() -> io::Result<Sender<Call>> {
    let (sender, calls) = mpsc::channel();
    let tunnels = Tunnels::start()?;
    thread::Builder::new().spawn(move || serve(&calls, &tunnels))?;
    Ok(sender)
}

fn serve(calls: &Receiver<Call>, tunnels: &Tunnels) {
    let mut queues = BTreeMap::<u16, PortQueue>::new();
    loop {
        let first = if queues.is_empty() { calls.recv().map(Some) } else { Ok(None) };
        let Ok(first) = first else { return };
        for call in first.into_iter().chain(calls.try_iter()) {
            let new = || PortQueue { calls: VecDeque::new(), last_moved: Instant::now() };
            queues.entry(call.port).or_insert_with(new).calls.push_back(call);
        }
        queues.retain(|_, queue| {
            queue.advance(tunnels);
            !queue.calls.is_empty()
        });
    }
}

impl PortQueue {
    fn advance(&mut self, tunnels: &Tunnels) {
        while let Some(call) = self.calls.pop_front() {
            match call.connect() {
                Ok(server) => {
                    self.last_moved = Instant::now();
                    if call.reply(&Reply::Ready).is_ok() {
                        tunnels.add(call.host.into(), server.into());
                    }
                }
                Err(error) if error.kind() != ErrorKind::TimedOut => call.refuse(error.into()),
                Err(_) if self.last_moved.elapsed().as_secs() < PORT_ACCEPT_SECONDS => {
                    return self.calls.push_front(call);
                }
                Err(_) => {
                    let message = format!(
                        "the server on port {} has accepted no connection for {PORT_ACCEPT_SECONDS} seconds",
                        call.port
                    );
                    self.calls.push_front(call);
                    let failure = Failure::new(FailureCode::Exhausted, message);
                    self.calls.drain(..).for_each(|call| call.refuse(failure.clone()));
                }
            }
        }
    }
}

impl Call {
    fn connect(&self) -> io::Result<TcpStream> {
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        for address in loopback.into_iter().chain(self.own_address) {
            match TcpStream::connect_timeout(&(address, self.port).into(), CONNECT_TIMEOUT) {
                // With no listener, a socket whose own port happens to be the target connects to itself.
                Ok(server) if server.local_addr().ok() == server.peer_addr().ok() => {}
                Ok(server) => {
                    server.set_nodelay(true)?;
                    server.set_nonblocking(true)?;
                    return Ok(server);
                }
                Err(error) if is_absence(&error) => {}
                Err(error) => return Err(cannot(format_args!("connect to port {}", self.port))(error)),
            }
        }
        Err(io::Error::new(ErrorKind::NotFound, format!("nothing listens on port {}", self.port)))
    }

    /// The stream is empty, so it has room for this.
    fn reply(&self, reply: &Reply) -> io::Result<()> {
        (&self.host).write_all(&frame::message(reply)?)
    }

    fn refuse(self, failure: Failure) {
        // The host may have given up.
        let _ = self.reply(&Reply::Failed(failure));
    }
}

/// Whether no server is at an address, or the guest does not have that address.
fn is_absence(error: &io::Error) -> bool {
    use ErrorKind::{AddrNotAvailable, ConnectionRefused, HostUnreachable, NetworkUnreachable};
    matches!(error.kind(), ConnectionRefused | AddrNotAvailable | NetworkUnreachable | HostUnreachable)
        || error.raw_os_error() == Some(libc::EAFNOSUPPORT)
}
