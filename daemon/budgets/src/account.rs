//! A budget that is in use: one copy in memory for all who share it, written through to the database.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ramet_base::clock::unix_millis;
use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::amount::Money;
use ramet_protocol::api::{BudgetKind, Code, Event, EventDetails, EventKind, VmId};
use ramet_protocol::limits::MAX_OPEN_CALLS;
use ramet_store::ledger::{Ledger, Reached};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use crate::budgets::Budgets;
use crate::shares::Shares;

/// The longest that use goes unsaved, if the next daemon could read it from the processes again.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Account {
    pub(crate) id: VmId,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) reached: watch::Sender<Option<Reached>>,
    /// Notified when the limits have changed.
    pub(crate) changed: watch::Sender<()>,
    pub(crate) shares: Mutex<Shares>,
    state: Mutex<State>,
}

pub struct State {
    pub ledger: Ledger,
    /// What is counted as used, and may yet be refunded.
    pending: BTreeMap<BudgetKind, u64>,
    /// Events that will be stored together with the ledger.
    unsaved_events: Vec<Event>,
    /// The guests' calls that the ledger has been charged for, whose answers wait likewise.
    unsaved_calls: VecDeque<(VmId, CallId)>,
    saved_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Save {
    Now,
    Soon,
}

/// Commands or forks that are counted before they start. They are refunded unless this is kept.
pub struct Reservation {
    account: Arc<Account>,
    kind: BudgetKind,
    count: u64,
    is_kept: bool,
}

impl Account {
    pub(crate) fn new(id: VmId, budgets: Arc<Budgets>, ledger: Ledger) -> Arc<Self> {
        Arc::new(Account {
            id,
            budgets,
            reached: watch::Sender::new(ledger.reached()),
            changed: watch::Sender::default(),
            shares: Mutex::default(),
            state: Mutex::new(State {
                ledger,
                pending: BTreeMap::new(),
                unsaved_events: Vec::new(),
                unsaved_calls: VecDeque::new(),
                saved_at: Instant::now(),
            }),
        })
    }

    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&locked(&self.state).ledger)
    }

    /// The change holds even if it cannot be stored.
    pub fn write<T>(self: &Arc<Self>, save: Save, change: impl FnOnce(&mut State) -> T) -> T {
        self.write_with(save, |state| (change(state), None))
    }

    /// As [`Self::write`]. `change` also returns its event, if it has one, and the two are stored together.
    pub(crate) fn write_with<T>(
        self: &Arc<Self>,
        save: Save,
        change: impl FnOnce(&mut State) -> (T, Option<Event>),
    ) -> T {
        let mut state = locked(&self.state);
        let (result, event) = change(&mut state);
        state.unsaved_events.extend(event);
        state.ledger.settle(unix_millis());
        let reached = state.ledger.reached();
        let is_news = self.reached.send_if_modified(|old| std::mem::replace(old, reached) != reached);
        if save == Save::Now || is_news || state.saved_at.elapsed() >= SAVE_INTERVAL {
            let _ = self.store(&mut state);
        }
        result
    }

    /// Charges a guest's call once. Its event and its answer are stored with the charge, so a call that comes
    /// again after a crash is either known or was never counted.
    pub fn spend(self: &Arc<Self>, vm: &VmId, call: CallId, amount: Money, event: Option<Event>) {
        self.write_with(Save::Now, |state| {
            let call = (vm.clone(), call);
            if state.unsaved_calls.contains(&call) {
                return ((), None);
            }
            if state.unsaved_calls.len() >= MAX_OPEN_CALLS {
                state.unsaved_calls.pop_front();
            }
            state.unsaved_calls.push_back(call);
            state.ledger.spend(amount);
            ((), event)
        });
    }

    /// Returns once the budget as it is now would survive a power cut.
    pub async fn save_durably(self: &Arc<Self>) -> Result<()> {
        self.store(&mut locked(&self.state))?;
        self.budgets.database.sync().await
    }

    fn store(self: &Arc<Self>, state: &mut State) -> Result<()> {
        state.saved_at = Instant::now();
        let database = &self.budgets.database;
        let saved = self.budgets.journal.record(&state.unsaved_events, || {
            for (vm, call) in &state.unsaved_calls {
                database.add_answer(vm, *call, &Answer::Done)?;
            }
            database.save_ledger(&self.id, &state.ledger)
        });
        if saved.is_ok() {
            state.unsaved_events.clear();
            state.unsaved_calls.clear();
        }
        let mut unsaved = locked(&self.budgets.unsaved);
        match &saved {
            Ok(()) => drop(unsaved.remove(&self.id)),
            Err(error) if unsaved.insert(self.id.clone(), self.clone()).is_none() => {
                warn!("cannot store the budget of {}: {error}", self.id);
            }
            Err(_) => {}
        }
        saved
    }

    /// If the budget is used up, says so in this VM's history, once.
    pub fn announce_if_reached(self: &Arc<Self>, vm: &VmId) {
        if self.read(|ledger| ledger.reached().is_none() || ledger.told.contains(vm)) {
            return;
        }
        self.write_with(Save::Now, |state| {
            let news = state.ledger.reached().filter(|_| state.ledger.told.insert(vm.clone()));
            let event = news.map(|reached| {
                let details = EventDetails {
                    name: Some(reached.kind.to_string()),
                    duration_ms: Some(reached.grace_millis),
                    ..EventDetails::default()
                };
                self.budgets.journal.event(
                    EventKind::BudgetReached,
                    vm.as_str(),
                    Some(&reached.reason()),
                    details,
                )
            });
            ((), event)
        });
    }

    /// Takes all of `count`, or none.
    pub fn reserve(
        self: &Arc<Self>,
        vm: &VmId,
        label: &str,
        kind: BudgetKind,
        count: u64,
    ) -> Result<Reservation> {
        let reserved = self.write(Save::Now, |State { ledger, pending, .. }| {
            let pending = pending.entry(kind).or_default();
            match ledger.limit(kind).zip(ledger.left(kind)).filter(|(_, left)| *left < count) {
                None => {
                    ledger.add(kind, count);
                    *pending += count;
                    Ok(())
                }
                Some((limit, 0)) => {
                    if ledger.used(kind).saturating_sub(*pending) >= limit {
                        ledger.overask(kind);
                    }
                    Err(format!("its {kind} budget of {limit} is used up"))
                }
                Some((limit, left)) => {
                    Err(format!("its {kind} budget of {limit} has {left} left, not {count}"))
                }
            }
        });
        if let Err(why) = reserved {
            self.announce_if_reached(vm);
            return Err(refusal(&why, label, kind));
        }
        Ok(Reservation { account: self.clone(), kind, count, is_kept: false })
    }
}

impl Reservation {
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.write(if self.is_kept { Save::Soon } else { Save::Now }, |state| {
            *state.pending.entry(self.kind).or_default() -= self.count;
            if !self.is_kept {
                state.ledger.refund(self.kind, self.count);
            }
        });
    }
}

pub fn refusal(why: &str, label: &str, kind: BudgetKind) -> Error {
    Error::new(Code::BudgetExceeded, format!("{why}; raise it with `ramet vm budget {label} {kind}=LIMIT`"))
}
