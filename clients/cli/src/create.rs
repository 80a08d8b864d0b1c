//! `ramet vm create` and `ramet snapshot create`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use ramet_protocol::api::{ChangeBudget, Publish, Snapshot, Spec, Vm};
use ramet_protocol::cpu::CpuBaseline;
use ramet_protocol::limits::MAX_SPEC_BYTES;
use ramet_protocol::size::Size;

use crate::client::Client;
use crate::life::LifeOptions;
use crate::network::PolicyOptions;
use crate::output::{self, Output};
use crate::progress;
use crate::vm::{parse_variable, warn};

#[derive(Args)]
pub struct Options {
    /// A DNS label that can stand for the id; also the guest's host name
    #[arg(long)]
    name: Option<String>,
    /// default, debian, an imported image, or an OCI reference [default: default; debian for a spec]
    #[arg(long, value_name = "REF", conflicts_with = "snapshot")]
    image: Option<String>,
    /// Start from this snapshot, by id or name
    #[arg(long, value_name = "ID")]
    snapshot: Option<String>,
    /// Build it from this TOML or JSON file, or - for standard input; other options win over the file's
    #[arg(long, value_name = "FILE")]
    spec: Option<PathBuf>,
    /// Publish a guest's TCP port on the host's loopback, or on ADDRESS: if that comes first; may be repeated
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<Publish>,
    /// A limit that it shares with its forks: time=2h, cpu=30m, commands=100, forks=10, network=1G, cost=5.00 or grace=30s; may be repeated
    #[arg(long, value_name = "KIND=LIMIT")]
    budget: Vec<ChangeBudget>,
    /// Then open a shell in it, as `ramet vm ssh` does
    #[arg(long)]
    ssh: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
pub struct SnapshotOptions {
    /// The TOML or JSON file to build, or - for standard input; other options win over the file's
    #[arg(long, value_name = "FILE")]
    spec: PathBuf,
    /// A DNS label that can stand for the id
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
struct Shared {
    /// How many vCPUs [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// [default: 512M for the image default, and otherwise 2G]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// [default: 8G, or more for a large image]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// Show the guest only x86-64-v2, x86-64-v3 or x86-64-v4, so that its snapshots resume on other CPU
    /// models [default: host]
    #[arg(long, value_name = "LEVEL")]
    cpu_baseline: Option<CpuBaseline>,
    /// A vmlinux or bzImage to boot instead of Ramet's kernel
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// A variable for every command in the VM; may be repeated
    #[arg(long, value_name = "K=V", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// A stored secret that every command gets as a variable; may be repeated
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// Boot afresh, build every layer again, and look up every branch
    #[arg(long)]
    no_cache: bool,
    /// Do not start the image's entry point
    #[arg(long)]
    no_entrypoint: bool,
    /// Give the guest this host's package mirrors, proxies and certificates, and let it reach them
    #[arg(long)]
    host_settings: bool,
    /// Build it again, under the same id, on its next use after it is deleted or evicted
    #[arg(long)]
    recreate: bool,
    /// Finish only once the guest has started up and run `ramet-guest ready`
    #[arg(long)]
    wait_ready: bool,
    /// How long to wait for that; implies --wait-ready [default: 120]
    #[arg(long, value_name = "SECONDS")]
    ready_timeout: Option<u64>,
    #[command(flatten)]
    life: LifeOptions,
    #[command(flatten)]
    policy: PolicyOptions,
}

pub fn run(client: &Client, options: Options, output: Output) -> Result<ExitCode> {
    let request = Spec {
        image: options.image,
        snapshot_id: options.snapshot,
        publish: options.publish,
        budget: options.budget.into_iter().reduce(ChangeBudget::then),
        ..options.shared.request(options.name, options.spec.as_deref())?
    };
    let vm: Vm = progress::post(client, "/v1/vms", &request)?;
    warn(&vm);
    for port in vm.ports.iter().filter(|_| !output.json) {
        output::notice(format_args!("port {} is at {}", port.port, port.url));
    }
    output.result(&vm, || format!("{}\n", vm.id))?;
    if options.ssh { crate::ssh::shell(&vm) } else { Ok(ExitCode::SUCCESS) }
}

pub fn snapshot(client: &Client, options: SnapshotOptions, output: Output) -> Result<()> {
    let request = options.shared.request(options.name, Some(&options.spec))?;
    let snapshot: Snapshot = progress::post(client, "/v1/vms/snapshots", &request)?;
    output.result(&snapshot, || format!("{}\n", snapshot.id))
}

impl Shared {
    fn request(self, name: Option<String>, file: Option<&Path>) -> Result<Spec> {
        let life = self.life.change()?;
        Ok(Spec {
            spec: file.map(read_spec).transpose()?,
            name: name.map(TryInto::try_into).transpose()?,
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            cpu_baseline: self.cpu_baseline,
            // The daemon has another working directory.
            kernel: self.kernel.map(std::path::absolute).transpose()?,
            env: self.env.into_iter().collect(),
            secrets: self.secret,
            skip_cache: self.no_cache,
            entrypoint: self.no_entrypoint.then_some(false),
            host_settings: self.host_settings.then_some(true),
            recreate: self.recreate.then_some(true),
            wait_for_ready_signal: (self.wait_ready || self.ready_timeout.is_some()).then_some(true),
            ready_signal_timeout_seconds: self.ready_timeout,
            idle_timeout_seconds: life.idle_timeout_seconds,
            activity_threshold_bytes: life.activity_threshold_bytes,
            persistence: life.persistence,
            checkpoints: life.checkpoints,
            labels: self.life.labels.into_iter().collect(),
            network: self.policy.into(),
            ..Spec::default()
        })
    }
}

fn read_spec(path: &Path) -> Result<Box<Spec>> {
    let read = || -> io::Result<_> {
        let file: Box<dyn Read> =
            if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut text = Vec::new();
        // One byte more shows that it is too long.
        file.take(MAX_SPEC_BYTES as u64 + 1).read_to_end(&mut text)?;
        Ok(text)
    };
    let text = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Box::new(ramet_spec::parse(&text, &path.to_string_lossy())?))
}
