//! The arithmetic of one budget: its limits, its use, and whether it is used up. No I/O, and no clock.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use ramet_base::clock::rfc3339;
use ramet_base::config::Rates;
use ramet_protocol::amount::{Money, Span};
use ramet_protocol::api::{Budget, BudgetAmounts, BudgetKind, ChangeBudget, VmId};
use ramet_protocol::limits::{DEFAULT_GRACE_SECONDS, MAX_GRACE_SECONDS};
use ramet_protocol::size::GIB;
use serde::{Deserialize, Serialize};

const HOUR_MILLIS: u128 = 3_600_000;
/// Cost is added up in this many parts of a billionth, in which no charge needs rounding.
const PARTS: u128 = HOUR_MILLIS * GIB as u128;

/// What one process has used since it was last charged.
#[derive(Clone, Copy, Debug, Default)]
pub struct Consumption {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub running_millis: u64,
    pub cpu_millis: u64,
    pub network_bytes: u64,
}

/// Stored as JSON, so a new field needs a default. Amounts are in each kind's own unit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Ledger {
    limits: BTreeMap<BudgetKind, u64>,
    grace_millis: Option<u64>,
    used: BTreeMap<BudgetKind, u64>,
    /// The fraction of cost that is too small for `used`, in units of `1 / PARTS`.
    parts: u64,
    reported: u64,
    /// The counted limits (commands and forks) that were reached, and then asked for once more.
    overasked: BTreeSet<BudgetKind>,
    /// In Unix milliseconds.
    reached_at: Option<u64>,
    /// The VMs whose history says that it was reached.
    pub told: HashSet<VmId>,
    /// How far each process has been charged, by its VM's folder. Stored with the use, so that the next
    /// daemon charges exactly the rest.
    pub marks: BTreeMap<String, Mark>,
}

/// What goes with a VM to another host.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    pub id: VmId,
    limits: BTreeMap<BudgetKind, u64>,
    grace_millis: Option<u64>,
    used: BTreeMap<BudgetKind, u64>,
    reported: u64,
}

/// How far a running process has been charged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub vm: VmId,
    pub pid: u32,
    pub unix_millis: u64,
    /// Nothing until the first reading of a process that is older than its budget.
    pub reading: Option<Reading>,
    /// Whether the guest is paused because its budget is used up and it could not be suspended.
    pub paused: bool,
}

/// A runner's counters. A guest that reboots has a new runner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reading {
    pub runner: u32,
    pub cpu_millis: u64,
    pub network_bytes: u64,
    /// What the runners before it have moved.
    #[serde(default)]
    pub earlier_bytes: u64,
}

/// A budget is used up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reached {
    pub kind: BudgetKind,
    pub limit: u64,
    pub grace_millis: u64,
    /// In Unix milliseconds.
    pub deadline: u64,
}

impl Mark {
    /// Returns the CPU time and the bytes that are new. Readings may arrive out of order.
    pub fn advance(&mut self, now: Reading) -> (u64, u64) {
        let (before, unread) = match self.reading {
            None => (now, 0),
            Some(before) if before.runner == now.runner => (before, 0),
            // The last runner has moved more since its last reading.
            Some(before) => {
                let read = before.earlier_bytes.saturating_add(before.network_bytes);
                (Reading::default(), now.earlier_bytes.saturating_sub(read))
            }
        };
        let cpu_millis = now.cpu_millis.max(before.cpu_millis);
        let network_bytes = now.network_bytes.max(before.network_bytes);
        self.reading = Some(Reading { cpu_millis, network_bytes, ..now });
        (cpu_millis - before.cpu_millis, (network_bytes - before.network_bytes).saturating_add(unread))
    }
}

impl Ledger {
    pub fn change(&mut self, change: &ChangeBudget) {
        for kind in BudgetKind::ALL {
            match change.limit(kind) {
                Some(Some(limit)) => self.limits.insert(kind, limit),
                Some(None) => self.limits.remove(&kind),
                None => None,
            };
        }
        self.grace_millis = change.grace.map(|grace| grace.0).or(self.grace_millis);
    }

    pub fn statement(&self, id: &VmId) -> Statement {
        let Self { limits, grace_millis, used, reported, .. } = self.clone();
        Statement { id: id.clone(), limits, grace_millis, used, reported }
    }

    /// Merges another host's statement. Use never goes down. The local limits stay, unless `with_limits` is
    /// set.
    pub fn take_in(&mut self, theirs: &Statement, with_limits: bool) {
        for (kind, used) in &theirs.used {
            self.used.insert(*kind, self.used(*kind).max(*used));
        }
        self.reported = self.reported.max(theirs.reported);
        if with_limits {
            self.limits = theirs.limits.clone();
            self.grace_millis = theirs.grace_millis.map(|grace| grace.min(MAX_GRACE_SECONDS * 1000));
        }
    }

