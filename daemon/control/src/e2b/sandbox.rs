//! A sandbox's life. While it runs its VM has no idle timeout, so only its own timeout ends it.
//!
//! Whoever changes a sandbox is alone in its queue, and does so in [`Daemon::carry_out`].

use std::sync::Arc;

use ramet_protocol::api::{ChangeLife, Code, StartVm, VmId, VmState};
use ramet_protocol::limits::DEFAULT_SANDBOX_SECONDS;

use crate::Daemon;
use crate::database::sandboxes::{SandboxRecord, Terms};
use crate::database::{VmRecord, unix_millis};
use crate::error::{Error, Result};
use crate::lifecycle::Verb;
use crate::turn::Turn;
use crate::verbs::{change, power};

pub struct Sandbox {
    pub record: SandboxRecord,
    pub vm: VmRecord,
}

pub fn queue(id: &str) -> String {
    format!("sandbox {id}")
}

fn from_now(seconds: u64) -> u64 {
    unix_millis() + seconds * 1000
}

impl Sandbox {
    pub fn find(daemon: &Daemon, id: &str) -> Result<Option<Self>> {
        let found = daemon.database.sandbox(id)?.zip(daemon.database.vm(id)?);
        Ok(found.map(|(record, vm)| Self { record, vm }))
    }

    pub fn get(daemon: &Daemon, id: &str) -> Result<Self> {
        let missing = || Error::new(Code::VmNotFound, format!("there is no sandbox {id:?}"));
        Self::find(daemon, id)?.ok_or_else(missing)
    }

    /// Carries out a change, in the sandbox's queue.
    pub async fn change<T, F>(
        daemon: &Arc<Daemon>,
        id: String,
        change: impl FnOnce(Arc<Daemon>, Self) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let changed = daemon.carry_out(|daemon| async move {
            let _alone = daemon.queues.alone(&queue(&id)).await;
            let sandbox = Self::get(&daemon, &id)?;
            change(daemon, sandbox).await
        });
        changed.await
    }

    /// `ramet vm suspend` is a pause too. A suspend that Ramet chose has a reason, and is none.
    pub fn is_paused(&self) -> bool {
        let was_asked = self.vm.last_exit.as_ref().is_some_and(|exit| exit.message.is_none());
        self.record.paused || (self.vm.state == VmState::Suspended && was_asked)
    }

    /// Makes sandboxes of the VMs that `make` gives these ids. Their time starts when it is done.
    pub async fn make<T>(
        daemon: &Arc<Daemon>,
        ids: &[VmId],
        terms: &Terms,
        request: Option<(String, String)>,
        make: impl Future<Output = Result<T>>,
    ) -> Result<Vec<Self>> {
        let mut queues = Vec::new();
        for id in ids {
            queues.push(daemon.queues.alone(&queue(id.as_str())).await);
        }
        let record = |id: &VmId| {
            daemon.database.save_sandbox(&SandboxRecord {
                id: id.clone(),
                started_at: unix_millis(),
                ends_at: from_now(terms.timeout_seconds),
                paused: false,
                request: request.clone(),
                terms: terms.clone(),
            })
        };
        // First, so that a daemon that dies half way leaves no VM without a timeout.
        ids.iter().try_for_each(record)?;
        if let Err(error) = make.await {
            ids.iter().try_for_each(|id| daemon.database.forget_sandbox(id))?;
            return Err(error);
        }
        for id in ids {
            // A fork of a paused sandbox has its idle timeout.
            set_idle_timeout(daemon, id, None).await?;
        }
        ids.iter().try_for_each(record)?;
        daemon.database.sync().await?;
        ids.iter().map(|id| Self::get(daemon, id.as_str())).collect()
    }

    pub async fn set_timeout(mut self, daemon: &Daemon, seconds: u64) -> Result<()> {
        if self.is_paused() {
            let message = format!("{} is paused, and so has no timeout; connect to it with one", self.vm.id);
            return Err(Error::new(Code::WrongState, message));
        }
        self.record.ends_at = from_now(seconds);
        save(daemon, &self.record).await
    }

    /// `verb` is a suspend, or a stop to keep only the disk.
    pub async fn pause(self, daemon: Arc<Daemon>, verb: Verb) -> Result<()> {
        let id = &self.vm.id;
        save(&daemon, &SandboxRecord { paused: true, ends_at: unix_millis(), ..self.record.clone() }).await?;
        let paused = async {
            set_idle_timeout(&daemon, id, idle_when_paused(&daemon)).await?;
            if let (VmState::Stopped, _) | (VmState::Suspended, Verb::Suspend) = (self.vm.state, verb) {
                return Ok(());
            }
            power::end(daemon.clone(), id.to_string(), verb).await.map(drop)
        };
        let paused = paused.await;
        if daemon.database.vm(id.as_str())?.is_none() {
            // A kill does not wait in the queue, and may have come before the save.
            daemon.database.forget_sandbox(id)?;
        } else if paused.is_err() {
            save(&daemon, &self.record).await?;
            set_idle_timeout(&daemon, id, None).await?;
        }
        paused
    }

    /// Leaves it running for at least this long. Only a paused one is booted for `from_disk`.
    pub async fn resume(mut self, daemon: Arc<Daemon>, seconds: u64, from_disk: bool) -> Result<Self> {
        let (id, was_paused) = (self.vm.id.clone(), self.is_paused());
        let start = StartVm { discard_memory: from_disk && was_paused, ..StartVm::default() };
        power::start(&daemon, id.to_string(), start, false).await?;
        let least = if was_paused { 0 } else { self.record.ends_at };
        (self.record.paused, self.record.ends_at) = (false, from_now(seconds).max(least));
        save(&daemon, &self.record).await?;
        set_idle_timeout(&daemon, &id, None).await?;
        Self::get(&daemon, id.as_str())
    }
}

/// A sandbox that its user suspends is paused, and so outlives its timeout whatever wakes it next.
pub async fn note_suspend(turn: &mut Turn) -> Result<()> {
    let daemon = turn.daemon.clone();
    let Some(record) = daemon.database.sandbox(turn.vm.id.as_str())?.filter(|record| !record.paused) else {
        return Ok(());
    };
    save(&daemon, &SandboxRecord { paused: true, ends_at: unix_millis(), ..record }).await?;
    let life = ChangeLife { idle_timeout_seconds: Some(idle_when_paused(&daemon)), ..ChangeLife::default() };
    change::change_life(turn, &life).await
}

/// Whatever else wakes it, such as `ramet vm exec`, must not leave it running for good.
fn idle_when_paused(daemon: &Daemon) -> Option<u64> {
    Some(daemon.config.idle_timeout_seconds.unwrap_or(DEFAULT_SANDBOX_SECONDS))
}

async fn save(daemon: &Daemon, record: &SandboxRecord) -> Result<()> {
    daemon.database.save_sandbox(record)?;
    daemon.database.sync().await
}

async fn set_idle_timeout(daemon: &Arc<Daemon>, id: &VmId, seconds: Option<u64>) -> Result<()> {
    let life = ChangeLife { idle_timeout_seconds: Some(seconds), ..ChangeLife::default() };
    change::change_life(&mut daemon.turn(id.as_str()).await?, &life).await
}
