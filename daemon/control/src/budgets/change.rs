//! Giving a VM a budget, and changing one.

use std::slice::from_ref;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use ramet_protocol::api::{Budget, BudgetKind, ChangeBudget, Code, Event, EventKind, VmId};

use super::account::Save;
use super::{Book, Statement};
use crate::database::{Urgency, unix_millis};
use crate::error::{Context, Error, Result};
use crate::life::admission::has_room;
use crate::verbs::power;
use crate::{Daemon, log};

const WAKES_AT_ONCE: usize = 8;

/// For a VM that is recorded and has no budget. Those who get it are charged from now on.
pub fn give(daemon: &Arc<Daemon>, vm: &VmId, limits: &ChangeBudget) -> Result<()> {
    give_with(daemon, vm, limits, &[]).map(drop)
}

/// As [`give`]. Returns whether the VM got a budget, with which `events` were then stored.
fn give_with(daemon: &Arc<Daemon>, vm: &VmId, limits: &ChangeBudget, events: &[Event]) -> Result<bool> {
    if !limits.sets_anything() {
        return Ok(false);
    }
    let mut book = Book::default();
    book.change(limits);
    book.settle(unix_millis());
    let members = daemon.database.transaction(Urgency::Ordinary, || {
        let members = daemon.database.add_budget(vm, &book)?;
        daemon.record(if members.is_empty() { &[] } else { events }, || Ok(members))
    })?;
    // A start takes its process and then looks for a budget, so one of the two sees the other.
    for id in &members {
        if let Some(vmm) = daemon.process(id)
            && let Some(member) = daemon.database.vm(id.as_str())?
        {
            super::open_tab(daemon, &member, &vmm, true)?;
        }
    }
    Ok(!members.is_empty())
}

/// For a VM at rest that has come from another host. Where others here share its budget, their
/// limits hold for it too.
pub fn take_in(daemon: &Arc<Daemon>, vm: &VmId, theirs: &Statement) -> Result<()> {
    let is_alone = daemon.database.join_budget(vm, &theirs.id)? == 1;
    if let Some(account) = daemon.account(vm)? {
        account.write(Save::Now, |state| state.book.take_in(theirs, is_alone));
        account.changed.send_replace(());
    }
    Ok(())
}

/// This waits for no verb on the VM. It returns once the VMs that the budget had put to sleep run
/// again, or wait only for room.
pub async fn change(daemon: Arc<Daemon>, vm: String, change: ChangeBudget) -> Result<Budget> {
    let vm = daemon.vm(&vm)?;
    let changed = async {
        change.check().map_err(Error::bad_request)?;
        let event =
            daemon.event(EventKind::Changed, vm.id.as_str(), Some(&summary(&change)), Default::default());
        let is_first = give_with(&daemon, &vm.id, &change, from_ref(&event))?;
        let Some(account) = daemon.account(&vm.id)? else { return Ok(Budget::default()) };
        account.write_with(Save::Now, |state| (state.book.change(&change), (!is_first).then_some(event)));
        account.changed.send_replace(());
        account.tell(&vm.id);
        account.save_durably().await?;
        if account.reached.borrow().is_none() {
            let held = stream::iter(daemon.database.held_vms(&account.id)?);
            held.for_each_concurrent(WAKES_AT_ONCE, |id| resume(daemon.clone(), id)).await;
        }
        Ok::<_, Error>(account.read(|book| book.describe(&account.id)))
    };
    changed.await.context(format!("cannot change the budget of {}", vm.label()))
}

fn summary(change: &ChangeBudget) -> String {
    let limits = BudgetKind::ALL.into_iter().filter_map(|kind| {
        Some(format!(" {kind}={}", change.limit(kind)?.map_or("none".to_owned(), |limit| kind.show(limit))))
    });
    let grace = change.grace.map(|grace| format!(" grace={grace}"));
    format!("budget{}", limits.chain(grace).collect::<String>())
}

async fn resume(daemon: Arc<Daemon>, id: VmId) {
    let resumed = async {
        let mut turn = daemon.turn(id.as_str()).await?;
        if !daemon.database.is_held(&id)? {
            return Ok(());
        }
        // If it cannot wake now, this alarm does it.
        turn.vm.alarms.at_once = turn.vm.is_asleep();
        turn.save()?;
        daemon.database.set_held(&id, false)?;
        if has_room(&daemon, &turn.vm) { power::wake(&mut turn).await } else { Ok(()) }
    };
    match resumed.await {
        Err(error) if !matches!(error.code, Code::VmNotFound | Code::Evicted | Code::BudgetExceeded) => {
            log(format_args!("cannot resume {id} after its budget was raised: {error}"));
        }
        _ => {}
    }
}
