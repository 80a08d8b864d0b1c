//! Threads that each repeat a step without rest, and can be paused between two steps.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, RwLock, RwLockWriteGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// With more threads than cores, yielding this often interleaves them far more finely than the
/// scheduler's time slices would.
const STEPS_PER_YIELD: u64 = 8;

#[derive(Default)]
pub struct Workers {
    shared: Arc<Shared>,
    workers: Vec<Worker>,
}

#[derive(Default)]
struct Shared {
    /// Stands for the VMM's gates: a step holds it for reading, and a pause for writing.
    gate: RwLock<()>,
    stop: AtomicBool,
}

struct Worker {
    thread: JoinHandle<()>,
    steps: Arc<AtomicU64>,
}

/// While this lives, no worker is inside a step.
pub type Pause<'a> = RwLockWriteGuard<'a, ()>;

impl Workers {
    /// Starts a worker. They are numbered from 0, in the order of these calls.
    pub fn spawn(&mut self, mut step: impl FnMut() + Send + 'static) {
        let shared = self.shared.clone();
        let steps = Arc::new(AtomicU64::new(0));
        let counter = steps.clone();
        let thread = thread::spawn(move || {
            while !shared.stop.load(Relaxed) {
                // The gate is poisoned if the test has failed during a pause.
                let Ok(inside) = shared.gate.read() else { return };
                step();
                drop(inside);
                if counter.fetch_add(1, Relaxed).is_multiple_of(STEPS_PER_YIELD) {
                    thread::yield_now();
                }
            }
        });
        self.workers.push(Worker { thread, steps });
    }

    pub fn pause(&self) -> Pause<'_> {
        self.shared.gate.write().unwrap()
    }

    pub fn are_paused(&self) -> bool {
        self.shared.gate.try_read().is_err()
    }

    /// Returns once every worker has taken this many more steps.
    pub fn wait_for_all(&self, steps: u64) {
        let goals: Vec<u64> = self.workers.iter().map(|worker| worker.steps.load(Relaxed) + steps).collect();
        for (worker, goal) in self.workers.iter().zip(goals) {
            worker.wait_until(goal);
        }
    }

    /// Returns once the worker with this number has taken this many more steps.
    pub fn wait_for(&self, number: usize, steps: u64) {
        let worker = &self.workers[number];
        worker.wait_until(worker.steps.load(Relaxed) + steps);
    }
}

impl Worker {
    fn wait_until(&self, goal: u64) {
        while self.steps.load(Relaxed) < goal {
            assert!(!self.thread.is_finished(), "a worker has failed; its message is above");
            thread::sleep(Duration::from_micros(50));
        }
    }
}

/// Stops the workers, and fails the test if one of them has panicked.
impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        let failed = self.workers.drain(..).filter_map(|worker| worker.thread.join().err()).count();
        assert!(failed == 0 || thread::panicking(), "a worker has failed; its message is above");
    }
}
