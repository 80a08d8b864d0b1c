//! `ramet status`.

use anyhow::Result;
use ramet_protocol::size::MIB;

use super::{bucket, webhook};
use crate::daemon::connect;
use crate::output::{Output, field_rows, table};

pub fn run(output: Output) -> Result<()> {
    let status = connect::from_env()?.status()?;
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
            ("bucket", status.bucket.as_ref().map(bucket::describe)),
            ("data", Some(format!("{} MiB", status.data_bytes.div_ceil(MIB)))),
            (
                "no record",
                ramet_engine::summarize_unrecorded(&status.unrecorded)
                    .map(|folders| format!("{folders}; see `ramet recover`")),
            ),
        ]);
        table(own.chain(status.webhooks.iter().map(webhook::status_row)))
    })
}
