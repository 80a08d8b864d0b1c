//! The one state machine: what each verb does to a VM in each state.
//!
//! Snapshot, fork, rollback and delete are not here, because they work in every state.

use ramet_protocol::api::VmState::{self, Running, Stopped, Suspended};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Start,
    /// `start --discard-memory`.
    StartFromDisk,
    Suspend,
    Stop,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Boot,
    Resume,
    Suspend,
    ShutDown,
    CutPower,
    DiscardMemory,
}

impl Verb {
    /// As in "cannot ... build-7".
    pub fn word(self) -> &'static str {
        match self {
            Self::Start | Self::StartFromDisk => "start",
            Self::Suspend => "suspend",
            Self::Stop => "stop",
            Self::Kill => "kill",
        }
    }
}

/// The steps that carry out a verb, or why it makes no sense. A verb that has already taken effect
/// has no steps.
pub fn plan(verb: Verb, state: VmState) -> Result<&'static [Step], &'static str> {
    Ok(match (verb, state) {
        (Verb::Start | Verb::StartFromDisk, Running) => &[],
        (Verb::Start, Suspended) => &[Step::Resume],
        (Verb::Start, Stopped) | (Verb::StartFromDisk, Suspended | Stopped) => &[Step::Boot],

        (Verb::Suspend, Running) => &[Step::Suspend],
        (Verb::Suspend, Suspended) => &[],
        (Verb::Suspend, Stopped) => return Err("it is stopped, so it has no memory to save; start it first"),

        (Verb::Stop, Running) => &[Step::ShutDown],
        // Its memory may hold writes that have not reached its disk.
        (Verb::Stop, Suspended) => &[Step::Resume, Step::ShutDown],

        (Verb::Kill, Running) => &[Step::CutPower],
        (Verb::Kill, Suspended) => &[Step::DiscardMemory],
        (Verb::Stop | Verb::Kill, Stopped) => &[],
    })
}

/// The state of a VM that has no process. Its folder decides, however the process ended.
pub fn at_rest(has_memory: bool) -> VmState {
    if has_memory { Suspended } else { Stopped }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOALS: [(Verb, VmState); 5] = [
        (Verb::Start, Running),
        (Verb::StartFromDisk, Running),
        (Verb::Suspend, Suspended),
        (Verb::Stop, Stopped),
        (Verb::Kill, Stopped),
    ];

    fn after(state: VmState, step: &Step) -> VmState {
        match (state, step) {
            (Suspended | Stopped, Step::Boot) | (Suspended, Step::Resume) => Running,
            (Running, Step::Suspend) => Suspended,
            (Running, Step::ShutDown | Step::CutPower) | (Suspended, Step::DiscardMemory) => Stopped,
            _ => panic!("{step:?} is impossible for a VM that is {state}"),
        }
    }

    #[test]
    fn every_verb_reaches_its_state_except_a_suspend_of_a_stopped_vm() {
        for (verb, goal) in GOALS {
            for state in [Running, Suspended, Stopped] {
                let reached = plan(verb, state).ok().map(|steps| steps.iter().fold(state, after));
                assert_eq!(reached, ((verb, state) != (Verb::Suspend, Stopped)).then_some(goal), "{verb:?}");
            }
        }
    }

    #[test]
    fn a_verb_that_has_taken_effect_does_nothing() {
        for (verb, goal) in GOALS {
            assert_eq!(plan(verb, goal), Ok(&[][..]), "{verb:?}");
        }
    }

    #[test]
    fn saved_memory_is_dropped_only_on_request() {
        for verb in [Verb::Start, Verb::Stop] {
            assert_eq!(plan(verb, Suspended).unwrap()[0], Step::Resume);
        }
    }
}
