//! Running the daemon on listeners that are already open.

use std::sync::Arc;
use std::time::Duration;

use ramet_access::Access;
use ramet_base::config::Config;
use ramet_base::error::{Context, Result};
use ramet_base::home::Home;
use ramet_base::host::{Host, Listening};
use ramet_engine::{Engine, Services};
use ramet_machine::{Kvm, cgroup};
use ramet_store::Database;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tracing::warn;

use crate::e2b::timeouts::enforce_timeouts;
use crate::gateway;
use crate::http::auth::ListenerKind;
use crate::http::tcp;
use crate::listen::{Listeners, report_ready};
use crate::router::for_listener;
use crate::state::Server;
use crate::tls::Pem;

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
    /// Whether an outer process takes ports on the real host for this one; see [`ramet_base::host::outer`].
    pub has_outer: bool,
    /// Whether its VMs would end with this process, as they do in a container or an emulated host.
    pub is_last: bool,

    /// The certificate and key of the TCP port, if it speaks TLS.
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
    let Listeners { lock, unix, tcp, endpoint } = listeners;
    std::mem::forget(lock);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let services = open_services(&home, &options).await?;
    let database = services.database.clone();
    let server = Server::new(services, endpoint);
    let engine = &server.engine;

    let tls = options.tls.as_ref().map(Pem::acceptor).transpose()?;
    let recovery = engine.recover().await?;
    let _gateway = gateway::start(&server, &home).await?;
    let _ssh = start_ssh(&server, &home).await?;
    // If it takes longer, it goes on in the background.
    let _ = timeout(server.host.time_scale().of(RECOVERY_WAIT), recovery).await;
    engine.start();
    tokio::spawn(enforce_timeouts(server.sandboxes.clone()));

    unix.set_nonblocking(true)?;
    tcp.set_nonblocking(true)?;
    let api = crate::http::router(server.clone());
    let router = |listener| for_listener(api.clone(), server.clone(), listener);
    let on_tcp = tcp::serve(server.clone(), TcpListener::from_std(tcp)?, tls, router(ListenerKind::Tcp));
    let on_tcp = tokio::spawn(on_tcp);
    let on_unix = axum::serve(UnixListener::from_std(unix)?, router(ListenerKind::Unix));
    let on_unix = tokio::spawn(on_unix.with_graceful_shutdown(until_shut_down(engine.clone())).into_future());
    report_ready(&server.addresses.api_url);

    let result = tokio::select! {
        () = engine.until_shut_down() => Ok(()),
        _ = terminate.recv() => obey_signal(engine, options.is_last).await,
        _ = interrupt.recv() => obey_signal(engine, options.is_last).await,
    };
    engine.close().await;
    // A stale socket is harmless, and a client that lingers is not waited for.
    let _ = std::fs::remove_file(home.socket());
    let _ = timeout(LAST_REPLIES, async { tokio::join!(on_tcp, on_unix) }).await;
    // All is safe in the database's log, so the next daemon loses nothing if this fails.
    if let Err(error) = database.close() {
        warn!("cannot close the database: {error}");
    }
    result
}

/// What the engine stands on: this data directory, this host and its KVM.
async fn open_services(home: &Home, options: &Options) -> Result<Services> {
    // First, since the VMs that an earlier daemon left may be without their limits until then.
    let cgroup = cgroup::claim();
    if options.repair {
        ramet_store::repair(home.path()).context("cannot repair the database")?;
    }
    home.create_layout()?;
    let database = Database::open(home.path())
        .context(format!("cannot open the database in {}", home.path().display()))?;
    let database = Arc::new(database);
    let host = if options.has_outer {
        Host::with_outer(home).await?
    } else if options.emulated {
        Host::emulated()
    } else {
        Host::default()
    };
    Ok(Services {
        hypervisor: Arc::new(Kvm::new(home.clone(), &host, &options.config, cgroup)),
        access: Access::new(database.clone()),
        home: home.clone(),
        config: Arc::new(options.config.clone()),
        host: Arc::new(host),
        database,
    })
}

/// It serves until the result is dropped.
async fn start_ssh(server: &Server, home: &Home) -> Result<Listening> {
    let services = ramet_ssh::Services {
        engine: server.engine.clone(),
        access: server.access.clone(),
        authenticator: server.authenticator.clone(),
        permits: server.permits.clone(),
        host: server.host.clone(),
    };
    let (listening, description) = ramet_ssh::start(services, home, server.config.ssh_listen).await?;
    server.addresses.ssh.get_or_init(|| description);
    Ok(listening)
}

/// A VM that cannot be suspended is left to the next daemon. If it would not live to see one, this daemon stays,
/// so that room can be made or the VM killed, and tries again.
async fn obey_signal(engine: &Engine, is_last: bool) -> Result<()> {
    engine.begin_ending();
    loop {
        match engine.shut_down().await {
            Err(error) if is_last && engine.has_running_vms() => {
                warn!("{error}; trying again, as ending now would cut its power")
            }
            outcome => return outcome.map(drop),
        }
        if timeout(SHUTDOWN_RETRY, engine.until_shut_down()).await.is_ok() {
            return Ok(());
        }
    }
}

async fn until_shut_down(engine: Engine) {
    engine.until_shut_down().await;
}