    pub fn limit(&self, kind: BudgetKind) -> Option<u64> {
        self.limits.get(&kind).copied()
    }

    pub fn used(&self, kind: BudgetKind) -> u64 {
        self.used.get(&kind).copied().unwrap_or(0)
    }

    pub fn left(&self, kind: BudgetKind) -> Option<u64> {
        self.limit(kind).map(|limit| limit.saturating_sub(self.used(kind)))
    }

    pub fn add(&mut self, kind: BudgetKind, amount: u64) {
        self.used.insert(kind, self.used(kind).saturating_add(amount));
    }

    pub fn refund(&mut self, kind: BudgetKind, amount: u64) {
        self.used.insert(kind, self.used(kind).saturating_sub(amount));
    }

    pub fn charge(&mut self, used: Consumption, rates: &Rates) {
        self.add(BudgetKind::Time, used.running_millis);
        self.add(BudgetKind::Cpu, used.cpu_millis);
        self.add(BudgetKind::Network, used.network_bytes);
        let products = [
            [rates.vcpu_hour.0, used.running_millis, u64::from(used.cpus) * GIB],
            [rates.memory_gib_hour.0, used.running_millis, used.memory_bytes],
            [rates.cpu_hour.0, used.cpu_millis, GIB],
            [rates.network_gib.0, used.network_bytes, HOUR_MILLIS as u64],
        ];
        let product = |factors: [u64; 3]| factors.into_iter().map(u128::from).fold(1, u128::saturating_mul);
        let parts = products.into_iter().map(product).fold(self.parts.into(), u128::saturating_add);
        self.add(BudgetKind::Cost, (parts / PARTS).try_into().unwrap_or(u64::MAX));
        self.parts = (parts % PARTS) as u64;
    }

    pub fn spend(&mut self, amount: Money) {
        self.add(BudgetKind::Cost, amount.0);
        self.reported = self.reported.saturating_add(amount.0);
    }

    /// Records a request beyond a counted limit. The last allowed command or fork does not use a budget up;
    /// asking for one more does.
    pub fn overask(&mut self, kind: BudgetKind) {
        self.overasked.insert(kind);
    }

    /// How many more bytes it allows, or can pay for.
    pub fn network_left(&self, rates: &Rates) -> Option<u64> {
        let paid_for = self.left(BudgetKind::Cost).filter(|_| rates.network_gib.0 > 0).map(|left| {
            let bytes = (u128::from(left) * u128::from(GIB)).div_ceil(rates.network_gib.0.into());
            bytes.try_into().unwrap_or(u64::MAX)
        });
        self.left(BudgetKind::Network).into_iter().chain(paid_for).min()
    }

    /// Starts or ends the grace period. Call it after each change.
    pub fn settle(&mut self, now: u64) {
        self.overasked = self.overasked.iter().copied().filter(|kind| self.left(*kind) == Some(0)).collect();
        self.reached_at = self.used_up().map(|_| self.reached_at.unwrap_or(now));
        if self.reached_at.is_none() {
            self.told.clear();
        }
    }

    fn used_up(&self) -> Option<(BudgetKind, u64)> {
        self.limits.iter().map(|(kind, limit)| (*kind, *limit)).find(|(kind, limit)| match kind {
            BudgetKind::Commands | BudgetKind::Forks => {
                self.used(*kind) > *limit || self.overasked.contains(kind)
            }
            _ => self.used(*kind) >= *limit,
        })
    }

    fn grace_millis(&self) -> u64 {
        self.grace_millis.unwrap_or(DEFAULT_GRACE_SECONDS * 1000)
    }

    pub fn reached(&self) -> Option<Reached> {
        let (kind, limit) = self.used_up()?;
        let grace_millis = self.grace_millis();
        Some(Reached { kind, limit, grace_millis, deadline: self.reached_at?.saturating_add(grace_millis) })
    }

    pub fn describe(&self, id: &VmId) -> Budget {
        let reached = self.reached();
        Budget {
            id: Some(id.clone()),
            limits: BudgetAmounts::from_fn(|kind| self.limit(kind)),
            used: BudgetAmounts::from_fn(|kind| Some(self.used(kind))),
            reported_cost: Money(self.reported),
            grace_seconds: Span(self.grace_millis()),
            reached: reached.map(|reached| reached.kind),
            suspend_at: reached.map(|reached| reached.suspend_at()),
        }
    }
}

impl Reached {
    fn suspend_at(&self) -> String {
        rfc3339(Duration::from_millis(self.deadline))
    }

    /// For the guest.
    pub fn warning(&self) -> String {
        format!("this VM is suspended at {}, as {}", self.suspend_at(), self.reason())
    }

    pub fn reason(&self) -> String {
        format!("its {} budget of {} is used up", self.kind, self.kind.show(self.limit))
    }
}
