//! Watches that time never runs backwards, on one CPU or from one to another.

use std::cell::Cell;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::time::{ClockId, clock_gettime};

thread_local! {
    /// Each thread that checks stays on one CPU.
    static LAST_TSC: Cell<u64> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct Clocks {
    /// The latest monotonic time that any thread has seen, in nanoseconds.
    latest: AtomicU64,
}

impl Clocks {
    #[allow(unsafe_code)]
    pub fn check(&self) -> io::Result<()> {
        let earlier = self.latest.load(Ordering::SeqCst);
        let now = clock_gettime(ClockId::Monotonic);
        let now = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
        if now < earlier {
            return Err(io::Error::other(format!("the monotonic clock went back by {} ns", earlier - now)));
        }
        self.latest.fetch_max(now, Ordering::SeqCst);

        // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        match LAST_TSC.replace(ticks) {
            earlier if earlier > ticks => {
                Err(io::Error::other(format!("the TSC went back by {} ticks", earlier - ticks)))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_behind_what_another_thread_saw_is_a_fault() {
        let clocks = Clocks::default();
        clocks.check().unwrap();
        clocks.latest.fetch_add(3_600_000_000_000, Ordering::SeqCst);
        assert!(clocks.check().unwrap_err().to_string().contains("monotonic clock went back"));
    }
}
