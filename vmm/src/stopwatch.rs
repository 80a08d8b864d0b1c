use std::time::Instant;

use ramet_protocol::vmm::Phase;

/// Times the consecutive phases of a start or a fork.
pub struct Stopwatch {
    last: Instant,
    phases: Vec<Phase>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { last: Instant::now(), phases: Vec::new() }
    }

    /// Ends a phase, and returns its length in microseconds.
    pub fn lap(&mut self, name: &str) -> u64 {
        let last = std::mem::replace(&mut self.last, Instant::now());
        let micros = (self.last - last).as_micros() as u64;
        self.phases.push(Phase { name: name.to_owned(), micros });
        micros
    }

    /// Ends a phase during which the other process timed the phases `inner`. The remaining time is recorded
    /// under the name `rest`.
    pub fn lap_around(&mut self, rest: &str, inner: Vec<Phase>) {
        let timed = inner.iter().fold(0u64, |sum, phase| sum.saturating_add(phase.micros));
        self.lap(rest);
        if let Some(last) = self.phases.last_mut() {
            last.micros = last.micros.saturating_sub(timed);
        }
        self.phases.extend(inner);
    }

    pub fn finish(self) -> Vec<Phase> {
        self.phases
    }
}
