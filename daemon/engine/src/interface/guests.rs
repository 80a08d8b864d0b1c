//! Guests: reaching one, and running commands in it that can be undone.

use std::num::NonZeroU16;

use ramet_base::actor::Actor;
use ramet_base::error::Error;
use ramet_machine::audience;
use ramet_machine::guest::{Guest, Tunnel};
use ramet_protocol::agent::{Exec, Exited, Started};
use ramet_protocol::api::{RaceResult, RaceVm, VmId};
use tokio::sync::oneshot;

use super::Engine;
use crate::guarded::command::{self, GuardedOutcome};
use crate::guarded::race;
use crate::guarded::step::{GuardRules, GuardedStep};
use crate::state::Pending;
use crate::verbs::reach;

impl Engine {
    /// The guest of a VM, which is woken or rebuilt if need be. If it cannot be had, the error begins
    /// "cannot `action` NAME", so pass something like "run a command in".
    ///
    /// It keeps the VM from idling while the present request has a client. Its commands get the VM's secrets, count
    /// against the VM's budget, and go into the VM's history.
    pub fn guest<'a>(&'a self, vm: &'a str, action: &'a str) -> Pending<'a, Guest> {
        Box::pin(reach::guest(&self.core, vm, action))
    }

    /// As [`Self::guest`], without its secrets and with no record of its commands: for connections.
    pub fn plain_guest<'a>(&'a self, vm: &'a str, action: &'a str) -> Pending<'a, Guest> {
        Box::pin(reach::plain_guest(&self.core, vm, action))
    }

    /// A connection to a server in a guest, whether or not its port is published. It wakes the VM.
    pub fn connect<'a>(&'a self, vm: &'a str, port: NonZeroU16) -> Pending<'a, Tunnel> {
        Box::pin(reach::connect(&self.core, vm, port))
    }

    /// Restarts a running VM's idle timeout, for a use that did not reach its guest. It wakes nothing.
    pub fn note_activity(&self, vm: &VmId) {
        if let Some(vmm) = self.core.process(vm) {
            vmm.activity.touch();
        }
    }

    /// Runs a command from a checkpoint, and tries it again or undoes it as `rules` say.
    pub fn run_guarded(&self, vm: VmId, exec: Exec, rules: GuardRules) -> Pending<'_, GuardedOutcome> {
        Box::pin(command::collect(self.core.clone(), vm, exec, rules))
    }

    /// Takes the checkpoint of a guarded command, for a caller that runs each try itself.
    pub fn begin_guarded<'a>(&'a self, vm: &'a VmId, rules: GuardRules) -> Pending<'a, GuardedStep> {
        Box::pin(GuardedStep::begin(&self.core, vm, rules))
    }

    /// For such a caller, when following a try has failed with `error`. If the VM only fell asleep after the
    /// client had left, this waits for it to run again and returns the exit. Otherwise it returns `error`.
    pub fn follow_after_suspend<'a>(
        &'a self,
        guest: &'a mut Guest,
        started: &'a Started,
        timeout_ms: Option<u64>,
        error: Error,
    ) -> Pending<'a, Exited> {
        Box::pin(command::follow_after_suspend(&self.core, guest, started, timeout_ms, error, |_, _| {}))
    }

    /// Runs each command in a fork of its own, and gives the VM the state of the first that succeeds. Dropping
    /// this calls the race off. Also returns whether a command printed a secret.
    pub fn race(&self, vm: VmId, request: RaceVm) -> Pending<'_, (RaceResult, bool)> {
        Box::pin(async move {
            let (_while_awaited, left) = oneshot::channel::<()>();
            let race = race::race(self.core.clone(), vm, request, async { drop(left.await) });
            audience::outlast(Actor::current().scope(race)).await.map_err(Error::internal)?
        })
    }
}
