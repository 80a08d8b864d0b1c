//! Carrying out a layer's steps in a builder.

use std::time::Duration;

use ramet_protocol::agent::Exec;
use ramet_protocol::api::{Code, Update};
use ramet_protocol::limits::{MAX_QUOTED_COMMAND_CHARS, MAX_UPDATE_OUTPUT_BYTES, STEP_TIMEOUT_SECONDS};
use ramet_spec::{Layer, Step};

use super::output::Output;
use super::repos;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::progress::Progress;
use crate::{Daemon, agent};

/// How long after a step's timeout the guest has to report it.
const GRACE: Duration = Duration::from_secs(10);

/// A builder has no secrets, so `guest.env` is that of its image and the host settings.
pub async fn carry_out(daemon: &Daemon, guest: &Guest, layer: &Layer, progress: &Progress) -> Result<()> {
    for step in &layer.steps {
        match step {
            Step::Run { title, exec } => run(guest, title, exec.clone(), progress).await?,
            Step::Write { path, bytes, mode, owner } => {
                agent::write_file(guest, path, bytes, *mode, owner.clone()).await.map_err(as_step)?;
            }
            Step::Checkout(checkout) => {
                let (archive, _files) = repos::archive(daemon, checkout, progress).await?;
                let unpacked = agent::unpack(guest, &checkout.path, archive).await.map_err(as_step);
                unpacked.context(format!("cannot put {} at {}", checkout.url, checkout.path))?;
            }
        }
    }
    Ok(())
}

async fn run(guest: &Guest, title: &str, mut exec: Exec, progress: &Progress) -> Result<()> {
    exec.env = guest.env.clone().into_iter().chain(exec.env).collect();
    let limit =
        exec.timeout_ms.map_or(Duration::from_secs(STEP_TIMEOUT_SECONDS.into()), Duration::from_millis);
    let command = format!("`{:.MAX_QUOTED_COMMAND_CHARS$}`", title.trim());
    let mut output = Output::default();
    let ran = agent::run_with(guest, exec, |bytes| {
        let texts = bytes.chunks(MAX_UPDATE_OUTPUT_BYTES).map(|bytes| output.push(bytes));
        texts.filter(|text| !text.is_empty()).for_each(|text| progress.send(Update::Output { text }));
    });
    let ran = tokio::time::timeout(limit + GRACE * guest.slowness, ran).await.ok().transpose();
    let fault = match ran.map_err(as_step).context(&command)? {
        Some(exited) if exited.exit_code == 0 => return Ok(()),
        Some(exited) if !exited.timed_out => format!("failed with status {}", exited.exit_code),
        _ => format!("timed out after {} s", limit.as_secs()),
    };
    Err(Error::new(Code::BuildFailed, format!("{command} {fault}{}", output.quote())))
}

/// What the builder refuses is the fault of the spec, and not of a VM or file that the client named.
fn as_step(error: Error) -> Error {
    if error.code == Code::Internal { error } else { Error { code: Code::BuildFailed, ..error } }
}
