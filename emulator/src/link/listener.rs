//! The two ends of a forwarded port: a listener on the real host, and its target in the emulated one.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ramet_protocol::limits::MAX_FORWARDED_CONNECTIONS;
use ramet_protocol::unix;
use rustix::net::{Shutdown, shutdown};

use super::{Link, Target};

/// A blocking listener on the real host.
pub enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    fn accept(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Unix(listener) => Ok(listener.accept()?.0.into()),
            Self::Tcp(listener) => without_delay(listener.accept()?.0),
        }
    }

    /// Refuses connections from now on.
    pub(crate) fn close(&self) {
        let _ = match self {
            Self::Unix(listener) => shutdown(listener, Shutdown::Read),
            Self::Tcp(listener) => shutdown(listener, Shutdown::Read),
        };
    }

    /// Forwards every connection to `target`, from a thread of its own. Each listener has its own
    /// limit, so that a crowd at a TCP port cannot shut the owner out of the Unix socket.
    pub(crate) fn forward(self: Arc<Self>, link: Arc<Link>, target: Target) -> io::Result<()> {
        let (ended, endings) = mpsc::channel();
        let mut open = 0;
        let accept_all = move || {
            loop {
                open -= endings.try_iter().count();
                if open == MAX_FORWARDED_CONNECTIONS && endings.recv().is_ok() {
                    open -= 1;
                }
                let link = link.clone();
                let target = target.clone();
                let ended = ended.clone();
                let started = self.accept().and_then(|socket| {
                    thread::Builder::new().spawn(move || {
                        link.forward(socket, target);
                        let _ = ended.send(());
                    })
                });
                match started {
                    Ok(_) => open += 1,
                    // It was closed.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    // Out of descriptors or threads, until some connection ends.
                    Err(_) => thread::sleep(Duration::from_millis(50)),
                }
            }
        };
        thread::Builder::new().spawn(accept_all).map(drop)
    }
}

impl Target {
    pub(crate) fn connect(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Unix(path) => Ok(unix::connect(path.as_ref())?.into()),
            Self::Tcp(address) | Self::Port(address) => without_delay(TcpStream::connect(address)?),
        }
    }
}

fn without_delay(socket: TcpStream) -> io::Result<OwnedFd> {
    socket.set_nodelay(true)?;
    Ok(socket.into())
}
