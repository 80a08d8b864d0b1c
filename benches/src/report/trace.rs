//! The report's steps in Chrome's trace event format, which Perfetto opens.
//!
//! Each product is a process. A step is a slice that holds its parts, and the VMM's phases are on tracks
//! below it. The VMM reports only how long each phase took, so they are laid end to end from the step's
//! start.

use serde_json::{Value, json};

use super::Report;
use crate::timeline::{Phases, Step};

/// Above every process's number, since a viewer takes a thread with that number for the process.
const FIRST_TID: usize = 100;

#[derive(Default)]
struct Trace<'a> {
    events: Vec<Value>,
    products: Vec<&'a str>,
    tracks: Vec<Track<'a>>,
}

struct Track<'a> {
    pid: usize,
    name: &'a str,
    /// When its last slice ends.
    free_from: u64,
}

impl Report {
    pub fn trace(&self) -> String {
        let mut steps: Vec<_> = self.steps.iter().collect();
        steps.sort_by_key(|step| step.start_micros);
        let mut trace = Trace::default();
        steps.into_iter().for_each(|step| trace.add(step));
        json!({"traceEvents": trace.events, "otherData": {"host": self.host_with(" emulated")}}).to_string()
    }
}

impl<'a> Trace<'a> {
    fn add(&mut self, step: &'a Step) {
        let pid = self.process(&step.product);
        let start = step.start_micros;
        let length = step.parts.total().as_micros() as u64;
        let tid = self.track(pid, "steps", start, &step.parts);
        self.events.push(
            json!({"ph": "X", "pid": pid, "tid": tid, "name": step.name, "ts": start, "dur": length, "args": step.counts}),
        );
        self.add_phases(pid, tid, start, &step.parts);
        for (name, phases) in &step.vmm_phases {
            let tid = self.track(pid, name, start, phases);
            self.add_phases(pid, tid, start, phases);
        }
        for (name, count) in &step.counts {
            for (time, value) in [(start, *count), (start + length, 0)] {
                self.events
                    .push(json!({"ph": "C", "pid": pid, "name": name, "ts": time, "args": {"count": value}}));
            }
        }
    }

    fn add_phases(&mut self, pid: usize, tid: usize, mut start: u64, phases: &Phases) {
        for (name, micros) in &phases.0 {
            self.events
                .push(json!({"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": start, "dur": micros}));
            start += micros;
        }
    }

    fn process(&mut self, product: &'a str) -> usize {
        if let Some(index) = self.products.iter().position(|known| *known == product) {
            return index + 1;
        }
        self.products.push(product);
        let pid = self.products.len();
        self.events.push(json!({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": product}}));
        pid
    }

    /// Slices on one track may nest but not overlap, so steps that ran at once get a track each.
    fn track(&mut self, pid: usize, name: &'a str, start: u64, phases: &Phases) -> usize {
        let free_from = start + phases.total().as_micros() as u64;
        let is_free = |track: &Track| track.pid == pid && track.name == name && track.free_from <= start;
        if let Some(index) = self.tracks.iter().position(is_free) {
            self.tracks[index].free_from = free_from;
            return FIRST_TID + index;
        }
        let tid = FIRST_TID + self.tracks.len();
        self.tracks.push(Track { pid, name, free_from });
        self.events
            .push(json!({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}));
        tid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(start_micros: u64) -> Step {
        let phases =
            |phases: &[(&str, u64)]| Phases(phases.iter().map(|&(name, time)| (name.into(), time)).collect());
        Step {
            product: "Ramet".into(),
            name: "resume".into(),
            start_micros,
            parts: phases(&[("reply", 30), ("command", 20)]),
            vmm_phases: [("lastStart".into(), phases(&[("spawn", 5), ("mapMemory", 7)]))].into(),
            counts: [("minorFaults".into(), 9)].into(),
        }
    }

    /// One field of each event with this name.
    fn fields(steps: Vec<Step>, name: &str, field: &str) -> Vec<Value> {
        let trace: Value = serde_json::from_str(&Report { steps, ..Report::default() }.trace()).unwrap();
        let events = trace["traceEvents"].as_array().unwrap().iter();
        events.filter(|event| event["name"] == name).map(|event| event[field].clone()).collect()
    }

    #[test]
    fn a_step_has_its_parts_phases_and_counts_in_order() {
        let field = |name, field| fields(vec![step(1000)], name, field);
        assert_eq!(field("resume", "dur"), [50]);
        assert_eq!(field("command", "ts"), [1030]);
        assert_eq!(field("mapMemory", "ts"), [1005]);
        assert_eq!(field("minorFaults", "args"), [json!({"count": 9}), json!({"count": 0})]);
    }

    #[test]
    fn only_steps_that_overlap_are_on_different_tracks() {
        let tracks = fields(vec![step(200), step(0), step(10)], "resume", "tid");
        assert!(tracks[0] != tracks[1] && tracks[0] == tracks[2]);
    }
}
