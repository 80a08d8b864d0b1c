//! `ramet bucket`, and the push and pull of snapshots and VMs.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use ramet_base::config::bucket::read_key;
use ramet_client::Client;
use ramet_protocol::api::{
    BucketAccess, BucketContents, BucketStatus, DeleteFromBucket, Name, PullSnapshot, PushSnapshot, Pushed,
    UseBucket,
};
use ramet_protocol::size::MIB;

use crate::daemon::connect;
use crate::output::{Output, notice, or_dash, table};

#[derive(Subcommand)]
pub enum Command {
    /// List the snapshots and VMs in a bucket
    List(BucketOptions),
    /// Remove a snapshot or a VM from a bucket; its data stays until a prune
    Delete {
        /// The id of a snapshot or a VM
        id: String,
        #[command(flatten)]
        bucket: BucketOptions,
    },
    /// Delete the data that no snapshot or VM in a bucket needs
    Prune(BucketOptions),
}

#[derive(Args)]
#[group(id = "bucket")]
pub struct BucketOptions {
    /// s3://BUCKET/PREFIX [default: the daemon's bucket]
    url: Option<String>,
    #[command(flatten)]
    key: KeyOptions,
}

#[derive(Args)]
struct KeyOptions {
    /// The file with the key that encrypts it [default: the daemon's key, if it has one]
    #[arg(long, value_name = "FILE", env = "RAMET_BUCKET_KEY_FILE")]
    key_file: Option<PathBuf>,
    /// Use no key, even if the daemon has one
    #[arg(long)]
    no_key: bool,
}

#[derive(Args)]
pub struct PushOptions {
    #[command(flatten)]
    bucket: BucketOptions,
    /// Send even what the bucket has, to mend objects that were damaged there
    #[arg(long)]
    resend: bool,
}

#[derive(Args)]
pub struct PullOptions {
    /// What a push printed; s3://BUCKET/PREFIX if that holds one snapshot; or an id in the daemon's bucket
    url: String,
    /// Its name here [default: the one that it has, if that is free]
    #[arg(long)]
    name: Option<Name>,
    #[command(flatten)]
    key: KeyOptions,
}

impl KeyOptions {
    /// The credentials in this process's environment are sent only with a URL from the command line.
    fn access(&self, url: Option<&str>) -> Result<BucketAccess> {
        let key = if self.no_key {
            Some(String::new())
        } else {
            self.key_file.as_deref().map(read_key).transpose()?
        };
        let is_named = url.is_some_and(|url| url.contains("://"));
        Ok(BucketAccess { key, ..if is_named { BucketAccess::from_env() } else { BucketAccess::default() } })
    }
}

impl BucketOptions {
    fn request(self) -> Result<UseBucket> {
        Ok(UseBucket { access: self.key.access(self.url.as_deref())?, url: self.url })
    }
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    match command {
        Command::List(bucket) => {
            let contents = client.list_bucket(&bucket.request()?)?;
            contents.errors.iter().for_each(notice);
            output.result(&contents, || list(&contents))
        }
        Command::Delete { id, bucket } => {
            let UseBucket { url, access } = bucket.request()?;
            output.result(&client.delete_from_bucket(&DeleteFromBucket { id, url, access })?, String::new)
        }
        Command::Prune(bucket) => {
            let pruned = client.prune_bucket(&bucket.request()?)?;
            let deleted = mebibytes(pruned.deleted_bytes);
            let kept = mebibytes(pruned.kept_bytes);
            output.result(&pruned, || {
                format!("deleted {} objects of {deleted}, and kept {kept}\n", pruned.deleted_objects)
            })
        }
    }
}

pub fn push_snapshot(client: &Client, snapshot: &str, options: PushOptions, output: Output) -> Result<()> {
    let UseBucket { url, access } = options.bucket.request()?;
    let pushed = client.push_snapshot(snapshot, &PushSnapshot { url, access, resend: options.resend })?;
    report_push(&pushed, &pushed.url, output)
}

/// Says how much was sent, and prints `result`: the id or URL that a later pull takes.
pub fn report_push(pushed: &Pushed, result: &str, output: Output) -> Result<()> {
    if !output.json {
        let sent = mebibytes(pushed.sent_bytes);
        let skipped = mebibytes(pushed.skipped_bytes);
        let how = if pushed.encrypted { "encrypted" } else { "not encrypted" };
        notice(format_args!("sent {sent}, {how}; the bucket had {skipped} already"));
    }
    output.result(pushed, || format!("{result}\n"))
}

pub fn pull_snapshot(client: &Client, options: PullOptions, output: Output) -> Result<()> {
    let access = options.key.access(Some(&options.url))?;
    let request = PullSnapshot { url: Some(options.url), access, name: options.name };
    let pulled = client.pull_snapshot(&request)?;
    pulled.notices.iter().for_each(notice);
    output.result(&pulled, || format!("{}\n", pulled.snapshot.id))
}

/// For `ramet status`.
pub fn describe(status: &BucketStatus) -> String {
    let health = match status.reachable {
        Some(true) => "reachable",
        Some(false) => "NOT REACHABLE",
        None => "not tried yet",
    };
    let waiting = match status.pending {
        0 => "nothing to send".to_owned(),
        count => format!("{count} to send, the oldest for {} s", status.oldest_pending_seconds),
    };
    let error = status.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    format!("{}, {health}, {waiting}{error}", status.url)
}

fn list(contents: &BucketContents) -> String {
    let head = ["ID", "NAME", "SAVED", "VM OR LEASE"].map(String::from);
    let snapshots = contents.snapshots.iter().map(|snapshot| {
        let name = or_dash(snapshot.name.as_ref());
        [snapshot.id.to_string(), name, snapshot.created_at.clone(), snapshot.source_vm_id.to_string()]
    });
    let vms = contents.vms.iter().map(|vm| {
        let lease = format!("{} by {}", if vm.released { "given up" } else { "held" }, vm.holder);
        [vm.id.to_string(), or_dash(vm.name.as_ref()), or_dash(vm.saved_at.as_ref()), lease]
    });
    table([head].into_iter().chain(snapshots).chain(vms))
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / MIB as f64)
}
