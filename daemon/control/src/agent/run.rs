//! Running a command to its end, and at most once for each `Idempotency-Key`.

use std::time::Duration;

use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Exec, Exited, FailureCode, Reply, Request, Started};
use ramet_protocol::api::Code;

use super::link::{self, Operation, PATIENCE, Received, Receiver, Sender, out_of_turn, refusal};
use crate::attempt::Attempt;
use crate::error::{Error, Result};
use crate::guest::Guest;

/// The commands of one request, which each try of it starts in the same order.
pub struct Commands<'a> {
    pub guest: &'a Guest,
    attempt: Attempt,
    count: u32,
}

pub struct Running<'a> {
    pub started: Started,
    guest: &'a Guest,
    timeout_ms: Option<u64>,
    receiver: Receiver,
    _sender: Sender,
}

/// Runs `exec` as it is given. Both streams go to `on_output`.
pub async fn run_with(guest: &Guest, exec: Exec, mut on_output: impl FnMut(&[u8]) + Send) -> Result<Exited> {
    let mut running = Commands::new(guest, Attempt::fresh()?).start(exec).await?;
    running.finish_in_time(|_, bytes| on_output(bytes)).await
}

impl<'a> Commands<'a> {
    pub fn new(guest: &'a Guest, attempt: Attempt) -> Self {
        Self { guest, attempt, count: 0 }
    }

    /// If the guest knows the first command, it knows each later one that was started, and an
    /// `Exec` with that id attaches. If it does not, it may have forgotten it.
    pub async fn start(&mut self, exec: Exec) -> Result<Running<'a>> {
        let (guest, attempt, is_first) = (self.guest, &self.attempt, self.count == 0);
        let (id, timeout_ms) = (attempt.command_id(self.count).or(exec.id.clone()), exec.timeout_ms);
        self.count += 1;
        let operation = match id {
            Some(id) if is_first && attempt.was_sent() => {
                match link::open(guest, &Request::Attach { id: id.clone() }, async { Ok(()) }).await? {
                    (Reply::Failed(failure), ..) if failure.code == FailureCode::NotFound => {
                        let message = "an earlier try with this Idempotency-Key may have run it, and the \
                                       guest has no record of that; use a new key to run it anyway";
                        return Err(Error::new(Code::KeyConflict, message));
                    }
                    (Reply::Started(started), mut receiver, sender) => {
                        // The daemon that sent it may have ended before it could record that.
                        let sent = Request::Exec(Exec { id: Some(id), ..exec });
                        let entry = guest.recorder.as_ref().and_then(|recorder| recorder.entry(&sent));
                        receiver.watch = entry.map(|entry| entry.started(&started));
                        (Reply::Started(started), receiver, sender)
                    }
                    operation => operation,
                }
            }
            id => {
                let note = async |sent| if is_first { attempt.set_sent(sent).await } else { Ok(()) };
                let operation = link::open(guest, &Request::Exec(Exec { id, ..exec }), note(true)).await?;
                if matches!(operation.0, Reply::Failed(_)) {
                    note(false).await?;
                }
                operation
            }
        };
        Running::new(guest, operation, timeout_ms)
    }
}

impl<'a> Running<'a> {
    pub fn new(
        guest: &'a Guest,
        (reply, receiver, _sender): Operation,
        timeout_ms: Option<u64>,
    ) -> Result<Self> {
        match reply {
            Reply::Started(started) => Ok(Self { started, guest, timeout_ms, receiver, _sender }),
            Reply::Failed(failure) => Err(refusal(failure)),
            _ => Err(out_of_turn()),
        }
    }

    pub async fn finish(&mut self, mut on_output: impl FnMut(Kind, &[u8])) -> Result<Exited> {
        loop {
            match self.receiver.next().await? {
                Received::Data(kind, bytes) => on_output(kind, &bytes),
                Received::Reply(Reply::Exited(exited)) => return Ok(exited),
                Received::Reply(_) => return Err(out_of_turn()),
            }
        }
    }

    /// As [`Self::finish`], but does not rely on the guest to keep the command's timeout.
    pub async fn finish_in_time(&mut self, on_output: impl FnMut(Kind, &[u8])) -> Result<Exited> {
        let allowed = self.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        link::within(allowed.saturating_add(PATIENCE * self.guest.slowness), self.finish(on_output)).await
    }
}
