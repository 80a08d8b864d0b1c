//! The report as Markdown.

use std::fmt;

use super::{Outcome, Report, Row, Series, Table, Target, Unit, Verdict};

const HEAD: &str = "| measure | Ramet | against | ratio | target | result |\n|---|---|---|---|---|---|";
const TABLES: [(Table, &str); 3] = [
    (Table::Firecracker, "Against Firecracker"),
    (Table::Ramet, "Ramet's own costs"),
    (Table::Other, "Other measures"),
];

impl Report {
    pub fn markdown(&self) -> String {
        let mut text = format!(
            "Host: {}. Runs: {}. A figure is the median (99th percentile); a ratio is Ramet's median over \
             the other's (95% confidence interval), so less is better.\n",
            self.host_with(" **emulated**"),
            self.runs
        );
        for (table, title) in TABLES {
            let rows = self.rows.iter().filter(|row| row.table() == table);
            let rows: String = rows.map(|row| row.cells() + "\n").collect();
            if !rows.is_empty() {
                text += &format!("\n### {title}\n\n{HEAD}\n{rows}");
            }
        }
        let caveat =
            self.emulated_on.as_ref().map(|_| "Emulated times say nothing about hardware.".to_owned());
        let failures = self.rows.iter().flat_map(Row::failures);
        let notes = caveat.into_iter().chain(self.notes.iter().cloned()).chain(failures);
        let notes: String = notes.map(|note| format!("- {note}\n")).collect();
        if notes.is_empty() { text } else { format!("{text}\n{notes}") }
    }

    pub(super) fn host_with(&self, emulated: &str) -> String {
        match &self.emulated_on {
            Some(real) => format!("{},{emulated} on {real}", self.host),
            None => self.host.clone(),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cells())?;
        self.failures().try_for_each(|failure| write!(f, "\n{failure}"))
    }
}

impl Row {
    fn cells(&self) -> String {
        let against = self.against.as_ref().map(|series| format!("{}: {}", series.name, self.figure(series)));
        let ratio = self.ratio.map(|ratio| match ratio.interval {
            Some([low, high]) => format!("{} ({} to {})", factor(ratio.value), factor(low), factor(high)),
            None => factor(ratio.value),
        });
        let cells = [
            self.measure.clone(),
            self.figure(&self.ramet),
            against.unwrap_or_default(),
            ratio.unwrap_or_default(),
            self.goal(),
            self.result().to_owned(),
        ];
        format!("| {} |", cells.join(" | "))
    }

    fn figure(&self, series: &Series) -> String {
        let Outcome::Measured { median, p99, samples } = &series.outcome else { return "failed".to_owned() };
        let tail = if samples.len() > 1 { format!(" ({})", self.unit.round(*p99)) } else { String::new() };
        format!("{}{}{tail}", self.unit.round(*median), self.unit.suffix())
    }

    fn goal(&self) -> String {
        let unit = self.unit.suffix();
        match self.target {
            Target::None => String::new(),
            Target::RatioAtMost(limit) => format!("ratio ≤ {}", (limit * 100.0).round() / 100.0),
            Target::Under(limit) => format!("< {limit}{unit}"),
            Target::UnderOnHardware(limit) => format!("< {limit}{unit} on hardware"),
            Target::AtMost(limit) => format!("≤ {limit}{unit}"),
            Target::AtLeast(limit) => format!("≥ {limit}{unit}"),
        }
    }

    fn result(&self) -> &'static str {
        let is_close = match (self.target, self.ratio.and_then(|ratio| ratio.interval)) {
            (Target::RatioAtMost(limit), Some([low, high])) => (low..high).contains(&limit),
            _ => false,
        };
        match self.verdict {
            Verdict::Met if is_close => "met, within noise",
            Verdict::Met => "met",
            Verdict::Missed if is_close => "missed, within noise",
            Verdict::Missed => "missed",
            Verdict::NotJudged if self.target == Target::None => "",
            Verdict::NotJudged => "not judged",
            Verdict::Failed => "failed",
        }
    }

    fn failures(&self) -> impl Iterator<Item = String> {
        [&self.ramet].into_iter().chain(&self.against).filter_map(|series| match &series.outcome {
            Outcome::Failed { failure } => {
                Some(format!("{} failed in {:?}: {failure}", series.name, self.measure))
            }
            Outcome::Measured { .. } => None,
        })
    }
}

impl Unit {
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Milliseconds => " ms",
            Self::Mebibytes => " MiB",
            Self::Percent => "%",
            Self::Count => "",
        }
    }

    pub(super) fn round(self, value: f64) -> String {
        let decimals = match value.abs() {
            _ if self == Self::Count => 0,
            ..10.0 => 2,
            ..100.0 => 1,
            _ => 0,
        };
        format!("{value:.decimals$}")
    }
}

pub(super) fn factor(ratio: f64) -> String {
    if ratio < 0.1 { format!("{ratio:.3}") } else { format!("{ratio:.2}") }
}
