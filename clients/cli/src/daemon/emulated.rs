//! `ramet serve` on a host where no guest runs natively: this process keeps the lock and the
//! sockets, and another `ramet serve`, in an emulated host, answers what comes in.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::ExitCode;
use std::thread::{self, sleep};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use clap::Command;
use clap::builder::{FalseyValueParser, TypedValueParser};
use ramet_base::config::Config;
use ramet_base::home::Home;
use ramet_base::host::outer;
use ramet_base::logging;
use ramet_emulator::{
    Daemon, Forwarder, Listener, NoKvm, Target, cpu_has_virtualization, has_disk, inner_home, probe_kvm,
};
use ramet_images::fetcher::runner;
use ramet_protocol::environment::EMULATE_VARIABLE;
use ramet_protocol::parts;
use ramet_server::listen::{ApiEndpoint, Listeners};
use ramet_server::tls::Pem;

use crate::output::notice;

/// Gives the daemon in an emulated host the text of the real host's `config.toml`.
pub const OUTER_CONFIG: &str = "RAMET_OUTER_CONFIG";
/// And its certificate and key, if it is to speak TLS.
pub const OUTER_TLS: &str = "RAMET_OUTER_TLS";
/// With these the outer process tells the inner daemon how clients reach it.
const OUTER_URL: &str = "RAMET_OUTER_URL";
const OUTER_API_KEY: &str = "RAMET_OUTER_API_KEY";
const CALL_INTERVAL: Duration = Duration::from_millis(100);

/// Whether to serve this directory from an emulated host. Says why, unless that was `asked` for.
pub fn is_chosen(home: &Home, asked: bool) -> Result<bool> {
    if has_disk(home.path()) {
        if !asked {
            notice("starting the emulated host that holds this data directory's VMs");
            if cpu_has_virtualization() && probe_kvm().is_ok() {
                notice("KVM works here; `ramet move-to-native` takes the VMs out of the emulated host");
            }
        }
        return Ok(true);
    }
    if asked {
        check_nothing_is_hidden(home).context("an emulated host was asked for")?;
        return Ok(true);
    }
    let Err(why) = probe_kvm() else { return Ok(false) };
    if let NoKvm::Forbidden(group) = why {
        bail!("{why}; {}", how_to_open_kvm(group));
    }
    check_nothing_is_hidden(home).map_err(|error| error.context(why.to_string()))?;
    notice(format_args!("{why}, so VMs run in an emulated host, which is slower; see ramet doctor"));
    Ok(true)
}

/// Whether the environment or the directory's settings ask a daemon for an emulated host.
pub fn is_asked_for(home: &Home) -> bool {
    let is_true =
        |value: OsString| FalseyValueParser::new().parse_ref(&Command::default(), None, &value).ok();
    env::var_os(EMULATE_VARIABLE).and_then(is_true) == Some(true)
        || Config::load(home).is_ok_and(|(config, _)| config.emulate)
}

/// For a `/dev/kvm` that belongs to `group`.
pub fn how_to_open_kvm(group: u32) -> String {
    let endpoint = match group {
        0 => "run sudo setfacl -m u:$USER:rw /dev/kvm".to_owned(),
        _ => format!(
            "run sudo usermod -aG {group} $USER and log in again, or give a container the group {group} \
             (--group-add, supplementalGroups)"
        ),
    };
    format!("{endpoint}; or set {EMULATE_VARIABLE}=1 for an emulated host, which is many times slower")
}

/// An emulated host has a disk of its own, and would show none of what a native daemon has stored.
pub fn check_nothing_is_hidden(home: &Home) -> Result<()> {
    let has_entries =
        |name: &&str| home.path().join(name).read_dir().is_ok_and(|mut all| all.next().is_some());
    ensure!(
        has_disk(home.path()) || !["vms", "snapshots"].iter().any(has_entries),
        "{} holds VMs or snapshots of a native daemon, which an emulated host cannot serve; make KVM work, \
         or set RAMET_HOME to another directory",
        home.path().display()
    );
    Ok(())
}

