//! `ramet serve`, `ramet status` and `ramet shutdown`.

use std::env;
use std::net::SocketAddr;
use std::path::{self, PathBuf};
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use ramet_control::config::Config;
use ramet_control::gateway;
use ramet_control::home::Home;
use ramet_control::listen::Listeners;
use ramet_control::logging;
use ramet_control::tls::Pem;
use ramet_control::unrecorded;
use ramet_protocol::api::{DaemonStatus, Empty, Failure, ShutDown};
use ramet_protocol::environment::{EMULATE_VARIABLE, is_emulated};
use ramet_protocol::size::MIB;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use crate::client::Client;
use crate::output::{Output, field_rows, notice, table};
use crate::{autostart, emulated, supervisor, tls};

/// Gives the daemon in an emulated host the text of the real host's `config.toml`.
pub const OUTER_CONFIG: &str = "RAMET_OUTER_CONFIG";
/// And its certificate and key, if it is to speak TLS.
pub const OUTER_TLS: &str = "RAMET_OUTER_TLS";
const END_POLL: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct Serve {
    /// Where the API listens on TCP [default: a port on 127.0.0.1, the same as last time if it is free]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The API's certificate chain, in PEM [default beyond loopback: one that the daemon signs itself]
    #[arg(long, value_name = "FILE", requires = "tls_key", value_parser = |text: &str| path::absolute(text))]
    tls_certificate: Option<PathBuf>,
    /// That certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_certificate", value_parser = |text: &str| path::absolute(text))]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP even beyond loopback, as behind a proxy that does the TLS
    #[arg(long, conflicts_with = "tls_certificate")]
    no_tls: bool,
    /// Where the HTTP gateway listens [default: a port on loopback, the same as last time if it is free]
    #[arg(long, value_name = "ADDR", env = "RAMET_GATEWAY_LISTEN")]
    gateway_listen: Option<SocketAddr>,
    /// The gateway answers to PORT-VM.SUFFIX [default: localhost]
    #[arg(long, value_name = "SUFFIX", env = "RAMET_GATEWAY_SUFFIX")]
    gateway_suffix: Option<gateway::Suffix>,
    /// Where the SSH gateway listens [default: a port on loopback, the same as last time if it is free]
    #[arg(long, value_name = "ADDR")]
    ssh_listen: Option<SocketAddr>,
    /// Run the VMs in an emulated host even if KVM works
    #[arg(long, env = EMULATE_VARIABLE, value_parser = clap::builder::FalseyValueParser::new())]
    emulate: bool,
    /// Log as text, or as one JSON object a line [default: text]
    #[arg(long, value_name = "text|json")]
    log_format: Option<logging::Format>,
    /// If the database is damaged, set it aside and start a new one; see `ramet recover`
    #[arg(long)]
    repair: bool,
    /// Run the daemon as a child, and start it again if it dies [default: only as process 1]
    #[arg(long, env = "RAMET_SUPERVISE", value_parser = clap::builder::FalseyValueParser::new())]
    supervise: bool,
    /// Started by another command, which is content with any daemon
    #[arg(long, hide = true)]
    on_demand: bool,
}

impl Serve {
    /// A flag wins over the file.
    fn over(&self, file: Config) -> Config {
        Config {
            listen: self.listen.or(file.listen),
            tls: if self.no_tls || self.tls_key.is_some() { Some(!self.no_tls) } else { file.tls },
            tls_certificate: self.tls_certificate.clone().or(file.tls_certificate),
            tls_key: self.tls_key.clone().or(file.tls_key),
            gateway_listen: self.gateway_listen.or(file.gateway_listen),
            gateway_suffix: self.gateway_suffix.clone().unwrap_or(file.gateway_suffix),
            ssh_listen: self.ssh_listen.or(file.ssh_listen),
            emulate: self.emulate || file.emulate,
            log_format: self.log_format.unwrap_or(file.log_format),
            ..file
        }
    }
}

