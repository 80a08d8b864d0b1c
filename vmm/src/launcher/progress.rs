//! Telling a request that is slow from one that is stuck.
//!
//! A thread that copies, or waits for a disk that works, keeps using a little CPU time. One that is
//! stopped, deadlocked or waiting for a dead disk uses none.

use std::fs;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

use ramet_snapshot::FLUSH_THREAD;

use super::process::awaited_runner;

#[derive(Default)]
pub struct Progress {
    /// How often the VM's lock has been taken, and by which thread last.
    lock_count: AtomicU64,
    holder: AtomicI32,
}

impl Progress {
    /// Records that the calling thread has just taken the VM lock.
    pub fn note_lock_taken(&self) {
        self.lock_count.fetch_add(1, Relaxed);
        self.holder.store(rustix::thread::gettid().as_raw_pid(), Relaxed);
    }

    pub fn lock_count(&self) -> u64 {
        self.lock_count.load(Relaxed)
    }

    /// A number that keeps changing while the lock's holder, or a thread that it may be waiting for, does any
    /// work.
    pub fn of_holder(&self) -> u64 {
        let own = cpu_micros(
            std::process::id().cast_signed(),
            self.holder.load(Relaxed),
            &["upkeep", FLUSH_THREAD],
        );
        let runner =
            awaited_runner().map_or(0, |pid| cpu_micros(pid.as_raw_pid(), pid.as_raw_pid(), &["disk"]));
        self.lock_count() + own + runner
    }
}

/// The CPU time of some of a process's threads: one by its id, and others by their names.
fn cpu_micros(process: i32, id: i32, names: &[&str]) -> u64 {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let read = |thread: &fs::DirEntry, file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
    threads
        .filter(|thread| {
            thread.file_name() == *id.to_string() || names.contains(&read(thread, "comm").trim_end())
        })
        .filter_map(|thread| read(&thread, "schedstat").split(' ').next()?.parse::<u64>().ok())
        .map(|nanos| nanos / 1000)
        .sum()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn only_the_work_of_the_holder_is_progress() {
        let progress = &Progress::default();
        let (orders, inbox) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                progress.note_lock_taken();
                inbox.iter().for_each(drop);
            });
            // This thread works all along, and the holder comes to rest.
            let mut resting = 0;
            while resting == 0 || (0..200).any(|_| progress.of_holder() != resting) {
                resting = progress.of_holder();
            }
            while progress.of_holder() == resting {
                orders.send(()).unwrap();
            }
            drop(orders);
        });
    }
}