/// The inner daemon reports that it is ready on the standard output that it shares with this one.
pub fn serve(
    home: &Home,
    Listeners { lock: _lock, unix, tcp, endpoint }: Listeners,
    config: &Config,
    config_text: String,
    tls: Option<Pem>,
    flags: Vec<String>,
) -> Result<ExitCode> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, tcp.local_addr()?.port()));
    let inner = Home::at(&inner_home())?;
    let args = [
        "serve".to_owned(),
        format!("--listen={address}"),
        format!("--gateway-suffix={}", config.gateway_suffix),
    ];
    let args =
        args.into_iter().chain(config.gateway_listen.map(|address| format!("--gateway-listen={address}")));
    let args = args.chain(flags);
    let args = args.chain(config.ssh_listen.map(|address| format!("--ssh-listen={address}")));
    let args = args.chain([format!("--log-format={}", config.log_format.name())]);
    let scratch = home.path().join("emulated/scratch");
    // What the jobs of an earlier daemon left, if anything.
    let _ = fs::remove_dir_all(&scratch);
    let mut daemon = Daemon {
        home: home.path(),
        args: args.map(Into::into).collect(),
        env: vec![
            (OUTER_URL.into(), endpoint.url.into()),
            (OUTER_API_KEY.into(), endpoint.api_key.into()),
            (OUTER_CONFIG.into(), config_text.into()),
            (OUTER_TLS.into(), tls.map(|pem| pem.0).unwrap_or_default().into()),
        ],
        // TCP goes to TCP, so it is the daemon that asks for the key, as it does natively.
        forwards: vec![
            (Listener::Unix(unix), Target::Unix(inner.socket().into())),
            (Listener::Tcp(tcp), Target::Tcp(address)),
        ],
        log: &mut logging::Relay::default(),
        attend: Box::new(move |forwarder| {
            thread::scope(|scope| {
                scope.spawn(|| run_fetchers(&forwarder, &inner, &scratch));
                hold_ports(&forwarder, &inner);
            });
        }),
    };
    daemon.env.extend(ramet_base::host::settings::pass_on(&config.bucket));
    Ok(daemon.run()?.into())
}

/// Listens on the real host for the inner daemon, and for each that takes its place.
fn hold_ports(forwarder: &Forwarder, inner: &Home) {
    let forward = |listener, to| forwarder.forward(Listener::Tcp(listener), Target::Port(to));
    loop {
        // It ends with the daemon.
        let _ = forwarder
            .connect(Target::Unix(outer::socket(inner).into()))
            .and_then(|daemon| outer::answer(&daemon, forward));
        sleep(CALL_INTERVAL);
    }
}

/// Keeps a connection waiting for the inner daemon's next job. The daemon reads a job's files from
/// `scratch` as it does any of the real host's.
fn run_fetchers(forwarder: &Forwarder, inner: &Home, scratch: &Path) {
    thread::scope(|scope| {
        loop {
            match forwarder.connect(Target::Unix(outer::fetcher_socket(inner).into())) {
                Ok(daemon) if runner::is_called(&daemon) => {
                    // Without a thread the connection closes, which fails that job.
                    let _ = thread::Builder::new()
                        .spawn_scoped(scope, || runner::run(daemon, parts::fetcher(), scratch));
                }
                _ => sleep(CALL_INTERVAL),
            }
        }
    })
}

/// For the inner daemon: the URL and key of the outer one, which stand for its own.
pub fn outer_endpoint(home: &Home) -> Option<ApiEndpoint> {
    let endpoint = ApiEndpoint { url: env::var(OUTER_URL).ok()?, api_key: env::var(OUTER_API_KEY).ok()? };
    (home.path() == inner_home()).then_some(endpoint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn native_vms_are_never_hidden_by_an_emulated_host() {
        let root = tempfile::tempdir().unwrap();
        let home = Home::at(root.path()).unwrap();
        fs::create_dir(root.path().join("vms")).unwrap();
        assert!(is_chosen(&home, true).unwrap());
        fs::create_dir(root.path().join("vms/vm-000000000001")).unwrap();
        assert!(is_chosen(&home, true).unwrap_err().root_cause().to_string().contains("native daemon"));
    }

    #[test]
    fn a_directory_with_an_emulated_disk_stays_emulated() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("emulated")).unwrap();
        fs::write(root.path().join("emulated/disk.ext4"), "").unwrap();
        assert!(is_chosen(&Home::at(root.path()).unwrap(), false).unwrap());
    }
}
