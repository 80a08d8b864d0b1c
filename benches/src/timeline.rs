//! What happened in each timed step: its parts, the VMM's phases, and its faults and exits.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// Names with their microseconds, one after another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Phases(pub Vec<(String, u64)>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub product: String,
    pub name: String,
    /// Since the benchmarks began.
    pub start_micros: u64,
    /// As the client saw them. Together they are the whole step.
    pub parts: Phases,
    /// `lastStart` and `lastFork`.
    pub vmm_phases: BTreeMap<String, Phases>,
    /// Page faults and exits during the step.
    pub counts: BTreeMap<String, u64>,
}

pub struct Stopwatch {
    pub start: Instant,
    pub laps: Phases,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { start: Instant::now(), laps: Phases::default() }
    }

    /// Names the time since the last lap.
    pub fn lap(&mut self, name: &str) {
        let lap = self.start.elapsed().saturating_sub(self.laps.total());
        self.laps.0.push((name.to_owned(), lap.as_micros() as u64));
    }
}

impl Phases {
    pub fn total(&self) -> Duration {
        Duration::from_micros(self.0.iter().map(|(_, micros)| micros).sum())
    }
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl fmt::Display for Phases {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, micros)| write!(f, " {name}={:.1}", *micros as f64 / 1e3))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {:.1} ms", self.product, self.name, millis(self.parts.total()))?;
        if self.parts.0.len() > 1 {
            write!(f, ":{}", self.parts)?;
        }
        self.counts.iter().try_for_each(|(name, count)| write!(f, ", {count} {name}"))?;
        self.vmm_phases.iter().try_for_each(|(name, phases)| write!(f, "\n      {name}, ms:{phases}"))
    }
}
