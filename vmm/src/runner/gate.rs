//! Holding threads still.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::lock;

/// Threads work only inside the gate, and none enters while it is closed.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<Counts>, Condvar)>);

#[derive(Default)]
struct Counts {
    inside: usize,
    closers: usize,
}

pub struct Inside<'a>(&'a Gate);

/// Proof that no thread is inside. The gate opens when the last of these is dropped.
pub struct Closed(Gate);

impl Gate {
    pub fn enter(&self) -> Inside<'_> {
        self.wait_until(|counts| counts.closers == 0).inside += 1;
        Inside(self)
    }

    /// `hurry` makes the threads that are inside leave.
    pub fn close(&self, hurry: impl FnOnce()) -> Closed {
        lock(&self.0.0).closers += 1;
        hurry();
        drop(self.wait_until(|counts| counts.inside == 0));
        Closed(self.clone())
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.0.0).closers > 0
    }

    fn wait_until(&self, ready: impl Fn(&Counts) -> bool) -> MutexGuard<'_, Counts> {
        self.0.1.wait_while(lock(&self.0.0), |counts| !ready(counts)).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        let (counts, changed) = &*self.0.0;
        let awaited = {
            let mut counts = lock(counts);
            counts.inside -= 1;
            counts.inside == 0 && counts.closers > 0
        };
        if awaited {
            changed.notify_all();
        }
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        let (counts, changed) = &*self.0.0;
        lock(counts).closers -= 1;
        changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use super::*;

    #[test]
    fn no_thread_works_until_the_last_closer_lets_go() {
        let gate = Gate::default();
        let steps = AtomicU64::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..100_000 {
                    let _inside = gate.enter();
                    steps.fetch_add(1, SeqCst);
                    steps.fetch_add(1, SeqCst);
                }
            });
            for _ in 0..200 {
                let (first, _second) = (gate.close(|| ()), gate.close(|| ()));
                let before = steps.load(SeqCst);
                drop(first);
                std::thread::yield_now();
                assert_eq!((steps.load(SeqCst), before % 2), (before, 0));
            }
        });
    }
}
