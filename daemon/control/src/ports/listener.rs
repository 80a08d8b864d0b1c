//! Listening on the real host: directly, or from an emulated host through its outer process.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, io};

use futures_util::future::select_all;
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{Shutdown, shutdown};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::bind::bind;
use super::outer::{Lease, Outer};
use crate::error::{Context, Result};
use crate::home::write_private;
use crate::log;

/// After running out of descriptors, until some connection may have ended.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub type Client = TcpStream;

/// A reset keeps a client from taking what it has for the whole answer. Turned on beforehand, it
/// also covers a task that is dropped and a daemon that is killed.
pub fn reset_on_close(client: impl AsFd, resets: bool) {
    // Any socket takes this option.
    let _ = set_socket_linger(client, resets.then_some(Duration::ZERO));
}

#[derive(Default)]
pub struct Host {
    /// Set at the start, in an emulated host.
    pub outer: OnceLock<Outer>,
}

pub struct Bound {
    pub port: NonZeroU16,
    listeners: Vec<TcpListener>,
    lease: Option<Lease>,
}

/// Dropping it frees the port and ends every connection.
pub struct Listening {
    bound: Arc<Bound>,
    task: JoinHandle<()>,
}

impl Host {
    /// With no address, loopback. With no port, a free one.
    pub async fn bind(&self, address: Option<IpAddr>, port: Option<NonZeroU16>) -> Result<Bound> {
        let (port, listeners, lease) = match self.outer.get() {
            Some(outer) => {
                let (port, listener, lease) = outer.bind(address, port).await?;
                (port, vec![listener], Some(lease))
            }
            None => {
                let (port, listeners) = bind(address, port)?;
                (port, listeners, None)
            }
        };
        let listeners = listeners.into_iter().map(|listener| {
            listener.set_nonblocking(true)?;
            TcpListener::from_std(listener)
        });
        Ok(Bound { port, listeners: listeners.collect::<io::Result<_>>()?, lease })
    }

    /// With no address, a port on loopback: the one that `note` has from last time, if it is free.
    pub async fn bind_as_usual(&self, address: Option<SocketAddr>, note: &Path) -> Result<Bound> {
        if let Some(address) = address {
            return self.bind(Some(address.ip()), NonZeroU16::new(address.port())).await;
        }
        if let Some(usual) = fs::read_to_string(note).ok().and_then(|text| text.trim().parse().ok()) {
            match self.bind(None, Some(usual)).await {
                Ok(bound) => return Ok(bound),
                Err(error) => log(format_args!("a gateway moves to another port: {error}")),
            }
        }
        let bound = self.bind(None, None).await?;
        write_private(note, &format!("{}\n", bound.port))
            .context(format!("cannot write {}", note.display()))?;
        Ok(bound)
    }

    /// Returns once the port of each dropped [`Listening`] is free.
    pub async fn settle(&self) {
        if let Some(outer) = self.outer.get() {
            outer.settle().await;
        }
    }
}

impl Bound {
    /// Serves at most `limit` clients at once. The others wait in the backlog.
    pub fn serve<F>(self, limit: usize, serve: impl Fn(Client) -> F + Send + 'static) -> Listening
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let bound = Arc::new(self);
        let served = bound.clone();
        let task = tokio::spawn(async move {
            let mut clients = JoinSet::new();
            loop {
                tokio::select! {
                    Some(_) = clients.join_next() => {}
                    client = served.accept(), if clients.len() < limit => drop(clients.spawn(serve(client))),
                }
            }
        });
        Listening { bound, task }
    }

    async fn accept(&self) -> Client {
        loop {
            match select_all(self.listeners.iter().map(|listener| Box::pin(listener.accept()))).await.0 {
                Ok((client, _)) if client.set_nodelay(true).is_ok() => return client,
                _ => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

impl Drop for Listening {
    /// The task closes the sockets a moment later, but the port must be free now.
    fn drop(&mut self) {
        self.task.abort();
        self.bound.lease.iter().for_each(Lease::end);
        for listener in &self.bound.listeners {
            let _ = shutdown(listener, Shutdown::Read);
        }
    }
}
