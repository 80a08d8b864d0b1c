//! `ramet serve`.

use std::env;
use std::net::SocketAddr;
use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Args;
use ramet_base::config::{Config, Suffix};
use ramet_base::home::Home;
use ramet_base::logging;
use ramet_protocol::environment::{EMULATE_VARIABLE, is_emulated};
use ramet_server::listen::Listeners;
use ramet_server::tls::Pem;

use crate::daemon::autostart::HAS_FAILED;
use crate::daemon::emulated::{self, OUTER_CONFIG, OUTER_TLS};
use crate::daemon::{packed, supervisor, tls};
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
    gateway_suffix: Option<Suffix>,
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

    /// The flags that are no settings, and that the daemon in an emulated host gets too.
    fn inner_flags(&self) -> Vec<String> {
        let flags = [(self.repair, "--repair"), (self.on_demand, "--on-demand")];
        flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag.to_owned()).collect()
    }
}

pub fn run(options: Serve) -> Result<ExitCode> {
    let outcome = serve(&options);
    if options.on_demand { outcome.context(HAS_FAILED) } else { outcome }
}

fn serve(options: &Serve) -> Result<ExitCode> {
    packed::restart_unpacked()?;
    // An error in the configuration file is already logged in the format that the flag asks for.
    if let Some(format) = options.log_format {
        logging::start(format)?;
    }
    let home = Home::from_env()?;
    if !options.on_demand && supervisor::is_wanted(options.supervise) {
        logging::start(options.log_format.unwrap_or_default())?;
        return supervisor::run(&home);
    }
    let outer_endpoint = emulated::outer_endpoint(&home);
    let has_outer = outer_endpoint.is_some();
    let (file, text) = match env::var(OUTER_CONFIG) {
        Ok(text) if has_outer => (Config::parse(&text)?, text),
        _ => Config::load(&home)?,
    };
    let mut config = options.over(file);
    logging::start(config.log_format)?;
    if has_outer {
        ramet_base::host::settings::receive(&mut config.bucket);
    }
    config.bucket.complete(&home)?;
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
        tls::for_daemon(&home, &config, &mut listeners.endpoint)?
    };

    if !has_outer && config.gateway_listen.is_some_and(|address| !address.ip().is_loopback()) {
        notice(
            "the gateway has no TLS, and whoever reaches it reaches every published port and public sandbox",
        );
    }
    match outer_endpoint {
        Some(endpoint) => listeners.endpoint = endpoint,
        None if emulated::is_chosen(&home, config.emulate)? => {
            ramet_images::parts::map_images();
            return emulated::serve(&home, listeners, &config, text, tls, options.inner_flags());
        }
        None => {}
    }
    ramet_server::serve(
        home,
        listeners,
        ramet_server::Options {
            emulated: is_emulated(),
            has_outer,
            is_last: has_outer || supervisor::has_started_us(),
            tls,
            config,
            repair: options.repair,
        },
    )?;
    Ok(ExitCode::SUCCESS)
}
