//! Interleaved runs.

use anyhow::Result;

use crate::report::Series;
use crate::wait;

/// One side of a comparison. After its first failure it has only the reason.
pub struct Contestant<S> {
    name: String,
    state: Result<S, String>,
}

impl<S> Contestant<S> {
    pub fn new(name: impl Into<String>, state: Result<S>) -> Self {
        Self { name: name.into(), state: state.map_err(|error| format!("{error:#}")) }
    }

    /// Runs a step that may fail it.
    pub fn step<T>(&mut self, step: impl FnOnce(&mut S) -> Result<T>) -> Option<T> {
        let state = self.state.as_mut().ok()?;
        let result = wait::check_interrupt().and_then(|()| step(state));
        result.map_err(|error| self.state = Err(format!("{error:#}"))).ok()
    }
}

/// Gives each contestant `runs` trials, in an order that turns round each time, so that a drift in the
/// host's speed favours none. A trial yields `N` figures; for each there is a series per contestant.
pub fn race<S, const N: usize>(
    runs: usize,
    contestants: &mut [Contestant<S>],
    mut trial: impl FnMut(&mut S) -> Result<[f64; N]>,
) -> [Vec<Series>; N] {
    let mut figures = vec![Vec::new(); contestants.len()];
    let mut order: Vec<usize> = (0..contestants.len()).collect();
    for _ in 0..runs {
        order.iter().for_each(|&index| figures[index].extend(contestants[index].step(&mut trial)));
        order.reverse();
    }
    std::array::from_fn(|figure| {
        let series = contestants.iter().zip(&figures).map(|(contestant, trials)| match &contestant.state {
            Ok(_) => Series::measured(&contestant.name, trials.iter().map(|trial| trial[figure]).collect()),
            Err(reason) => Series::failed(&contestant.name, reason),
        });
        series.collect()
    })
}

/// One run of a contestant that has a way of its own to run.
pub type Trial<'a> = Box<dyn FnMut() -> Result<f64> + 'a>;

pub fn trial<'a>(run: impl FnMut() -> Result<f64> + 'a) -> Trial<'a> {
    Box::new(run)
}

pub fn race_trials(runs: usize, contestants: &mut [Contestant<Trial>]) -> Vec<Series> {
    let [series] = race(runs, contestants, |trial| Ok([trial()?]));
    series
}

/// For what is measured once, and of Ramet alone.
pub fn once<const N: usize>(mut trial: impl FnMut() -> Result<[f64; N]>) -> [Vec<Series>; N] {
    race(1, &mut [Contestant::new("Ramet", Ok(()))], |()| trial())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_turns_round_after_each_run() {
        let mut contestants = ["a", "b"].map(|name| Contestant::new(name, Ok(())));
        let mut clock = 0.0;
        let [series] = race(3, &mut contestants, |()| {
            clock += 1.0;
            Ok([clock])
        });
        let expected = [("a", [1.0, 4.0, 5.0]), ("b", [2.0, 3.0, 6.0])];
        assert_eq!(series, expected.map(|(name, samples)| Series::measured(name, samples.into())));
    }

    #[test]
    fn a_contestant_that_fails_once_has_no_figure_and_the_others_go_on() {
        let mut contestants = [Contestant::new("a", Ok(1)), Contestant::new("b", Ok(9))];
        let [series] = race(2, &mut contestants, |lives| {
            *lives -= 1;
            anyhow::ensure!(*lives >= 0, "it hung");
            Ok([1.0])
        });
        assert_eq!(series, [Series::failed("a", "it hung"), Series::measured("b", vec![1.0; 2])]);
    }
}
