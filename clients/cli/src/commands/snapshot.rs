//! `ramet snapshot`.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use ramet_protocol::api::{Snapshot, SnapshotList};
use ramet_protocol::size::Size;

use super::{bucket, export};
use crate::daemon::connect;
use crate::options::life::LabelFilter;
use crate::options::spec::SpecOptions;
use crate::output::{Output, describe_labels, fields, or_dash, progress, table};

#[derive(Subcommand)]
pub enum Command {
    /// Build a snapshot from a spec, and print its id
    Create(Box<CreateOptions>),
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
        target: SnapshotName,
        #[command(flatten)]
        options: bucket::PushOptions,
    },
    /// Fetch a snapshot from S3 storage, and print its id
    Pull(bucket::PullOptions),
    /// Show a snapshot's settings and layers
    Inspect(SnapshotName),
    /// Check every stored byte of a snapshot against its checksums
    Verify(SnapshotName),
    /// Write a snapshot to one file, for another host or for keeping
    Export(export::Export),
    /// Store an exported snapshot, and print its id
    Import(export::Import),
    /// Remove a snapshot; VMs that were made from it go on
    Delete {
        #[command(flatten)]
        target: SnapshotName,
        /// Never rebuild it, even if it was made with --recreate
        #[arg(long)]
        forget: bool,
    },
}

#[derive(Args)]
pub struct SnapshotName {
    /// The snapshot's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    snapshot: String,
}

#[derive(Args)]
pub struct CreateOptions {
    /// The TOML or JSON file to build, or - for standard input; other options win over the file's
    #[arg(long, value_name = "FILE")]
    spec: PathBuf,
    /// A DNS label that can stand for the id
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    shared: SpecOptions,
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    match command {
        Command::Create(options) => {
            let request = options.shared.request(options.name, Some(&options.spec))?;
            let snapshot = progress::follow(client.build_snapshot(&request)?)?;
            output.result(&snapshot, || format!("{}\n", snapshot.id))
        }
        Command::List { layers, labels } => {
            let SnapshotList { snapshots, .. } = client.list_snapshots(layers, &labels.labels)?;
            output.result(&snapshots, || list(&snapshots))
        }
        Command::Push { target, options } => {
            bucket::push_snapshot(&client, &target.snapshot, options, output)
        }
        Command::Pull(options) => bucket::pull_snapshot(&client, options, output),
        Command::Inspect(target) => {
            let details = client.get_snapshot(&target.snapshot)?;
            output.result(&details, || format!("{}{:#}\n", describe(&details.snapshot), details.storage))
        }
        Command::Verify(target) => {
            let snapshot = client.verify_snapshot(&target.snapshot)?;
            output.result(&snapshot, || format!("{} is intact\n", snapshot.id))
        }
        Command::Export(options) => export::export(&client, options, output),
        Command::Import(options) => export::import(&client, options, output),
        Command::Delete { target, forget } => {
            output.result(&client.delete_snapshot(&target.snapshot, forget)?, String::new)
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
