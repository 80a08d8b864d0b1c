//! The machine that the daemon runs on. All that differs on an emulated host is behind [`Host`].
//!
//! An emulated host is a QEMU guest that the daemon runs in where the real host cannot run VMs. It is slower,
//! and it has a network of its own. If `ramet serve` started it, that *outer process* stays on the real host,
//! and there does for the daemon what its user means to happen there: it listens on ports, and runs the fetcher.

mod bind;
mod listener;
pub mod outer;
pub mod settings;

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::Path;
use std::time::Duration;

use ramet_protocol::limits::BUSY_CPU_PERCENT;
use tracing::warn;

use self::bind::bind;
use self::outer::Outer;
use crate::error::{Context, Result};
use crate::home::{Home, write_private};

pub use listener::{Bound, Client, Listening, reset_on_close};

/// How many times longer a guest may take on an emulated host.
const EMULATED_SLOWNESS: u32 = 10;

/// The default is a real host.
#[derive(Default)]
pub struct Host {
    is_emulated: bool,
    outer: Option<Outer>,
}

/// Stretches a timeout that was chosen for a real host, so that it suits this one.
#[derive(Clone, Copy, Debug)]
pub struct TimeScale(u32);

impl TimeScale {
    pub const REAL: Self = Self(1);

    pub fn of(self, time: Duration) -> Duration {
        time.saturating_mul(self.0)
    }

    pub fn seconds(self, seconds: u64) -> Duration {
        self.of(Duration::from_secs(seconds))
    }
}

impl Host {
    /// An emulated host without an outer process, as `ramet on-kvm` starts one.
    pub fn emulated() -> Self {
        Self { is_emulated: true, outer: None }
    }

    /// An emulated host with an outer process. Waits for that process to connect.
    pub async fn with_outer(home: &Home) -> Result<Self> {
        Ok(Self { is_emulated: true, outer: Some(Outer::accept(home).await?) })
    }

    /// Only for reports. Behaviour that depends on it belongs in a method here.
    pub fn is_emulated(&self) -> bool {
        self.is_emulated
    }

    pub fn time_scale(&self) -> TimeScale {
        TimeScale(if self.is_emulated { EMULATED_SLOWNESS } else { 1 })
    }

    /// For a wait on a remote service, of which only this end is slow.
    pub fn network_time_scale(&self) -> TimeScale {
        TimeScale(if self.is_emulated { 3 } else { 1 })
    }

    /// The share of a CPU above which a guest counts as busy. When emulated, even its timer ticks take much.
    pub fn busy_cpu_percent(&self) -> u32 {
        if self.is_emulated { 5 * BUSY_CPU_PERCENT } else { BUSY_CPU_PERCENT }
    }

    /// The address that stands for the real host's loopback, if that is not this host's own.
    pub(crate) fn real_loopback(&self) -> Option<Ipv4Addr> {
        self.outer.as_ref().map(|outer| outer.real_loopback)
    }

    /// A connection on which the outer process runs one job of the fetcher. Nothing if there is no such process.
    pub async fn outer_fetcher(&self) -> Result<Option<tokio::net::UnixStream>> {
        match &self.outer {
            Some(outer) => outer.fetcher().await.map(Some),
            None => Ok(None),
        }
    }

    /// Takes a TCP port on the real host. With no address it is on loopback, and with no port a free one.
    pub async fn bind(&self, address: Option<IpAddr>, port: Option<NonZeroU16>) -> Result<Bound> {
        match &self.outer {
            Some(outer) => {
                let (port, listener, forwarding) = outer.bind(address, port).await?;
                Bound::new(port, vec![listener], Some(forwarding))
            }
            None => {
                let (port, listeners) = bind(address, port)?;
                Bound::new(port, listeners, None)
            }
        }
    }

    /// Binds `address`. With none, binds a port on loopback and remembers it in the file `note`, so that the
    /// next daemon takes the same one if it is free.
    pub async fn bind_as_usual(&self, address: Option<SocketAddr>, note: &Path) -> Result<Bound> {
        if let Some(address) = address {
            return self.bind(Some(address.ip()), NonZeroU16::new(address.port())).await;
        }
        if let Some(usual) = fs::read_to_string(note).ok().and_then(|text| text.trim().parse().ok()) {
            match self.bind(None, Some(usual)).await {
                Ok(bound) => return Ok(bound),
                Err(error) => warn!("a gateway moves to another port: {error}"),
            }
        }
        let bound = self.bind(None, None).await?;
        write_private(note, &format!("{}\n", bound.port))
            .context(format!("cannot write {}", note.display()))?;
        Ok(bound)
    }

    /// Returns once the port of each dropped [`Listening`] is free.
    pub async fn settle(&self) {
        if let Some(outer) = &self.outer {
            outer.settle().await;
        }
    }
}
