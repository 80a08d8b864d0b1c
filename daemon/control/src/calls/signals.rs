//! `ramet vm signal`.

use std::sync::Arc;

use ramet_protocol::agent::check_signal_name;
use ramet_protocol::api::{EventDetails, EventKind, SignalVm, SignaledVm, VmId, VmState};
use ramet_protocol::limits::MAX_SIGNAL_DATA_BYTES;

use crate::attempt::Attempt;
use crate::database::Urgency;
use crate::error::{Context, Error, Result, one_line};
use crate::turn::Turn;
use crate::verbs::power;
use crate::{Daemon, log};

/// It takes the turn so that the VM is not just falling asleep.
pub async fn send(daemon: Arc<Daemon>, vm: String, signal: SignalVm, attempt: Attempt) -> Result<SignaledVm> {
    let SignalVm { name, data } = signal;
    let data = data.unwrap_or_default();
    check(&name, &data)?;
    let mut turn = daemon.turn_for_use(&vm).await?;
    let awaited =
        turn.vm.state != VmState::Stopped && daemon.database.awaited_signals(&turn.vm.id)?.contains(&name);
    let what = format!("cannot signal {}", turn.vm.label());
    store(&mut turn, &name, &data, &attempt).await.context(what)?;
    // An error would have the client send it again.
    let wake_error = power::wake(&mut turn).await.err().map(|error| one_line(&error.message));
    if let Some(vmm) = turn.process() {
        vmm.activity.touch();
        vmm.line.news.notify_one();
    }
    let name = daemon.mask(&turn.vm).apply(&name);
    Ok(SignaledVm { vm_id: turn.vm.id, name, state: turn.vm.state, awaited, wake_error })
}

pub fn check(name: &str, data: &str) -> Result<()> {
    check_signal_name(name).map_err(Error::bad_request)?;
    if data.len() > MAX_SIGNAL_DATA_BYTES {
        let message = format!("a signal's data is at most {MAX_SIGNAL_DATA_BYTES} bytes, not {}", data.len());
        return Err(Error::bad_request(message));
    }
    Ok(())
}

async fn store(turn: &mut Turn, name: &str, data: &str, attempt: &Attempt) -> Result<()> {
    if turn.process().is_none() {
        // A copy whose VM has moved to another host would keep it in vain.
        crate::bucket::lease::claim(&turn.daemon, &turn.vm).await?;
    }
    // So it wakes even if the daemon dies now, or the host has no room yet.
    turn.vm.alarms.at_once |= turn.vm.is_asleep();
    let (daemon, vm) = (&turn.daemon, &turn.vm.id);
    daemon.database.transaction(Urgency::Ordinary, || {
        if !daemon.database.add_signal(vm, name, data, &attempt.id("signal"))? {
            return turn.save();
        }
        let details = EventDetails { name: Some(name.into()), ..EventDetails::default() };
        daemon.record(&[daemon.event(EventKind::Signaled, vm.as_str(), None, details)], || turn.save())
    })?;
    daemon.database.sync().await
}

/// Has the signals that the guest took after this time given again. Call it before the VM gets the process
/// that lacks them.
pub fn untake_since(daemon: &Daemon, vm: &VmId, unix_millis: u64) {
    daemon.database.untake_signals(vm, unix_millis).unwrap_or_else(log);
}
