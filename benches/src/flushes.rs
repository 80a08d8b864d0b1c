//! Counts, from outside a program, the flushes that it makes one after another.
//!
//! A seccomp filter hands each flush of the program and its descendants to a thread here, which holds
//! it for a while. Flushes that are made together are then held together, and one that waits for
//! another begins only after that one's hold. None of this needs root.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const FLUSHES: [libc::c_long; 4] = [libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_syncfs, libc::SYS_sync];

#[derive(Clone)]
pub struct FlushCounter {
    hold: Duration,
    /// Absent while nothing is counted. A flush then passes at once.
    holds: Arc<Mutex<Option<Vec<Range<Instant>>>>>,
}

impl FlushCounter {
    /// Runs `start` on a thread that has the filter, which each thread and process that it starts inherits.
    pub fn watch<T: Send>(hold: Duration, start: impl FnOnce() -> Result<T> + Send) -> Result<(Self, T)> {
        let counter = Self { hold, holds: Arc::default() };
        let (sender, receiver) = std::sync::mpsc::channel();
        let supervisor = counter.clone();
        thread::Builder::new()
            .spawn(move || receiver.recv().map(|listener| supervisor.supervise(&listener)))?;
        let filtered = move || {
            sender.send(install_filter().context("cannot watch flushes with seccomp")?)?;
            start()
        };
        let started =
            thread::scope(|scope| scope.spawn(filtered).join()).ok().context("a thread panicked")??;
        Ok((counter, started))
    }

    /// The most flushes that began and ended during `action` with no two at the same time.
    pub fn in_a_row<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<(usize, T)> {
        *self.holds() = Some(Vec::new());
        let result = action();
        let end = Instant::now();
        let mut holds = self.holds().take().unwrap_or_default();
        holds.retain(|hold| hold.end <= end);
        Ok((longest_chain(holds), result?))
    }

    /// Ends when the last process with the filter has.
    fn supervise(&self, listener: &OwnedFd) {
        let mut held: VecDeque<(Instant, u64)> = VecDeque::new();
        loop {
            let left = held.front().map(|(end, _)| end.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let mut polled = [PollFd::new(listener, PollFlags::IN)];
            // After an interruption there are no events.
            let _ = poll(&mut polled, timeout.as_ref());
            if polled[0].revents().contains(PollFlags::HUP) {
                return;
            }
            if polled[0].revents().contains(PollFlags::IN)
                && let Some(id) = receive(listener)
            {
                let start = Instant::now();
                match self.holds().as_mut() {
                    Some(holds) => {
                        holds.push(start..start + self.hold);
                        held.push_back((start + self.hold, id));
                    }
                    None => release(listener, id),
                }
            }
            while let Some(&(_, id)) = held.front().filter(|(end, _)| *end <= Instant::now()) {
                release(listener, id);
                held.pop_front();
            }
        }
    }

    fn holds(&self) -> MutexGuard<'_, Option<Vec<Range<Instant>>>> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The most spans of which no two overlap. Always taking the one that ends first finds that many.
fn longest_chain<T: Copy + Ord>(mut spans: Vec<Range<T>>) -> usize {
    spans.sort_by_key(|span| span.end);
    spans.dedup_by(|next, last| next.start < last.end);
    spans.len()
}

/// On this thread alone. Returns the descriptor from which its flushes are read.
fn install_filter() -> io::Result<OwnedFd> {
    let instruction = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program =
        vec![instruction(BPF_LD | BPF_W | BPF_ABS, mem::offset_of!(libc::seccomp_data, nr) as u32, 0)];
    for call in FLUSHES {
        program.push(instruction(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1));
        program.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0));
    }
    program.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: the kernel only reads the program, which outlives the call.
    match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const filter) }
    {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        listener => Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) }),
    }
}

/// The id of the next flush, unless a signal has interrupted that meanwhile.
fn receive(listener: &OwnedFd) -> Option<u64> {
    // SAFETY: it consists of integers.
    let mut notice: libc::seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: this request writes one `seccomp_notif`.
    let result =
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) };
    (result == 0).then_some(notice.id)
}

/// Lets the flush go ahead. It fails only if the caller no longer waits.
fn release(listener: &OwnedFd, id: u64) {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    let mut reply = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
    // SAFETY: this request reads one `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut reply) };
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn flushes_that_overlap_count_once() {
        assert_eq!(longest_chain::<u32>(vec![]), 0);
        assert_eq!(longest_chain(vec![2..12, 0..10, 1..11]), 1);
        assert_eq!(longest_chain(vec![0..10, 5..15, 10..20, 16..26, 21..31]), 3);
    }

    #[test]
    fn the_flushes_of_a_process_and_its_children_are_counted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-ec", "read go; sync $0; sync -d $0; sync $0"]).arg(file.path()).stdin(Stdio::piped());
        let (counter, mut child) =
            FlushCounter::watch(Duration::from_millis(5), || Ok(shell.spawn()?)).unwrap();
        let counted = counter.in_a_row(|| {
            child.stdin.take().unwrap().write_all(b"\n")?;
            Ok(child.wait()?.success())
        });
        assert_eq!(counted.unwrap(), (3, true));
    }
}
