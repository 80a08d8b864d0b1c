//! Interleaved runs.

use anyhow::Result;

use crate::report::Series;
use crate::wait;

/// One side of a comparison. After its first failure it has only the reason.
pub struct Entrant<S> {
    name: String,
    state: Result<S, String>,
}

impl<S> Entrant<S> {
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

/// Gives each entrant `runs` trials, in an order that turns round each time, so that a drift in the
/// host's speed favours none. A trial yields `N` figures; for each there is a series per entrant.
pub fn race<S, const N: usize>(
    runs: usize,
    entrants: &mut [Entrant<S>],
    mut trial: impl FnMut(&mut S) -> Result<[f64; N]>,
) -> [Vec<Series>; N] {
    let mut figures = vec![Vec::new(); entrants.len()];
    let mut order: Vec<usize> = (0..entrants.len()).collect();
    for _ in 0..runs {
        order.iter().for_each(|&index| figures[index].extend(entrants[index].step(&mut trial)));
        order.reverse();
    }
    std::array::from_fn(|figure| {
        let series = entrants.iter().zip(&figures).map(|(entrant, trials)| match &entrant.state {
            Ok(_) => Series::measured(&entrant.name, trials.iter().map(|trial| trial[figure]).collect()),
            Err(reason) => Series::failed(&entrant.name, reason),
        });
        series.collect()
    })
}

/// One run of an entrant that has a way of its own to run.
pub type Trial<'a> = Box<dyn FnMut() -> Result<f64> + 'a>;

pub fn trial<'a>(run: impl FnMut() -> Result<f64> + 'a) -> Trial<'a> {
    Box::new(run)
}

pub fn race_trials(runs: usize, entrants: &mut [Entrant<Trial>]) -> Vec<Series> {
    let [series] = race(runs, entrants, |trial| Ok([trial()?]));
    series
}

/// For what is measured once, and of Ramet alone.
pub fn once<const N: usize>(mut trial: impl FnMut() -> Result<[f64; N]>) -> [Vec<Series>; N] {
    race(1, &mut [Entrant::new("Ramet", Ok(()))], |()| trial())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_turns_round_after_each_run() {
        let mut entrants = ["a", "b"].map(|name| Entrant::new(name, Ok(())));
        let mut clock = 0.0;
        let [series] = race(3, &mut entrants, |()| {
            clock += 1.0;
            Ok([clock])
        });
        let expected = [("a", [1.0, 4.0, 5.0]), ("b", [2.0, 3.0, 6.0])];
        assert_eq!(series, expected.map(|(name, samples)| Series::measured(name, samples.into())));
    }

    #[test]
    fn an_entrant_that_fails_once_has_no_figure_and_the_others_go_on() {
        let mut entrants = [Entrant::new("a", Ok(1)), Entrant::new("b", Ok(9))];
        let [series] = race(2, &mut entrants, |lives| {
            *lives -= 1;
            anyhow::ensure!(*lives >= 0, "it hung");
            Ok([1.0])
        });
        assert_eq!(series, [Series::failed("a", "it hung"), Series::measured("b", vec![1.0; 2])]);
    }
}
