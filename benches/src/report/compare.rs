//! A report beside an earlier one.

use serde::Serialize;

use super::table::factor;
use super::{Report, Row, Unit};
use crate::stats::{self, Ratio};

const HEAD: &str = "| measure | earlier | now | change | beyond noise | earlier ratio | ratio now |\n\
                    |---|---|---|---|---|---|---|";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    earlier_host: String,
    is_same_host: bool,
    changes: Vec<Change>,
}

/// Of Ramet's figure in one row.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Change {
    measure: String,
    unit: Unit,
    earlier: Side,
    now: Side,
    /// The median now over the earlier one.
    change: Option<Ratio>,
    /// Unknown unless both have several runs.
    is_beyond_noise: Option<bool>,
}

/// Has nothing, if its row is absent or failed.
#[derive(Debug, Default, Serialize)]
struct Side {
    median: Option<f64>,
    /// To what the row is held against.
    ratio: Option<f64>,
}

impl Report {
    /// Has a change for each row of this report. Rows of one name are paired in their order.
    pub fn compare(&self, earlier: &Self) -> Comparison {
        let mut unpaired: Vec<&Row> = earlier.rows.iter().collect();
        let change = |row: &Row| {
            let found = unpaired.iter().position(|old| old.measure == row.measure && old.unit == row.unit);
            Change::new(found.map(|index| unpaired.remove(index)), row)
        };
        let earlier_host = earlier.host_with(" emulated");
        let is_same_host = earlier_host == self.host_with(" emulated");
        Comparison { earlier_host, is_same_host, changes: self.rows.iter().map(change).collect() }
    }
}

impl Side {
    fn of(row: &Row) -> Self {
        Self { median: row.ramet.samples().map(stats::median), ratio: row.ratio.map(|ratio| ratio.value) }
    }
}

impl Change {
    fn new(earlier: Option<&Row>, now: &Row) -> Self {
        let samples = now.ramet.samples().zip(earlier.and_then(|row| row.ramet.samples()));
        let change = samples.map(|(now, earlier)| Ratio::of_medians(now, earlier)).filter(Ratio::is_finite);
        Self {
            measure: now.measure.clone(),
            unit: now.unit,
            earlier: earlier.map(Side::of).unwrap_or_default(),
            now: Side::of(now),
            change,
            is_beyond_noise: change
                .and_then(|change| change.interval)
                .map(|[low, high]| !(low..=high).contains(&1.0)),
        }
    }

    fn cells(&self) -> String {
        let median = |side: &Side| side.median.map(|median| self.unit.round(median) + self.unit.suffix());
        let percent = |ratio: f64| format!("{:+.1}%", (ratio - 1.0) * 100.0);
        let change = self.change.map(|change| match change.interval {
            Some([low, high]) => format!("{} ({} to {})", percent(change.value), percent(low), percent(high)),
            None => percent(change.value),
        });
        let noise = match self.is_beyond_noise {
            Some(true) => "yes",
            Some(false) => "no",
            None => "unknown",
        };
        let cells = [
            Some(self.measure.clone()),
            median(&self.earlier),
            median(&self.now),
            change,
            self.change.map(|_| noise.to_owned()),
            self.earlier.ratio.map(factor),
            self.now.ratio.map(factor),
        ];
        format!("| {} |\n", cells.map(Option::unwrap_or_default).join(" | "))
    }
}

impl Comparison {
    pub fn markdown(&self) -> String {
        let mut text = format!(
            "\n### Beside the earlier run\n\nA change is that of Ramet's median (95% confidence interval). It is \
             beyond noise if that interval leaves out zero.\n\n{HEAD}\n"
        );
        text.extend(self.changes.iter().map(Change::cells));
        if !self.is_same_host {
            text += &format!("\n- The earlier run was on another host: {}.\n", self.earlier_host);
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Series, Target};
    use super::*;

    fn report(host: &str, rows: &[(&str, &[f64])]) -> Report {
        let row = |(measure, samples): &(&str, &[f64])| {
            let peer = Series::measured("Peer", vec![200.0; 3]);
            Row::versus(*measure, &Series::measured("Ramet", samples.to_vec()), Some(&peer), Target::None)
        };
        Report { host: host.into(), rows: rows.iter().map(row).collect(), ..Report::default() }
    }

    #[test]
    fn each_row_has_its_change_and_whether_that_is_noise() {
        let earlier =
            report("a", &[("noisy", &[90.0, 100.0, 110.0]), ("fast", &[100.0; 3]), ("once", &[100.0])]);
        let now = [
            ("fast", &[50.0; 3][..]),
            ("noisy", &[99.0, 105.0, 108.0]),
            ("once", &[110.0]),
            ("new", &[20.0]),
        ];
        let text = report("b", &now).compare(&earlier).markdown();
        for line in [
            "| fast | 100 ms | 50.0 ms | -50.0% (-50.0% to -50.0%) | yes | 0.50 | 0.25 |",
            "| noisy | 100 ms | 105 ms | +5.0% (-10.0% to +20.0%) | no | 0.50 | 0.53 |",
            "| once | 100 ms | 110 ms | +10.0% | unknown | 0.50 | 0.55 |",
            "| new |  | 20.0 ms |  |  |  | 0.10 |",
            "- The earlier run was on another host: a.",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
        }
    }

    #[test]
    fn rows_of_one_name_are_paired_in_order() {
        let twice = report("a", &[("same", &[1.0]), ("same", &[5.0])]);
        let changes = twice.compare(&twice).changes;
        assert_eq!(
            changes.iter().map(|change| change.earlier.median).collect::<Vec<_>>(),
            [Some(1.0), Some(5.0)]
        );
    }
}
