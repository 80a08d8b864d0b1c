//! `ramet vm checkpoint` and `ramet vm checkpoints`.

use anyhow::Result;
use ramet_client::Client;
use ramet_protocol::api::{CheckpointVm, SnapshotList};

use crate::output::{Output, or_dash, table};

pub fn take(client: &Client, vm: &str, label: Option<String>, output: Output) -> Result<()> {
    let taken = client.checkpoint_vm(vm, &CheckpointVm { label })?;
    output.result(&taken, || format!("{}\n", taken.id))
}

pub fn list(client: &Client, vm: &str, output: Output) -> Result<()> {
    let SnapshotList { snapshots, .. } = client.list_checkpoints(vm)?;
    let rows = snapshots.iter().filter_map(|snapshot| {
        let checkpoint = snapshot.checkpoint.as_ref()?;
        let label = or_dash(checkpoint.label.as_ref());
        Some([snapshot.id.to_string(), snapshot.created_at.clone(), checkpoint.reason.to_string(), label])
    });
    output.result(&snapshots, || {
        table([["ID", "TAKEN", "REASON", "LABEL"].map(String::from)].into_iter().chain(rows))
    })
}
