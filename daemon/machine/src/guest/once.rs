//! Starting commands at most once for each idempotency key.

use ramet_base::error::{Error, Result};
use ramet_protocol::agent::{Exec, FailureCode, Reply, Request};
use ramet_protocol::api::Code;
use ramet_store::Attempt;

use super::Guest;
use super::link::Operation;
use super::process::Process;

/// The commands of one request, which each try of it starts in the same order.
pub struct CommandSequence<'a> {
    pub guest: &'a Guest,
    attempt: Attempt,
    count: u32,
}

impl<'a> CommandSequence<'a> {
    pub fn new(guest: &'a Guest, attempt: Attempt) -> Self {
        Self { guest, attempt, count: 0 }
    }

    /// As [`Guest::exec`], but a command that an earlier try has started is followed, and not started again.
    ///
    /// Only the first command needs care. If the guest remembers it, the guest also remembers each later one
    /// that was started, and an `Exec` with such an id attaches to it. If not, the guest may have run and
    /// forgotten it, so the request fails.
    pub async fn exec(&mut self, exec: Exec) -> Result<Process> {
        let is_first = self.count == 0;
        let timeout_ms = exec.timeout_ms;
        let exec = Exec { id: self.attempt.command_id(self.count).or(exec.id), ..exec };
        self.count += 1;
        let operation = match exec.id.clone() {
            Some(id) if is_first && self.attempt.was_sent() => self.find_again(id, exec).await?,
            _ => {
                let record_sent =
                    async |sent| if is_first { self.attempt.set_sent(sent).await } else { Ok(()) };
                let operation = self.guest.open(&Request::Exec(exec), record_sent(true)).await?;
                if matches!(operation.reply, Reply::Failed(_)) {
                    record_sent(false).await?;
                }
                operation
            }
        };
        Process::new(operation, timeout_ms)
    }

    async fn find_again(&self, id: String, exec: Exec) -> Result<Operation> {
        let mut operation = self.guest.open(&Request::Attach { id }, async { Ok(()) }).await?;
        match &operation.reply {
            Reply::Failed(failure) if failure.code == FailureCode::NotFound => {
                let message = "an earlier try with this Idempotency-Key may have run it, and the \
                               guest has no record of that; use a new key to run it anyway";
                return Err(Error::new(Code::KeyConflict, message));
            }
            Reply::Started(started) => {
                // The daemon that sent it may have ended before it could record that.
                let pending =
                    self.guest.observer.clone().and_then(|observer| observer.readmit(&Request::Exec(exec)));
                operation.receiver.watch = pending.map(|pending| pending.started(started));
            }
            _ => {}
        }
        Ok(operation)
    }
}
