//! The results, and how they stand against their targets.

mod compare;
mod plot;
mod table;
mod trace;

use serde::{Deserialize, Serialize};

use crate::stats::{self, Ratio};
use crate::timeline::Step;
pub use compare::Comparison;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub host: String,
    /// If the host is emulated, what it runs on.
    pub emulated_on: Option<String>,
    pub runs: usize,
    pub notes: Vec<String>,
    pub rows: Vec<Row>,
    #[serde(default)]
    pub steps: Vec<Step>,
}

impl Report {
    /// Whether something could not be measured. A missed target is a result, not a failure.
    pub fn has_failures(&self) -> bool {
        self.rows.iter().any(|row| row.verdict == Verdict::Failed)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    /// Absent until the row or its measure says which.
    #[serde(default)]
    table: Option<Table>,
    measure: String,
    unit: Unit,
    ramet: Series,
    against: Option<Series>,
    /// Ramet's median over the other's, so less is better.
    ratio: Option<Ratio>,
    target: Target,
    verdict: Verdict,
}

/// The tables of a report, in the order in which they are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Table {
    /// The targets that are ratios to Firecracker's time.
    Firecracker,
    /// The targets that hold Ramet against itself, or against a limit.
    Ramet,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Unit {
    Milliseconds,
    Mebibytes,
    Percent,
    Count,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    None,
    RatioAtMost(f64),
    Under(f64),
    /// Is not judged on an emulated host.
    UnderOnHardware(f64),
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Verdict {
    Met,
    Missed,
    NotJudged,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Series {
    name: String,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Outcome {
    Measured { median: f64, p99: f64, samples: Vec<f64> },
    Failed { failure: String },
}

impl Series {
    pub fn measured(name: &str, samples: Vec<f64>) -> Self {
        if samples.is_empty() {
            return Self::failed(name, "there were no runs");
        }
        let median = stats::median(&samples);
        let p99 = stats::percentile(&samples, 99.0);
        Self { name: name.to_owned(), outcome: Outcome::Measured { median, p99, samples } }
    }

    /// The index of the one with the least median.
    pub fn least(all: &[Self]) -> Option<usize> {
        let medians =
            all.iter().enumerate().filter_map(|(index, one)| Some((index, stats::median(one.samples()?))));
        medians.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
    }

    pub fn named(&self, name: &str) -> Self {
        Self { name: name.to_owned(), outcome: self.outcome.clone() }
    }

    pub fn failed(name: &str, reason: &str) -> Self {
        Self { name: name.to_owned(), outcome: Outcome::Failed { failure: reason.to_owned() } }
    }

    pub fn failure(&self) -> Option<String> {
        match &self.outcome {
            Outcome::Measured { .. } => None,
            Outcome::Failed { failure } => Some(format!("{} failed: {failure}", self.name)),
        }
    }

    fn samples(&self) -> Option<&[f64]> {
        match &self.outcome {
            Outcome::Measured { samples, .. } => Some(samples),
            Outcome::Failed { .. } => None,
        }
    }
}

impl Row {
    /// Holds the first of `series` against the one at `other`, if that is there.
    pub fn times(measure: impl Into<String>, series: &[Series], other: usize, target: Target) -> Self {
        Self::versus(measure, &series[0], series.get(other), target)
    }

    pub fn versus(
        measure: impl Into<String>,
        ours: &Series,
        theirs: Option<&Series>,
        target: Target,
    ) -> Self {
        Self::new(measure.into(), Unit::Milliseconds, ours.clone(), theirs.cloned(), target)
    }

    /// The first of `series`, against nothing but its target.
    pub fn alone(measure: impl Into<String>, unit: Unit, series: &[Series], target: Target) -> Self {
        Self::new(measure.into(), unit, series[0].clone(), None, target)
    }

    /// For a measure that could not be set up.
    pub fn failed(measure: impl Into<String>, unit: Unit, error: &anyhow::Error, target: Target) -> Self {
        Self::new(measure.into(), unit, Series::failed("Ramet", &format!("{error:#}")), None, target)
    }

    /// Keeps the row out of its measure's table of targets.
    pub fn aside(self) -> Self {
        self.in_table(Table::Other)
    }

    /// Has no effect on a row that has a table already.
    pub fn in_table(self, table: Table) -> Self {
        Self { table: self.table.or(Some(table)), ..self }
    }

    pub fn table(&self) -> Table {
        self.table.unwrap_or(Table::Other)
    }

    fn new(measure: String, unit: Unit, ramet: Series, against: Option<Series>, target: Target) -> Self {
        let theirs = against.as_ref().map(Series::samples);
        let ratio =
            ramet.samples().zip(theirs.flatten()).map(|(ours, theirs)| Ratio::of_medians(ours, theirs));
        let ratio = ratio.filter(Ratio::is_finite);
        let judge = |is_met| if is_met { Verdict::Met } else { Verdict::Missed };
        let verdict = match (ramet.samples().map(stats::median), target) {
            (None, _) => Verdict::Failed,
            _ if theirs == Some(None) => Verdict::Failed,
            (_, Target::None) => Verdict::NotJudged,
            (_, Target::UnderOnHardware(_)) if crate::is_emulated() => Verdict::NotJudged,
            (_, Target::RatioAtMost(limit)) => {
                ratio.map_or(Verdict::NotJudged, |ratio| judge(ratio.value <= limit))
            }
            (Some(median), Target::Under(limit) | Target::UnderOnHardware(limit)) => judge(median < limit),
            (Some(median), Target::AtMost(limit)) => judge(median <= limit),
            (Some(median), Target::AtLeast(limit)) => judge(median >= limit),
        };
        Self { table: None, measure, unit, ramet, against, ratio, target, verdict }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(measure: &str, ours: &[f64], theirs: Series) -> Row {
        Row::times(measure, &[Series::measured("Ramet", ours.into()), theirs], 1, Target::RatioAtMost(0.5))
    }

    fn report() -> Report {
        let peer = || Series::measured("Peer", vec![2000.0; 3]);
        let size = [Series::measured("Ramet", vec![4.25])];
        let rows = vec![
            row("fast", &[500.0; 3], peer()),
            row("a < b", &[900.0, 1100.0, 1200.0], peer()),
            row("hung", &[1.0; 3], Series::failed("Peer", "no answer")),
            Row::alone("size", Unit::Mebibytes, &size, Target::Under(5.0)),
            Row::times("no peer", &size, 1, Target::RatioAtMost(1.0)),
        ];
        Report {
            host: "a host".into(),
            emulated_on: Some("a CPU".into()),
            runs: 3,
            notes: vec![],
            rows,
            steps: vec![],
        }
    }

    #[test]
    fn the_table_gives_each_row_its_figures_and_verdict() {
        let text = report().markdown();
        for line in [
            "| fast | 500 ms (500) | Peer: 2000 ms (2000) | 0.25 (0.25 to 0.25) | ratio ≤ 0.5 | met |",
            "| a < b | 1100 ms (1200) | Peer: 2000 ms (2000) | 0.55 (0.45 to 0.60) | ratio ≤ 0.5 | missed, within noise |",
            "| hung | 1.00 ms (1.00) | Peer: failed |  | ratio ≤ 0.5 | failed |",
            "| size | 4.25 MiB |  |  | < 5 MiB | met |",
            "| no peer | 4.25 ms |  |  | ratio ≤ 1 | not judged |",
            "- Peer failed in \"hung\": no answer",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
        }
        assert!(text.contains("a host, **emulated** on a CPU"));
    }

    #[test]
    fn rows_are_printed_in_their_tables() {
        let peer = || Series::measured("Peer", vec![1.0]);
        let rows = vec![
            row("third", &[1.0], peer()).aside().in_table(Table::Firecracker),
            row("second", &[1.0], peer()).in_table(Table::Ramet),
            row("first", &[1.0], peer()).in_table(Table::Firecracker),
        ];
        let text = Report { rows, ..report() }.markdown();
        let tables: Vec<_> = text.split("| measure |").skip(1).collect();
        assert_eq!(tables.len(), 3);
        assert!(
            tables
                .iter()
                .zip(["| first |", "| second |", "| third |"])
                .all(|(table, row)| table.contains(row))
        );
    }

    #[test]
    fn a_peer_whose_figure_is_zero_gives_no_ratio() {
        assert_eq!(row("lost", &[1.0; 3], Series::measured("Peer", vec![0.0; 3])).ratio, None);
    }

    #[test]
    fn the_plot_has_a_mark_for_each_ratio_and_escapes_its_text() {
        let plot = report().svg();
        assert_eq!(plot.matches("<circle").count(), 2);
        assert!(plot.contains("a &lt; b") && !plot.contains("hung"));
    }

    #[test]
    fn a_report_is_read_back_from_its_json_with_its_failures() {
        let read: Report = serde_json::from_str(&serde_json::to_string(&report()).unwrap()).unwrap();
        assert_eq!(read.markdown(), report().markdown());
        assert!(read.has_failures());
    }
}
