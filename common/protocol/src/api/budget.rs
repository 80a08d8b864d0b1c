//! What a VM and its forks may use together, and what they have used.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{VmId, nullable};
use crate::amount::{Money, Span};
use crate::limits::MAX_GRACE_SECONDS;
use crate::size::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub enum BudgetKind {
    Time,
    Cpu,
    Commands,
    Forks,
    Network,
    Cost,
}

/// What it does not name stays as it is, and null takes a limit away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table of limits")]
pub struct ChangeBudget {
    /// How long the VMs may run, added up.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<SpanSchema>))]
    pub time: Option<Option<Span>>,
    /// How much of the host's CPU time they may take.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<SpanSchema>))]
    pub cpu: Option<Option<Span>>,
    /// How many commands may be started in them.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u64>))]
    pub commands: Option<Option<u64>>,
    /// How many forks may be made of them.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u64>))]
    pub forks: Option<Option<u64>>,
    /// Bytes sent and received, together.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<super::SizeSchema>))]
    pub network: Option<Option<Size>>,
    /// Their use at the daemon's rates, and what their guests report.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<MoneySchema>))]
    pub cost: Option<Option<Money>>,
    /// How long they run on at a limit. Default 30 seconds, and at most an hour.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<SpanSchema>))]
    pub grace: Option<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct Budget {
    /// The id of the VM that it was given to, which may have been deleted since. All who share a
    /// budget show the same. Null for a VM that has none.
    pub id: Option<VmId>,
    pub limits: BudgetAmounts,
    pub used: BudgetAmounts,
    /// The part of `used.cost` that guests reported.
    #[cfg_attr(feature = "openapi", schema(value_type = String))]
    pub reported_cost: Money,
    #[cfg_attr(feature = "openapi", schema(value_type = f64))]
    pub grace_seconds: Span,
    /// Which limit is used up, if any is.
    pub reached: Option<BudgetKind>,
    /// When the grace period ends or ended. RFC 3339, in UTC.
    pub suspend_at: Option<String>,
}

/// Null is no limit, or no count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "camelCase")]
pub struct BudgetAmounts {
    #[cfg_attr(feature = "openapi", schema(value_type = Option<f64>))]
    pub time_seconds: Option<Span>,
    #[cfg_attr(feature = "openapi", schema(value_type = Option<f64>))]
    pub cpu_seconds: Option<Span>,
    pub commands: Option<u64>,
    pub forks: Option<u64>,
    pub network_bytes: Option<u64>,
    /// A decimal number.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub cost: Option<Money>,
}

/// A number of seconds, or a time like `90s` or `2h30m`.
#[cfg(feature = "openapi")]
#[derive(Serialize, utoipa::ToSchema)]
#[serde(untagged)]
#[schema(as = Span)]
pub enum SpanSchema {
    Seconds(f64),
    Text(String),
}

/// An amount like `5` or `"0.25"`, kept to nine places.
#[cfg(feature = "openapi")]
#[derive(Serialize, utoipa::ToSchema)]
#[serde(untagged)]
#[schema(as = Money)]
pub enum MoneySchema {
    Number(f64),
    Text(String),
}

impl BudgetKind {
    pub const ALL: [Self; 6] =
        [Self::Time, Self::Cpu, Self::Commands, Self::Forks, Self::Network, Self::Cost];

    /// `amount` is in the kind's own unit: milliseconds, a count, bytes, or billionths.
    pub fn show(self, amount: u64) -> String {
        match self {
            Self::Time | Self::Cpu => Span(amount).to_string(),
            Self::Commands | Self::Forks => amount.to_string(),
            Self::Network => Size(amount).to_string(),
            Self::Cost => Money(amount).to_string(),
        }
    }
}

impl fmt::Display for BudgetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl ChangeBudget {
    /// In the kind's own unit.
    pub fn limit(&self, kind: BudgetKind) -> Option<Option<u64>> {
        match kind {
            BudgetKind::Time => self.time.map(|limit| limit.map(|span| span.0)),
            BudgetKind::Cpu => self.cpu.map(|limit| limit.map(|span| span.0)),
            BudgetKind::Commands => self.commands,
            BudgetKind::Forks => self.forks,
            BudgetKind::Network => self.network.map(|limit| limit.map(|size| size.0)),
            BudgetKind::Cost => self.cost.map(|limit| limit.map(|money| money.0)),
        }
    }

    /// Whether it gives a budget to a VM that has none.
    pub fn sets_anything(&self) -> bool {
        self.grace.is_some() || BudgetKind::ALL.iter().any(|kind| self.limit(*kind).flatten().is_some())
    }

