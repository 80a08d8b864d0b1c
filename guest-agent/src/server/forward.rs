//! Connections that an SSH client forwards, out of the guest or into it.
//!
//! Each socket is made by a thread with its user's rights, and then carried like a published port's.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use ramet_protocol::agent::frame::{self, Frame};
use ramet_protocol::agent::{Endpoint, Failure, FailureCode, Reply};
use ramet_protocol::limits::{PORT_BACKLOG, SSH_DIAL_SECONDS};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionbio;

use super::connection::Connection;
use super::tunnel::Tunnels;
use crate::process::User;
use crate::{cannot, invalid};

/// How long to stop accepting after running out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// It starts with the first call, so a guest that forwards nothing pays nothing.
#[derive(Default)]
pub struct Forwarder(Option<Arc<Shared>>);

struct Shared {
    tunnels: Tunnels,
    /// Accepted connections that were announced to the host, which has yet to take them. There is at most one
    /// for each listener.
    announced: Mutex<BTreeMap<u64, TcpStream>>,
    last_id: AtomicU64,
}

type Work = fn(&Shared, &Endpoint, &File) -> io::Result<()>;

impl Forwarder {
    /// Each of these takes the connection over.
    pub fn dial(&mut self, to: Endpoint, from: &mut Connection) -> io::Result<()> {
        self.start(Shared::dial, to, from)
    }

    pub fn listen(&mut self, at: Endpoint, from: &mut Connection) -> io::Result<()> {
        self.start(Shared::listen, at, from)
    }

    pub fn take(&mut self, id: u64, from: &mut Connection) -> Result<(), Failure> {
        let gone = || Failure::new(FailureCode::NotFound, "the connection is no longer there");
        let shared = self.0.as_ref().ok_or_else(gone)?;
        let client = shared.announced().remove(&id).ok_or_else(gone)?;
        shared.join(&stream_of(from)?, client)?;
        from.close();
        Ok(())
    }

    fn start(&mut self, work: Work, endpoint: Endpoint, from: &mut Connection) -> io::Result<()> {
        let host = stream_of(from)?;
        let shared = match &self.0 {
            Some(shared) => shared.clone(),
            None => self.0.insert(Shared::start().map_err(cannot("start to carry connections"))?).clone(),
        };
        let serve = move || {
            let done = act_as(&endpoint).and_then(|()| Ok(work(&shared, &endpoint, &host)?));
            // The host may have given up.
            let _ = done.map_err(|failure| reply(&host, &Reply::Failed(failure)));
        };
        thread::Builder::new().spawn(serve).map_err(cannot("start a thread"))?;
        from.close();
        Ok(())
    }
}

impl Shared {
    fn start() -> io::Result<Arc<Self>> {
        use_built_in_resolver();
        Ok(Arc::new(Self { tunnels: Tunnels::start()?, announced: Mutex::default(), last_id: 0.into() }))
    }

    fn announced(&self) -> MutexGuard<'_, BTreeMap<u64, TcpStream>> {
        self.announced.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn join(&self, host: &File, peer: TcpStream) -> io::Result<()> {
        peer.set_nodelay(true)?;
        peer.set_nonblocking(true)?;
        let own = host.try_clone()?;
        reply(host, &Reply::Ready)?;
        self.tunnels.add(own.into(), peer.into());
        Ok(())
    }

    fn dial(&self, to: &Endpoint, host: &File) -> io::Result<()> {
        let mut errors = Vec::new();
        for address in resolve(to)? {
            match TcpStream::connect_timeout(&address, Duration::from_secs(SSH_DIAL_SECONDS)) {
                Ok(server) => return self.join(host, server),
                Err(error) => errors.push(error),
            }
        }
        Err(cannot(format_args!("connect to port {} of {}", to.port, to.host))(first_of(errors)))
    }

    fn listen(&self, at: &Endpoint, mut host: &File) -> io::Result<()> {
        let (listeners, port) = bind(at)?;
        ioctl_fionbio(host, false)?;
        reply(host, &Reply::Listening { port })?;
        let mut watched: Vec<_> = listeners.iter().map(|one| PollFd::new(one, PollFlags::IN)).collect();
        watched.push(PollFd::new(host, PollFlags::IN));
        // The host sends only in answer to an announcement, so any event on its stream here means that it has
        // disconnected.
        while poll(&mut watched, None).is_err() || watched[listeners.len()].revents().is_empty() {
            for listener in &listeners {
                match listener.accept() {
                    Ok((client, from)) => {
                        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
                        self.announced().insert(id, client);
                        let answer =
                            reply(host, &Reply::Knock { id, from }).and_then(|()| Frame::read(&mut host));
                        self.announced().remove(&id);
                        answer?;
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(_) => thread::sleep(ACCEPT_PAUSE),
                }
            }
        }
        Ok(())
    }
}

/// Listens on every address of the name that can be bound, with the same port for all.
fn bind(at: &Endpoint) -> io::Result<(Vec<TcpListener>, u16)> {
    let mut listeners = Vec::new();
    let mut errors = Vec::new();
    let mut port = at.port;
    for address in resolve(at)? {
        match TcpListener::bind((address.ip(), port)) {
            Ok(listener) => {
                rustix::net::listen(&listener, PORT_BACKLOG)?;
                listener.set_nonblocking(true)?;
                port = listener.local_addr()?.port();
                listeners.push(listener);
            }
            Err(error) => errors.push(error),
        }
    }
    // If another program has the port on one address, some clients would reach that program.
    errors.sort_by_key(|error| error.kind() != ErrorKind::AddrInUse);
    if listeners.is_empty() || errors.first().is_some_and(|error| error.kind() == ErrorKind::AddrInUse) {
        return Err(cannot(format_args!("listen on port {port} of {}", at.host))(first_of(errors)));
    }
    Ok((listeners, port))
}

fn resolve(Endpoint { host, port, .. }: &Endpoint) -> io::Result<Vec<SocketAddr>> {
    // An image's /etc/hosts often has only one of the two.
    if host == "localhost" {
        return Ok(vec![([127, 0, 0, 1], *port).into(), (std::net::Ipv6Addr::LOCALHOST, *port).into()]);
    }
    let found = (host.as_str(), *port).to_socket_addrs();
    Ok(found.map_err(cannot(format_args!("find the host {host:?}")))?.collect())
}

fn first_of(errors: Vec<io::Error>) -> io::Error {
    errors.into_iter().next().unwrap_or_else(|| invalid("the name has no address"))
}

/// A static program would otherwise load the modules in the image's nsswitch.conf, which are built
/// for another C library.
#[allow(unsafe_code)]
fn use_built_in_resolver() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    // SAFETY: both are C strings that live for ever, and no thread looks up a name before this.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

fn act_as(endpoint: &Endpoint) -> Result<(), Failure> {
    match User::find(endpoint.user.as_deref())?.credentials {
        Some(credentials) => Ok(credentials.assume_in_thread().map_err(cannot("act as the user"))?),
        None => Ok(()),
    }
}

fn stream_of(connection: &Connection) -> io::Result<File> {
    if connection.is_serial() {
        return Err(invalid("a serial port cannot carry a connection"));
    }
    Ok(connection.duplicate_stream()?.into())
}

/// The stream is empty, so it has room for this.
fn reply(mut host: &File, reply: &Reply) -> io::Result<()> {
    host.write_all(&frame::message(reply)?)
}
