//! A TCP port that has been taken on the real host, and serving its clients.

use std::io;
use std::num::NonZeroU16;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{Shutdown, shutdown};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::outer::Forwarding;
use crate::error::Result;

/// How long to pause after `accept` fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub type Client = TcpStream;

/// Chooses whether closing the socket sends a reset, which keeps a client from mistaking a partial answer for
/// a whole one. Set in advance, it also covers a task that is dropped and a daemon that is killed.
pub fn reset_on_close(client: impl AsFd, resets: bool) {
    // Any socket takes this option.
    let _ = set_socket_linger(client, resets.then_some(Duration::ZERO));
}

pub struct Bound {
    pub port: NonZeroU16,
    listeners: Vec<TcpListener>,
    forwarding: Option<Forwarding>,
}

/// Dropping it frees the port and ends every connection.
pub struct Listening {
    bound: Arc<Bound>,
    task: JoinHandle<()>,
}

impl Bound {
    pub(super) fn new(
        port: NonZeroU16,
        listeners: Vec<std::net::TcpListener>,
        forwarding: Option<Forwarding>,
    ) -> Result<Self> {
        let listeners = listeners.into_iter().map(|listener| {
            listener.set_nonblocking(true)?;
            TcpListener::from_std(listener)
        });
        Ok(Self { port, listeners: listeners.collect::<io::Result<_>>()?, forwarding })
    }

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
        if let Some(forwarding) = &self.bound.forwarding {
            forwarding.end();
        }
        for listener in &self.bound.listeners {
            let _ = shutdown(listener, Shutdown::Read);
        }
    }
}