    /// This change, and then a later one.
    pub fn then(self, later: Self) -> Self {
        Self {
            time: later.time.or(self.time),
            cpu: later.cpu.or(self.cpu),
            commands: later.commands.or(self.commands),
            forks: later.forks.or(self.forks),
            network: later.network.or(self.network),
            cost: later.cost.or(self.cost),
            grace: later.grace.or(self.grace),
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let most = Span(MAX_GRACE_SECONDS * 1000);
        match self.grace.filter(|grace| *grace > most) {
            Some(grace) => Err(format!("a grace period is at most {most}, not {grace}")),
            None => Ok(()),
        }
    }
}

/// `KIND=LIMIT`, `KIND=none`, or `none` for every kind; or several, with commas between them.
impl FromStr for ChangeBudget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        fn limit<T: FromStr<Err: ToString>>(text: &str) -> Result<Option<Option<T>>, String> {
            let limit = (text != "none").then(|| text.parse().map_err(|error: T::Err| error.to_string()));
            limit.transpose().map(Some)
        }
        let count = |text| limit(text).map_err(|_| format!("{text:?} is not a count; write one like 100"));
        let mut change = Self::default();
        for part in text.split(',').map(str::trim) {
            match part.split_once('=') {
                None if part == "none" => {
                    change.time = Some(None);
                    change.cpu = Some(None);
                    change.commands = Some(None);
                    change.forks = Some(None);
                    change.network = Some(None);
                    change.cost = Some(None);
                }
                Some(("time", text)) => change.time = limit(text)?,
                Some(("cpu", text)) => change.cpu = limit(text)?,
                Some(("commands", text)) => change.commands = count(text)?,
                Some(("forks", text)) => change.forks = count(text)?,
                Some(("network", text)) => change.network = limit(text)?,
                Some(("cost", text)) => change.cost = limit(text)?,
                Some(("grace", text)) => change.grace = Some(text.parse()?),
                _ => {
                    return Err(
                        "write KIND=LIMIT, where KIND is time, cpu, commands, forks, network, cost or grace"
                            .into(),
                    );
                }
            }
        }
        change.check().map(|()| change)
    }
}

impl BudgetAmounts {
    /// Each is in its kind's own unit.
    pub fn from_fn(amount: impl Fn(BudgetKind) -> Option<u64>) -> Self {
        Self {
            time_seconds: amount(BudgetKind::Time).map(Span),
            cpu_seconds: amount(BudgetKind::Cpu).map(Span),
            commands: amount(BudgetKind::Commands),
            forks: amount(BudgetKind::Forks),
            network_bytes: amount(BudgetKind::Network),
            cost: amount(BudgetKind::Cost).map(Money),
        }
    }

    pub fn get(&self, kind: BudgetKind) -> Option<u64> {
        match kind {
            BudgetKind::Time => self.time_seconds.map(|span| span.0),
            BudgetKind::Cpu => self.cpu_seconds.map(|span| span.0),
            BudgetKind::Commands => self.commands,
            BudgetKind::Forks => self.forks,
            BudgetKind::Network => self.network_bytes,
            BudgetKind::Cost => self.cost.map(|money| money.0),
        }
    }
}

impl Budget {
    /// For people: what each line is about, and the line. There are none without a budget.
    pub fn lines(&self) -> Vec<(String, String)> {
        let Some(id) = &self.id else { return Vec::new() };
        let state = match (self.reached, &self.suspend_at) {
            (Some(kind), Some(time)) => format!("{kind} is used up; suspended from {time}"),
            _ => "within its limits".to_owned(),
        };
        let mut lines = vec![("budget".to_owned(), format!("of {id}: {state}"))];
        for kind in BudgetKind::ALL {
            let limit = self.limits.get(kind).map(|limit| format!(" of {}", kind.show(limit)));
            let used = kind.show(self.used.get(kind).unwrap_or(0));
            lines.push((format!("  {kind}"), used + &limit.unwrap_or_default()));
        }
        lines.push(("  grace".to_owned(), self.grace_seconds.to_string()));
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_json_say_the_same() {
        let words = "time=2h,cpu=30m,commands=100,forks=none,network=1G,cost=5.00,grace=30s";
        let json = r#"{"time": 7200, "cpu": "30m", "commands": 100, "forks": null, "network": "1G",
                       "cost": 5, "grace": 30}"#;
        let change: ChangeBudget = words.parse().unwrap();
        assert_eq!(change, serde_json::from_str(json).unwrap());
        assert_eq!(change, serde_json::from_str(&serde_json::to_string(&change).unwrap()).unwrap());
        let lifted = change.then("none".parse().unwrap());
        assert_eq!(BudgetKind::ALL.map(|kind| lifted.limit(kind)), [Some(None); 6]);
    }

    #[test]
    fn a_wrong_word_is_refused_with_the_right_form() {
        for (text, advice) in [
            ("memory=1G", "KIND is time"),
            ("time", "KIND=LIMIT"),
            ("time=soon", "like 90s"),
            ("forks=-1", "not a count"),
            ("network=fast", "like 512M"),
            ("cost=-5", "not an amount"),
            ("grace=2h", "at most 1h"),
        ] {
            assert!(text.parse::<ChangeBudget>().unwrap_err().contains(advice), "{text}");
        }
    }
}
