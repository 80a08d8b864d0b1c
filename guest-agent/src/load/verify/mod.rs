//! A load that notices when a pause, a fork or a restore has changed anything under it.
//!
//! Each vCPU has a thread that holds known values in its registers, and one that rewrites and verifies
//! memory and watches the clocks. One more thread does the same with a file, past the page cache.

mod clock;
mod disk;
mod memory;
mod pattern;
mod registers;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub use registers::held_components;

const POLL: Duration = Duration::from_millis(20);
/// Lets commands go first.
const NICENESS: i32 = 10;

#[derive(Default)]
struct Shared {
    /// How often [`Verifier::verify`] has been called.
    calls: AtomicU64,
    first_fault: OnceLock<String>,
}

#[derive(Default)]
pub struct Verifier {
    shared: Arc<Shared>,
    /// For each thread, the number of calls when its last whole pass began.
    progress: Vec<Arc<AtomicU64>>,
}

impl Verifier {
    pub fn start() -> io::Result<Self> {
        let mut verifier = Self::default();
        let allowed = sched_getaffinity(None)?;
        let clocks = Arc::new(clock::Clocks::default());
        for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)) {
            let mut registers = registers::Registers::new(cpu as u64);
            verifier.spawn(Some(cpu), move |_| registers.pass())?;
            let mut memory = memory::Memory::new(cpu as u64);
            let clocks = clocks.clone();
            verifier.spawn(Some(cpu), move |calls| memory.pass(calls, || clocks.check()))?;
        }
        let mut disk = disk::Disk::new()?;
        verifier.spawn(None, move |_| disk.pass())?;
        Ok(verifier)
    }

    /// Waits until each thread has verified all that it holds. Returns how often this has been called,
    /// which tells the host whose memory this is, and from when.
    pub fn verify(&self) -> io::Result<u64> {
        let calls = self.shared.calls.fetch_add(1, Ordering::SeqCst) + 1;
        loop {
            if let Some(fault) = self.shared.first_fault.get() {
                return Err(io::Error::other(fault.clone()));
            }
            if self.progress.iter().all(|seen| seen.load(Ordering::SeqCst) == calls) {
                return Ok(calls);
            }
            thread::sleep(POLL);
        }
    }

    /// Repeats `pass` until it finds a fault. It gets the number of calls so far.
    fn spawn(
        &mut self,
        cpu: Option<usize>,
        mut pass: impl FnMut(u64) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let shared = self.shared.clone();
        let progress = Arc::new(AtomicU64::new(0));
        self.progress.push(progress.clone());
        let mut work = move |shared: &Shared| -> io::Result<()> {
            rustix::process::nice(NICENESS)?;
            if let Some(cpu) = cpu {
                let mut only = CpuSet::new();
                only.set(cpu);
                sched_setaffinity(None, &only)?;
            }
            loop {
                let calls = shared.calls.load(Ordering::SeqCst);
                pass(calls)?;
                progress.store(calls, Ordering::SeqCst);
            }
        };
        thread::Builder::new().spawn(move || {
            if let Err(fault) = work(&shared) {
                let place = cpu.map(|cpu| format!("on CPU {cpu}, ")).unwrap_or_default();
                let _ = shared.first_fault.set(format!("{place}{fault}"));
            }
        })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_fails_that_call_and_every_later_one() {
        let mut verifier = Verifier::default();
        let pass = |calls| if calls < 3 { Ok(()) } else { Err(io::Error::other("it broke")) };
        verifier.spawn(None, pass).unwrap();
        let answers = [(); 4].map(|()| verifier.verify().map_err(|fault| fault.to_string()));
        assert_eq!(answers, [Ok(1), Ok(2), Err("it broke".into()), Err("it broke".into())]);
    }
}
