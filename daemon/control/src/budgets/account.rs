//! A budget that is in use: one copy in memory for all who share it, written through to the database.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ramet_protocol::agent::{Answer, CallId};
use ramet_protocol::amount::Money;
use ramet_protocol::api::{BudgetKind, Code, Event, EventDetails, EventKind, VmId};
use ramet_protocol::limits::MAX_OPEN_CALLS;
use tokio::sync::watch;
use tokio::time::Instant;

use super::book::{Book, Reached};
use super::shares::Shares;
use crate::database::unix_millis;
use crate::error::{Error, Result};
use crate::{Daemon, locked, log};

/// For use that the next daemon could read from the processes again.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Budgets {
    open: Mutex<HashMap<VmId, Weak<Account>>>,
    /// Those that the database had no room for. Their use is nowhere else.
    unsaved: Mutex<HashMap<VmId, Arc<Account>>>,
}

pub struct Account {
    pub id: VmId,
    pub daemon: Arc<Daemon>,
    pub reached: watch::Sender<Option<Reached>>,
    /// Told when the limits have changed.
    pub changed: watch::Sender<()>,
    pub shares: Mutex<Shares>,
    state: Mutex<State>,
}

pub struct State {
    pub book: Book,
    /// What is counted as used, and may yet be refunded.
    pending: BTreeMap<BudgetKind, u64>,
    /// They wait for the book to be stored.
    unsaved_events: Vec<Event>,
    /// The guests' calls that the book has been charged for, whose answers wait likewise.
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

impl Daemon {
    pub(super) fn account(self: &Arc<Self>, vm: &VmId) -> Result<Option<Arc<Account>>> {
        let Some(id) = self.database.budget_of(vm)? else { return Ok(None) };
        let mut open = locked(&self.budgets.open);
        if let Some(account) = open.get(&id).and_then(Weak::upgrade) {
            return Ok(Some(account));
        }
        let Some(mut book) = self.database.book(&id)? else { return Ok(None) };
        // A daemon that died in a fork, a rollback or a delete left these.
        book.marks.retain(|folder, mark| {
            self.database.vm(mark.vm.as_str()).map_or(true, |vm| vm.is_some_and(|vm| vm.folder == *folder))
        });
        let account = Arc::new(Account {
            id: id.clone(),
            daemon: self.clone(),
            reached: watch::Sender::new(book.reached()),
            changed: watch::Sender::default(),
            shares: Mutex::default(),
            state: Mutex::new(State {
                book,
                pending: BTreeMap::new(),
                unsaved_events: Vec::new(),
                unsaved_calls: VecDeque::new(),
                saved_at: Instant::now(),
            }),
        });
        open.retain(|_, account| account.strong_count() > 0);
        open.insert(id, Arc::downgrade(&account));
        Ok(Some(account))
    }

    /// Looks at a budget without opening it.
    pub(super) fn read_book<T>(&self, vm: &VmId, read: impl FnOnce(&VmId, &Book) -> T) -> Result<Option<T>> {
        let Some(id) = self.database.budget_of(vm)? else { return Ok(None) };
        let open = locked(&self.budgets.open).get(&id).and_then(Weak::upgrade);
        Ok(match open {
            Some(account) => Some(account.read(|book| read(&id, book))),
            None => self.database.book(&id)?.map(|book| read(&id, &book)),
        })
    }
}

impl Account {
    pub fn read<T>(&self, read: impl FnOnce(&Book) -> T) -> T {
        read(&locked(&self.state).book)
    }

    /// The change holds even if it cannot be stored.
    pub fn write<T>(self: &Arc<Self>, save: Save, change: impl FnOnce(&mut State) -> T) -> T {
        self.write_with(save, |state| (change(state), None))
    }

    /// As [`Self::write`]. `change` also returns its event, if it has one, and the two are stored together.
    pub fn write_with<T>(
        self: &Arc<Self>,
        save: Save,
        change: impl FnOnce(&mut State) -> (T, Option<Event>),
    ) -> T {
        let mut state = locked(&self.state);
        let (result, event) = change(&mut state);
        state.unsaved_events.extend(event);
        state.book.settle(unix_millis());
        let reached = state.book.reached();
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
            (state.book.spend(amount), event)
        });
    }

    /// Returns once the budget as it is now would survive a power cut.
    pub async fn save_durably(self: &Arc<Self>) -> Result<()> {
        self.store(&mut locked(&self.state))?;
        self.daemon.database.sync().await
    }

    fn store(self: &Arc<Self>, state: &mut State) -> Result<()> {
        state.saved_at = Instant::now();
        let database = &self.daemon.database;
        let saved = self.daemon.record(&state.unsaved_events, || {
            for (vm, call) in &state.unsaved_calls {
                database.add_answer(vm, *call, &Answer::Done)?;
            }
            database.save_book(&self.id, &state.book)
        });
        if saved.is_ok() {
            state.unsaved_events.clear();
            state.unsaved_calls.clear();
        }
        let mut unsaved = locked(&self.daemon.budgets.unsaved);
        match &saved {
            Ok(()) => drop(unsaved.remove(&self.id)),
            Err(error) if unsaved.insert(self.id.clone(), self.clone()).is_none() => {
                log(format_args!("cannot store the budget of {}: {error}", self.id));
            }
            Err(_) => {}
        }
        saved
    }

    /// If the budget is used up, says so in this VM's history, once.
    pub fn tell(self: &Arc<Self>, vm: &VmId) {
        if self.read(|book| book.reached().is_none() || book.told.contains(vm)) {
            return;
        }
        self.write_with(Save::Now, |state| {
            let news = state.book.reached().filter(|_| state.book.told.insert(vm.clone()));
            let event = news.map(|reached| {
                let details = EventDetails {
                    name: Some(reached.kind.to_string()),
                    duration_ms: Some(reached.grace_millis),
                    ..EventDetails::default()
                };
                self.daemon.event(EventKind::BudgetReached, vm.as_str(), Some(&reached.reason()), details)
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
        let reserved = self.write(Save::Now, |State { book, pending, .. }| {
            let pending = pending.entry(kind).or_default();
            match book.limit(kind).zip(book.left(kind)).filter(|(_, left)| *left < count) {
                None => {
                    book.add(kind, count);
                    *pending += count;
                    Ok(())
                }
                Some((limit, 0)) => {
                    if book.used(kind).saturating_sub(*pending) >= limit {
                        book.overask(kind);
                    }
                    Err(format!("its {kind} budget of {limit} is used up"))
                }
                Some((limit, left)) => {
                    Err(format!("its {kind} budget of {limit} has {left} left, not {count}"))
                }
            }
        });
        reserved.map(|()| Reservation { account: self.clone(), kind, count, is_kept: false }).map_err(|why| {
            self.tell(vm);
            refusal(&why, label, kind)
        })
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
                state.book.refund(self.kind, self.count);
            }
        });
    }
}

pub fn refusal(why: &str, label: &str, kind: BudgetKind) -> Error {
    Error::new(Code::BudgetExceeded, format!("{why}; raise it with `ramet vm budget {label} {kind}=LIMIT`"))
}
