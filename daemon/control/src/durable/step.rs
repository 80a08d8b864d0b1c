//! A guarded step: a command that can be undone and tried again, from a checkpoint taken before it.

use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::agent::Exited;
use ramet_protocol::api::{CheckpointReason, Code, SnapshotId, VmId};
use ramet_protocol::limits::{DEFAULT_BACKOFF_MS, MAX_BACKOFF_MS, MAX_RETRIES};

use super::checkpoint::{self, Held};
use super::retention;
use super::undo::{self, Cause};
use crate::Daemon;
use crate::audience::{self, ClientHold};
use crate::calls::signals;
use crate::error::{Context, Error, Result};
use crate::queue::Alone;

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    rolls_back: bool,
    pub retries: u32,
    backoff_ms: u64,
}

pub struct Step {
    daemon: Arc<Daemon>,
    vm: VmId,
    rules: Rules,
    checkpoint: Held,
    /// With the one that is under way.
    pub tries: u32,
    /// So that it does not idle between two tries.
    _in_use: Option<Arc<ClientHold>>,
    _only: Alone,
}

impl Rules {
    /// Nothing for a command that asks for no guard.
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

    /// Nothing if that many tries are all.
    fn delay_after(&self, tries: u32) -> Option<Duration> {
        let ms = self.backoff_ms.saturating_mul(2u64.saturating_pow(tries - 1)).min(MAX_BACKOFF_MS);
        (tries <= self.retries).then(|| Duration::from_millis(ms))
    }
}

/// Two steps or races on one VM would undo each other's work.
pub fn sole_right(daemon: &Daemon, vm: &VmId) -> Result<Alone> {
    let message = "a guarded command or a race is under way in it; wait for that, or use a fork";
    daemon.queues.alone_if_free(&format!("step {vm}")).ok_or_else(|| Error::new(Code::WrongState, message))
}

impl Step {
    pub async fn begin(daemon: &Arc<Daemon>, vm: &VmId, rules: Rules) -> Result<Self> {
        let (_only, id) = (sole_right(daemon, vm)?, vm.clone());
        let taken = daemon.carry_out(|daemon| async move {
            checkpoint::take(&daemon.turn(id.as_str()).await?, CheckpointReason::Guard).await
        });
        let checkpoint = taken.await.context("cannot take a checkpoint first")?;
        Ok(Self { daemon: daemon.clone(), vm: vm.clone(), rules, checkpoint, tries: 1, _in_use: None, _only }
            .holding())
    }

    /// Keeps the VM's present process from idling between two tries.
    fn holding(self) -> Self {
        Self { _in_use: self.daemon.process(&self.vm).map(|vmm| audience::hold(&vmm.activity)), ..self }
    }

    /// How long to wait for the next try, if one is due.
    pub fn delay_after(&self, exited: Exited) -> Option<Duration> {
        self.rules.delay_after(self.tries).filter(|_| exited.exit_code != 0)
    }

    /// Call it after the wait, so that each try finds the VM as the first did.
    pub async fn prepare_next_try(self) -> Result<Self> {
        let step = self.go_back().await?;
        Ok(Self { tries: step.tries + 1, ..step })
    }

    /// Returns the checkpoint, if the VM went back to it.
    pub async fn end(self, exited: Exited) -> Result<Option<SnapshotId>> {
        let undoes = self.rules.rolls_back && exited.exit_code != 0;
        let Self { daemon, vm, checkpoint, .. } = if undoes { self.go_back().await? } else { self };
        let id = checkpoint.release();
        // A rollback keeps the turn for a moment after it has returned.
        let turn =
            if undoes { daemon.turn(vm.as_str()).await.ok() } else { daemon.free_turn(vm.as_str()).await };
        if let Some(turn) = turn {
            retention::apply(&turn).unwrap_or_else(crate::log);
        }
        Ok(undoes.then_some(id))
    }

    async fn go_back(self) -> Result<Self> {
        let what = format!("it failed, and the VM cannot go back to {}", self.checkpoint.record.id);
        let daemon = self.daemon.clone();
        let gone_back = daemon.carry_out(|daemon| async move {
            let (mut turn, checkpoint) = (daemon.turn(self.vm.as_str()).await?, &self.checkpoint.record);
            checkpoint.checkpoint.iter().for_each(|it| signals::untake_since(&daemon, &self.vm, it.taken_at));
            undo::replace(&mut turn, checkpoint, Cause::FailedTry, "a guarded command had failed").await?;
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
        let rules = Rules::of(false, MAX_RETRIES, None).unwrap().unwrap();
        let seconds = [1, 2, 3, 100, 101].map(|tries| rules.delay_after(tries).map(|delay| delay.as_secs()));
        assert_eq!(seconds, [Some(1), Some(2), Some(4), Some(300), None]);
        assert_eq!(Rules::of(true, 0, None).unwrap().unwrap().delay_after(1), None);
    }

    #[test]
    fn rules_out_of_range_are_refused() {
        assert!(Rules::of(false, 0, None).unwrap().is_none());
        for (retries, backoff_ms) in [(101, None), (1, Some(u64::MAX)), (0, Some(1))] {
            assert_eq!(Rules::of(true, retries, backoff_ms).unwrap_err().code, Code::BadRequest);
        }
    }
}
