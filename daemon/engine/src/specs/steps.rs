//! Running a layer's steps in a builder.

use std::time::Duration;

use ramet_base::error::{Context, Error, Result};
use ramet_base::progress::Progress;
use ramet_machine::guest::{Guest, NewFile, OutputTail};
use ramet_protocol::agent::Exec;
use ramet_protocol::api::{Code, Update};
use ramet_protocol::limits::{MAX_QUOTED_COMMAND_CHARS, MAX_UPDATE_OUTPUT_BYTES, STEP_TIMEOUT_SECONDS};
use ramet_spec::{Layer, Step};

use crate::state::Core;

/// How long after a step's timeout the guest has to report it.
const GRACE: Duration = Duration::from_secs(10);

/// A builder has no secrets, so `guest.env` is that of its image and the host settings.
pub async fn run_all(core: &Core, guest: &Guest, layer: &Layer, progress: &Progress) -> Result<()> {
    for step in &layer.steps {
        match step {
            Step::Run { title, exec } => run(guest, title, exec.clone(), progress).await?,
            Step::Write { path, bytes, mode, owner } => {
                let file = NewFile { mode: *mode, owner: owner.clone(), defers_sync: false };
                let written =
                    async { guest.write(&guest.resolve(None, path).await?, None, file, &bytes[..]).await };
                written.await.map_err(as_step)?;
            }
            Step::Checkout(checkout) => {
                let (archive, _files) = core.repositories.archive(checkout, progress).await?;
                let unpacked = guest.unpack(&checkout.path, None, archive).await.map_err(as_step);
                unpacked.context(format!("cannot put {} at {}", checkout.url, checkout.path))?;
            }
        }
    }
    Ok(())
}

async fn run(guest: &Guest, title: &str, exec: Exec, progress: &Progress) -> Result<()> {
    let limit =
        exec.timeout_ms.map_or(Duration::from_secs(STEP_TIMEOUT_SECONDS.into()), Duration::from_millis);
    let command = format!("`{:.MAX_QUOTED_COMMAND_CHARS$}`", title.trim());
    let mut output = OutputTail::default();
    let ran = async {
        guest
            .exec(guest.with_env(exec))
            .await?
            .wait(|_, bytes| {
                let texts = bytes.chunks(MAX_UPDATE_OUTPUT_BYTES).map(|bytes| output.push(bytes));
                texts.filter(|text| !text.is_empty()).for_each(|text| progress.send(Update::Output { text }));
            })
            .await
    };
    let ran = tokio::time::timeout(limit + guest.scale.of(GRACE), ran).await.ok().transpose();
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
