//! `ramet snapshot`.

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use ramet_protocol::api::{DeletedSnapshot, Empty, Snapshot, SnapshotDetails, SnapshotList};
use ramet_protocol::size::Size;

use crate::client::{Client, escape};
use crate::life::{LabelFilter, describe_labels};
use crate::output::{Output, fields, or_dash, table};

#[derive(Subcommand)]
pub enum Command {
    /// Build a snapshot from a spec, and print its id
    Create(Box<crate::create::SnapshotOptions>),
    /// List the snapshots
    List {
        /// List the cached layers of specs instead
        #[arg(long)]
        layers: bool,
        #[command(flatten)]
        labels: LabelFilter,
    },
    /// Send a snapshot to S3 storage, and print the URL that pull takes
    Push {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: crate::bucket::PushOptions,
    },
    /// Fetch a snapshot from S3 storage, and print its id
    Pull(crate::bucket::PullOptions),
    /// Show a snapshot's settings and layers
    Inspect(Target),
    /// Check every stored byte of a snapshot against its checksums
    Verify(Target),
    /// Write a snapshot to one file, for another host or for keeping
    Export(crate::export::Export),
    /// Store an exported snapshot, and print its id
    Import(crate::export::Import),
    /// Remove a snapshot; VMs that were made from it go on
    Delete {
        #[command(flatten)]
        target: Target,
        /// Never rebuild it, even if it was made with --recreate
        #[arg(long)]
        forget: bool,
    },
}

#[derive(Args)]
pub struct Target {
    /// The snapshot's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    snapshot: String,
}

impl Target {
    fn route(&self, rest: &str) -> String {
        format!("/v1/vms/snapshots/{}{rest}", escape(&self.snapshot))
    }
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = Client::from_env()?;
    match command {
        Command::Create(options) => crate::create::snapshot(&client, *options, output),
        Command::List { layers, labels } => {
            let route = labels.added_to("/v1/vms/snapshots", layers.then(|| "layers=true".to_owned()));
            let SnapshotList { snapshots, .. } = client.get(&route)?;
            output.result(&snapshots, || list(&snapshots))
        }
        Command::Push { target, options } => {
            crate::bucket::push_snapshot(&client, &target.route("/push"), options, output)
        }
        Command::Pull(options) => crate::bucket::pull_snapshot(&client, options, output),
        Command::Inspect(target) => {
            let details: SnapshotDetails = client.get(&target.route(""))?;
            output.result(&details, || format!("{}{:#}\n", describe(&details.snapshot), details.storage))
        }
        Command::Verify(target) => {
            let snapshot: Snapshot = client.post(&target.route("/verify"), &Empty {})?;
            output.result(&snapshot, || format!("{} is intact\n", snapshot.id))
        }
        Command::Export(options) => crate::export::export(&client, options, output),
        Command::Import(options) => crate::export::import(&client, options, output),
        Command::Delete { target, forget } => {
            let route = target.route(if forget { "?forget=true" } else { "" });
            output.result(&client.delete::<DeletedSnapshot>(&route)?, String::new)
        }
    }
}

fn memory(snapshot: &Snapshot) -> String {
    if snapshot.has_memory { Size(snapshot.memory_bytes).to_string() } else { "not saved".to_owned() }
}

fn list(snapshots: &[Snapshot]) -> String {
    let head = ["ID", "NAME", "VM", "MEMORY", "DISK", "CREATED"].map(String::from);
    let rows = snapshots.iter().map(|snapshot| {
        [
            snapshot.id.to_string(),
            or_dash(snapshot.name.as_ref()),
            snapshot.source_vm_id.to_string(),
            memory(snapshot),
            Size(snapshot.disk_bytes).to_string(),
            snapshot.created_at.clone(),
        ]
    });
    table([head].into_iter().chain(rows))
}

fn describe(snapshot: &Snapshot) -> String {
    fields([
        ("id", Some(snapshot.id.to_string())),
        ("name", snapshot.name.as_ref().map(ToString::to_string)),
        ("vm", Some(snapshot.source_vm_id.to_string())),
        ("cpus", Some(snapshot.cpus.to_string())),
        ("cpu baseline", Some(snapshot.cpu_baseline.to_string())),
        ("memory", Some(memory(snapshot))),
        ("disk", Some(Size(snapshot.disk_bytes).to_string())),
        ("image", Some(snapshot.image.clone())),
        ("persistence", Some(snapshot.persistence.to_string())),
        ("recreate", snapshot.recreate.then(|| "yes".to_owned())),
        ("labels", describe_labels(&snapshot.labels)),
        ("created", Some(snapshot.created_at.clone())),
    ])
}
