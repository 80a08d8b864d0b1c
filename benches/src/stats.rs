//! Percentiles, and a confidence interval for a ratio of medians. No sample may be empty.

use serde::{Deserialize, Serialize};

const RESAMPLES: usize = 2000;

pub fn median(samples: &[f64]) -> f64 {
    let sorted = sorted(samples);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// By nearest rank, so it is always a figure that was seen.
pub fn percentile(samples: &[f64], percent: f64) -> f64 {
    let rank = (samples.len() as f64 * percent / 100.0).ceil() as usize;
    sorted(samples)[rank.clamp(1, samples.len()) - 1]
}

fn sorted(samples: &[f64]) -> Vec<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ratio {
    pub value: f64,
    /// At 95%. A single run gives none.
    pub interval: Option<[f64; 2]>,
}

impl Ratio {
    /// The interval is a percentile bootstrap with a fixed seed: the same samples give the same one.
    pub fn of_medians(above: &[f64], below: &[f64]) -> Self {
        let interval = (above.len().min(below.len()) > 1).then(|| {
            let mut random = Random(1);
            let ratios: Vec<f64> = (0..RESAMPLES)
                .map(|_| median(&random.resample(above)) / median(&random.resample(below)))
                .collect();
            [2.5, 97.5].map(|percent| percentile(&ratios, percent))
        });
        Self { value: median(above) / median(below), interval }
    }

    /// It is not, if figures below the line were zero.
    pub fn is_finite(&self) -> bool {
        self.interval.iter().flatten().chain([&self.value]).all(|value| value.is_finite())
    }
}

/// A linear congruential generator, of which only the high bits are used.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((u128::from(self.0) * bound as u128) >> 64) as usize
    }

    fn resample(&mut self, samples: &[f64]) -> Vec<f64> {
        samples.iter().map(|_| samples[self.below(samples.len())]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(
            [median(&[7.0]), median(&[9.0, 1.0, 2.0]), median(&[9.0, 1.0, 2.0, 4.0])],
            [7.0, 2.0, 3.0]
        );
    }

    #[test]
    fn the_99th_percentile_is_the_worst_of_few_runs_but_not_of_many() {
        assert_eq!(percentile(&[3.0, 9.0, 1.0], 99.0), 9.0);
        assert_eq!(percentile(&(1..=200).map(f64::from).collect::<Vec<_>>(), 99.0), 198.0);
    }

    #[test]
    fn steady_samples_give_an_exact_ratio_and_one_run_gives_no_interval() {
        assert_eq!(Ratio::of_medians(&[1.0; 5], &[4.0; 5]), Ratio { value: 0.25, interval: Some([0.25; 2]) });
        assert_eq!(Ratio::of_medians(&[1.0], &[4.0]), Ratio { value: 0.25, interval: None });
    }

    #[test]
    fn the_interval_holds_the_true_ratio_about_19_times_in_20() {
        let population: Vec<f64> = (100..=200).map(f64::from).collect();
        let mut random = Random(7);
        let mut sample = || random.resample(&population)[..15].to_vec();
        let intervals: Vec<_> =
            (0..60).filter_map(|_| Ratio::of_medians(&sample(), &sample()).interval).collect();
        assert!(intervals.iter().filter(|[low, high]| (*low..=*high).contains(&1.0)).count() >= 54);
        assert!(intervals.iter().all(|[low, high]| high / low < 2.5));
    }
}
