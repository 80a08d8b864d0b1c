//! `ramet-guest spend` and `ramet-guest budget`.

use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::amount::Money;
use ramet_protocol::api::{EventDetails, EventKind};

use super::{Caller, once};
use crate::error::{Context, Result};
use crate::locked;

pub async fn spend(caller: &Caller, id: CallId, amount: Money, note: Option<String>) -> Result<Answer> {
    let Caller { daemon, vm, vmm, .. } = caller;
    let tab = vmm.meter.tab.get();
    // It awaits nothing, so the charge and the answer are stored one right after the other.
    let charge = async {
        if locked(&vmm.line.state).spent_events.take().is_ok() {
            let message = note.map_or(amount.to_string(), |note| format!("{amount}: {note}"));
            let details = EventDetails { amount: Some(amount), ..EventDetails::default() };
            daemon.announce_with(EventKind::Spent, vm.as_str(), Some(&message), details);
        }
        tab.iter().for_each(|tab| tab.spend(amount));
        vmm.activity.touch();
        Ok(Answer::Done)
    };
    let answer = once(caller, id, charge).await?;
    if let Some(tab) = tab {
        tab.save_durably().await.context("it is counted, but not safe on disk")?;
    }
    Ok(answer)
}

pub async fn show(caller: &Caller) -> Answer {
    caller.vmm.read_counters().await;
    Answer::Budget { budget: Box::new(caller.daemon.describe_budget(&caller.vm).unwrap_or_default()) }
}