pub fn serve(options: Serve) -> Result<ExitCode> {
    // For a fault in the file.
    options.log_format.unwrap_or_default().choose();
    let home = Home::from_env()?;
    if !options.on_demand && supervisor::is_wanted(options.supervise) {
        return supervisor::run(&home);
    }
    let outer_access = emulated::outer_access(&home);
    let has_outer = outer_access.is_some();
    let (file, text) = match env::var(OUTER_CONFIG) {
        Ok(text) if has_outer => (Config::parse(&text)?, text),
        _ => Config::load(&home)?,
    };
    let mut config = options.over(file);
    config.log_format.choose();
    config.bucket.complete(&home, has_outer)?;
    let Some(mut listeners) = Listeners::open(&home, config.listen)? else {
        if options.on_demand {
            return Ok(ExitCode::SUCCESS);
        }
        bail!("a daemon already serves {}; `ramet shutdown` ends it", home.path().display());
    };
    logging::keep_bounded(&home);
    let tls = match has_outer {
        true => env::var(OUTER_TLS).ok().filter(|text| !text.is_empty()).map(Pem),
        false => tls::for_daemon(&home, &config, &mut listeners.access)?,
    };
    let gateway = gateway::Options { listen: config.gateway_listen, suffix: config.gateway_suffix.clone() };
    if !has_outer && gateway.listen.is_some_and(|address| !address.ip().is_loopback()) {
        notice(
            "the gateway has no TLS, and whoever reaches it reaches every published port and public sandbox",
        );
    }
    match outer_access {
        Some(access) => listeners.access = access,
        None if emulated::is_chosen(&home, config.emulate)? => {
            ramet_control::imports::map_images();
            return emulated::serve(&home, listeners, gateway, &config, text, tls, options.repair);
        }
        None => {}
    }
    ramet_control::serve(
        home,
        listeners,
        ramet_control::Options {
            emulated: is_emulated(),
            has_outer,
            is_last: has_outer || supervisor::has_started_us(),
            gateway,
            tls,
            config,
            repair: options.repair,
        },
    )?;
    Ok(ExitCode::SUCCESS)
}

pub fn status(output: Output) -> Result<()> {
    let status: DaemonStatus = Client::from_env()?.get("/v1/status")?;
    let vms = &status.vms;
    let running = vms.running_count + vms.starting_count;
    // The key is left to --json, so that it does not end up in a pasted report.
    output.result(&status, || {
        let own = field_rows([
            ("version", Some(status.version.clone())),
            ("url", Some(status.url.clone())),
            ("gateway", status.gateway.as_ref().map(|gateway| gateway.url.clone())),
            ("ssh port", status.ssh_port.map(|port| port.to_string())),
            ("ssh host key", status.ssh_host_key.clone()),
            ("host", Some(if status.emulated { "emulated" } else { "native" }.to_owned())),
            (
                "vms",
                Some(format!(
                    "{running} running, {} suspended, {} stopped",
                    vms.suspended_count, vms.stopped_count
                )),
            ),
            ("bucket", status.bucket.as_ref().map(crate::bucket::describe)),
            ("data", Some(format!("{} MiB", status.data_bytes.div_ceil(MIB)))),
            (
                "no record",
                unrecorded::summary(&status.unrecorded)
                    .map(|folders| format!("{folders}; see `ramet recover`")),
            ),
        ]);
        table(own.chain(status.webhooks.iter().map(crate::webhook::status_row)))
    })
}

pub fn shutdown(output: Output) -> Result<()> {
    let done = match Client::from_env()? {
        Client::Local { home, api_key, .. } => shut_down_local(home, api_key)?,
        remote => {
            let done = remote.post("/v1/shutdown", &Empty {})?;
            while remote.connect().is_ok() {
                sleep(END_POLL);
            }
            done
        }
    };
    output.result(&done, String::new)
}

/// Returns when the process that held the data directory is gone.
fn shut_down_local(home: Home, api_key: Option<String>) -> Result<ShutDown> {
    let nothing = ShutDown { suspended: Vec::new() };
    // An emulated host that has lost its outer process is shutting down by itself.
    while home.holder()?.is_none() && ramet_emulator::is_disk_in_use(home.path()) {
        sleep(END_POLL);
    }
    let Some(holder) = home.holder()? else { return Ok(nothing) };
    let process = holder.pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let is_alive = || anyhow::Ok(home.holder()?.is_some_and(|now| now.pid == holder.pid));

    let client = Client::Local { home: home.clone(), may_start: false, api_key };
    let deadline = Instant::now() + autostart::PATIENCE;
    let done = loop {
        match client.post("/v1/shutdown", &Empty {}) {
            Ok(done) => break done,
            Err(error) if error.is::<Failure>() || Instant::now() > deadline => {
                return Err(error).context("the daemon is still running");
            }
            // It does not listen yet, or is ending already.
            Err(_) if is_alive()? => sleep(END_POLL),
            Err(_) => break nothing,
        }
    };
    if let Some(process) = process {
        // If this is interrupted, the lock still tells.
        let _ = poll(&mut [PollFd::new(&process, PollFlags::IN)], None);
    }
    while is_alive()? {
        sleep(END_POLL);
    }
    Ok(done)
}
