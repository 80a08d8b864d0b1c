//! `ramet serve`.

use std::env;
use std::net::SocketAddr;
use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;
use ramet_control::config::Config;
use ramet_control::gateway;
use ramet_control::home::Home;
use ramet_control::listen::Listeners;
use ramet_control::logging;
use ramet_control::tls::Pem;
use ramet_protocol::environment::{EMULATE_VARIABLE, is_emulated};

use crate::daemon::emulated::{self, OUTER_CONFIG, OUTER_TLS};
use crate::daemon::{supervisor, tls};
use crate::output::notice;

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

pub fn run(options: Serve) -> Result<ExitCode> {
    // An error in the configuration file is already logged in the format that the flag asks for.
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
    let tls = if has_outer {
        env::var(OUTER_TLS).ok().filter(|text| !text.is_empty()).map(Pem)
    } else {
        tls::for_daemon(&home, &config, &mut listeners.access)?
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
