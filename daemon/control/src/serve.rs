//! Running the daemon on listeners that are already open.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::config::Config;
use crate::error::{Context, Result};
use crate::home::Home;
use crate::http::Door;
use crate::listen::{Listeners, report_ready};
use crate::ports::outer::Outer;
use crate::tls::Pem;
use crate::verbs::shutdown::shutdown;
use crate::{Daemon, database, gateway, http, life, log, ports, recovery};

/// How long requests wait for recovery, so that the first list is right.
const RECOVERY_WAIT: Duration = Duration::from_secs(3);
/// How long the last replies have to reach their clients.
const LAST_REPLIES: Duration = Duration::from_secs(1);
const SHUTDOWN_RETRY: Duration = Duration::from_secs(5);
/// Each guest that is starting takes a thread, and none may wait for another's.
const MAX_BLOCKING_THREADS: usize = 8192;

pub struct Options {
    /// Whether this process runs in an emulated host.
    pub emulated: bool,
    /// Whether an outer process takes ports on the real host for this one; see [`ports::outer`].
    pub has_outer: bool,
    /// Whether its VMs would end with this process, as they do in a container or an emulated host.
    pub is_last: bool,
    pub gateway: gateway::Options,
    /// Of the TCP port.
    pub tls: Option<Pem>,
    pub config: Config,
    /// Whether to set a damaged database aside, and not refuse to start.
    pub repair: bool,
}

/// Serves until `ramet shutdown`, SIGTERM or SIGINT has suspended every VM. The caller then exits,
/// which is what frees the data directory.
pub fn serve(home: Home, listeners: Listeners, options: Options) -> Result<()> {
    // Each running VM takes two descriptors, and each command two more. If the limit cannot be
    // raised, the lower one holds.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
        .context("cannot start the daemon's threads")?;
    let result = runtime.block_on(run(home, listeners, options));
    runtime.shutdown_background();
    result
}

async fn run(home: Home, listeners: Listeners, options: Options) -> Result<()> {
    let Listeners { lock, unix, tcp, access } = listeners;
    std::mem::forget(lock);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // First, since the VMs that an earlier daemon left may be without their limits until then.
    let cgroup = crate::cgroup::claim();
    if options.repair {
        database::repair(home.path()).context("cannot repair the database")?;
    }
    let daemon = Daemon::open(home, access, options.emulated, options.config)?;
    if let Some(cgroup) = cgroup {
        daemon.cgroup.get_or_init(|| cgroup);
    }
    if options.has_outer {
        daemon.fetcher.use_outer(&daemon.home)?;
        daemon.outbound.use_outer()?;
        let outer = Outer::meet(&daemon.home).await?;
        daemon.ports.host.outer.get_or_init(|| outer);
    }
    let tls = options.tls.as_ref().map(Pem::acceptor).transpose()?;
    crate::webhooks::start(&daemon)?;
    let recovery = recovery::recover(&daemon)?;
    ports::restore(&daemon).await?;
    let _gateway = gateway::start(&daemon, options.gateway).await?;
    let _ssh = crate::ssh::start(&daemon).await?;
    // If it takes longer, it goes on in the background.
    let _ = timeout(RECOVERY_WAIT * daemon.slowness(), recovery).await;
    crate::bucket::start(&daemon);
    life::start(&daemon);
    let refilling = tokio::spawn(crate::vmm::Spares::keep_ready(daemon.clone()));
    tokio::spawn(crate::e2b::enforce_timeouts(daemon.clone()));

    unix.set_nonblocking(true)?;
    tcp.set_nonblocking(true)?;
    let router = http::router(daemon.clone());
    let doors = |door| http::doors(router.clone(), daemon.clone(), door);
    let on_tcp =
        tokio::spawn(http::tcp::serve(daemon.clone(), TcpListener::from_std(tcp)?, tls, doors(Door::Tcp)));
    let on_unix = axum::serve(UnixListener::from_std(unix)?, doors(Door::Unix));
    let on_unix = tokio::spawn(on_unix.with_graceful_shutdown(finished(daemon.clone())).into_future());
    report_ready(&daemon.access.url);

    let result = tokio::select! {
        () = finished(daemon.clone()) => Ok(()),
        _ = terminate.recv() => obey_signal(&daemon, options.is_last).await,
        _ = interrupt.recv() => obey_signal(&daemon, options.is_last).await,
    };
    refilling.abort();
    tokio::join!(daemon.spares.dismiss(), daemon.standbys.dismiss_all());
    crate::webhooks::finish(&daemon).await;
    // A stale socket is harmless, and a client that lingers is not waited for.
    let _ = std::fs::remove_file(daemon.home.socket());
    let _ = timeout(LAST_REPLIES, async { tokio::join!(on_tcp, on_unix) }).await;
    // All is safe in the log, so the next daemon loses nothing if this fails.
    daemon.database.close().context("cannot close the database").unwrap_or_else(log);
    result
}

/// A VM that cannot be suspended is left to the next daemon. If it would not live to see one, this daemon stays,
/// so that room can be made or the VM killed, and tries again.
async fn obey_signal(daemon: &Arc<Daemon>, is_last: bool) -> Result<()> {
    daemon.is_ending.store(true, Ordering::Relaxed);
    loop {
        match shutdown(daemon.clone()).await {
            Err(error) if is_last && !daemon.running().is_empty() => {
                log(format_args!("{error}; trying again, as ending now would cut its power"))
            }
            outcome => return outcome.map(drop),
        }
        if timeout(SHUTDOWN_RETRY, daemon.until_finished()).await.is_ok() {
            return Ok(());
        }
    }
}

async fn finished(daemon: Arc<Daemon>) {
    daemon.until_finished().await;
}
