//! A guarded step: a command that can be undone and tried again, from a checkpoint taken before it.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::error::{Context, Error, Result};
use ramet_base::locks::ExclusiveLock;
use ramet_machine::audience::{self, ClientHold};
use ramet_protocol::agent::Exited;
use ramet_protocol::api::{CheckpointReason, Code, SnapshotId, VmId};
use ramet_protocol::limits::{DEFAULT_BACKOFF_MS, MAX_BACKOFF_MS, MAX_RETRIES};
use tracing::warn;

use crate::checkpoint::{self, HeldCheckpoint, retention};
use crate::replace::recover::untake_signals_since;
use crate::replace::undo::{self, Cause};
use crate::state::Core;
use crate::vm_lock::VmLock;

#[derive(Clone, Copy, Debug)]
pub struct GuardRules {
    rolls_back: bool,
    pub retries: u32,
    backoff_ms: u64,
}

pub struct GuardedStep {
    core: Arc<Core>,
    vm: VmId,
    rules: GuardRules,
    checkpoint: HeldCheckpoint,
    /// The tries so far, including the one that is under way.
    pub tries: u32,
    /// Keeps the VM from idling between two tries.
    _in_use: Option<Arc<ClientHold>>,
    _lock: ExclusiveLock,
}

impl GuardRules {
    /// `None` for a command that asks for no guard.
    pub fn of(rolls_back: bool, retries: u32, backoff_ms: Option<u64>) -> Result<Option<Self>> {
        if retries > MAX_RETRIES {
            return Err(Error::bad_request(format!(
                "a command has at most {MAX_RETRIES} retries, not {retries}"
            )));
        }
        if backoff_ms.is_some_and(|ms| retries == 0 || ms > MAX_BACKOFF_MS) {
            return Err(Error::bad_request(format!(
                "a back-off needs retries, and is at most {MAX_BACKOFF_MS} ms"
            )));
        }
        let backoff_ms = backoff_ms.unwrap_or(DEFAULT_BACKOFF_MS);
        Ok((rolls_back || retries > 0).then_some(Self { rolls_back, retries, backoff_ms }))
    }

    /// The delay before the next try, or `None` if there is to be none.
    fn delay_after(&self, tries: u32) -> Option<Duration> {
        let ms = self.backoff_ms.saturating_mul(2u64.saturating_pow(tries - 1)).min(MAX_BACKOFF_MS);
        (tries <= self.retries).then(|| Duration::from_millis(ms))
    }
}

/// Fails if a guarded command or a race is under way in the VM. Two would undo each other's work.
pub fn lock_exclusively(core: &Core, vm: &VmId) -> Result<ExclusiveLock> {
    let message = "a guarded command or a race is under way in it; wait for that, or use a fork";
    core.locks.steps.try_exclusive(vm).ok_or_else(|| Error::new(Code::WrongState, message))
}

impl GuardedStep {
    pub(crate) async fn begin(core: &Arc<Core>, vm: &VmId, rules: GuardRules) -> Result<Self> {
        let _lock = lock_exclusively(core, vm)?;
        let id = vm.clone();
        let taken = core.spawn(|core| async move {
            checkpoint::take(&VmLock::acquire(&core, id.as_str()).await?, CheckpointReason::Guard).await
        });
        let checkpoint = taken.await.context("cannot take a checkpoint first")?;
        Ok(Self { core: core.clone(), vm: vm.clone(), rules, checkpoint, tries: 1, _in_use: None, _lock }
            .holding())
    }

    /// Keeps the VM's present process from idling between two tries.
    fn holding(self) -> Self {
        Self { _in_use: self.core.process(&self.vm).map(|vmm| audience::hold(&vmm.activity)), ..self }
    }

    /// How long to wait for the next try, if one is due.
    pub fn delay_after(&self, exited: Exited) -> Option<Duration> {
        self.rules.delay_after(self.tries).filter(|_| exited.exit_code != 0)
    }

    /// Rolls the VM back to the checkpoint. Call it after the delay, so that each try finds the VM as the
    /// first did.
    pub async fn prepare_next_try(self) -> Result<Self> {
        let step = self.go_back().await?;
        Ok(Self { tries: step.tries + 1, ..step })
    }

    /// Returns the checkpoint, if the VM went back to it.
    pub async fn end(self, exited: Exited) -> Result<Option<SnapshotId>> {
        let undoes = self.rules.rolls_back && exited.exit_code != 0;
        let Self { core, vm, checkpoint, .. } = if undoes { self.go_back().await? } else { self };
        let id = checkpoint.release();
        // A rollback keeps the lock for a moment after it has returned.
        let lock = if undoes {
            VmLock::acquire(&core, vm.as_str()).await.ok()
        } else {
            VmLock::try_acquire(&core, &vm).await
        };
        if let Some(lock) = lock {
            retention::apply(&lock).unwrap_or_else(|error| warn!("{error}"));
        }
        Ok(undoes.then_some(id))
    }

    async fn go_back(self) -> Result<Self> {
        let what = format!("it failed, and the VM cannot go back to {}", self.checkpoint.record.id);
        let core = self.core.clone();
        let gone_back = core.spawn(|core| async move {
            let mut lock = VmLock::acquire(&core, self.vm.as_str()).await?;
            let checkpoint = &self.checkpoint.record;
            if let Some(checkpoint) = &checkpoint.checkpoint {
                untake_signals_since(&core, &self.vm, checkpoint.taken_at);
            }
            undo::replace(&mut lock, checkpoint, Cause::FailedTry, "a guarded command had failed").await?;
            Ok(self)
        });
        gone_back.await.map(Self::holding).context(what)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_limit_and_the_tries_end() {
        let rules = GuardRules::of(false, MAX_RETRIES, None).unwrap().unwrap();
        let seconds = [1, 2, 3, 100, 101].map(|tries| rules.delay_after(tries).map(|delay| delay.as_secs()));
        assert_eq!(seconds, [Some(1), Some(2), Some(4), Some(300), None]);
        assert_eq!(GuardRules::of(true, 0, None).unwrap().unwrap().delay_after(1), None);
    }

    #[test]
    fn rules_out_of_range_are_refused() {
        assert!(GuardRules::of(false, 0, None).unwrap().is_none());
        for (retries, backoff_ms) in [(101, None), (1, Some(u64::MAX)), (0, Some(1))] {
            assert_eq!(GuardRules::of(true, retries, backoff_ms).unwrap_err().code, Code::BadRequest);
        }
    }
}
