//! `ramet vm create`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use ramet_client::Client;
use ramet_protocol::api::{ChangeBudget, Publish, Spec};

use super::show::warn;
use super::ssh;
use crate::options::spec::SpecOptions;
use crate::output::{self, Output, progress};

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
    shared: SpecOptions,
}

pub fn run(client: &Client, options: Options, output: Output) -> Result<ExitCode> {
    let request = Spec {
        image: options.image,
        snapshot_id: options.snapshot,
        publish: options.publish,
        budget: options.budget.into_iter().reduce(ChangeBudget::then),
        ..options.shared.request(options.name, options.spec.as_deref())?
    };
    let vm = progress::follow(client.create_vm(&request)?)?;
    warn(&vm);
    for port in vm.ports.iter().filter(|_| !output.json) {
        output::notice(format_args!("port {} is at {}", port.port, port.url));
    }
    output.result(&vm, || format!("{}\n", vm.id))?;
    if options.ssh { ssh::shell(&vm) } else { Ok(ExitCode::SUCCESS) }
}
