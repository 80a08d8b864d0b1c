//! The log of what a VM's NAT has refused.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Mutex;

use ramet_protocol::limits::MAX_REFUSAL_LOG_BYTES;
use ramet_protocol::net::Refusal;
use ramet_protocol::vmm::REFUSALS_FILE;
use ramet_snapshot::Context;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::{Result, lock};

pub struct RefusalLog {
    ours: UnixDatagram,
    runners: UnixDatagram,
    writing: Mutex<()>,
}

impl RefusalLog {
    pub fn new() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let pair = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
        let (ours, runners) = pair.doing("create a socket pair")?;
        Ok(Self { ours: ours.into(), runners: runners.into(), writing: Mutex::new(()) })
    }

    /// Each message is a [`Refusal`] as JSON.
    pub fn runners_end(&self) -> BorrowedFd<'_> {
        self.runners.as_fd()
    }

    /// Readable while [`RefusalLog::write`] has work.
    pub fn event(&self) -> BorrowedFd<'_> {
        self.ours.as_fd()
    }

    pub fn write(&self, directory: &Path) {
        let _writing = lock(&self.writing);
        let mut message = [0; 4096];
        // A bounded batch, so that other chores are not starved.
        for _ in 0..1024 {
            let Ok(length @ 1..) = self.ours.recv(&mut message) else { return };
            if let Ok(refusal) = serde_json::from_slice(&message[..length]) {
                // A full disk must not stop the guest.
                let _ = append(&directory.join(REFUSALS_FILE), &refusal);
            }
        }
    }
}

fn append(path: &Path, refusal: &Refusal) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(path)?;
    file.write_all((serde_json::to_string(refusal)? + "\n").as_bytes())?;
    if file.metadata()?.len() >= MAX_REFUSAL_LOG_BYTES {
        let all = fs::read(path)?;
        let next = path.with_extension("new");
        let newer = all[all.len() / 2..].splitn(2, |byte| *byte == b'\n').nth(1).unwrap_or_default();
        fs::write(&next, newer).and_then(|()| fs::rename(&next, path))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_a_bounded_log_of_whole_lines_that_ends_with_the_newest() {
        let directory = tempfile::tempdir().unwrap();
        let log = RefusalLog::new().unwrap();
        let protocol = "tcp".to_owned();
        let destination = "10.0.0.1:80".to_owned();
        let reason = "no".repeat(500);
        let mut refusal = Refusal { unix_millis: 0, protocol, destination, name: None, reason, skipped: 0 };
        for _ in 0..600 {
            refusal.unix_millis += 1;
            log.runners.send(&serde_json::to_vec(&refusal).unwrap()).unwrap();
            log.write(directory.path());
        }
        let text = fs::read_to_string(directory.path().join(REFUSALS_FILE)).unwrap();
        let lines: Vec<Refusal> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!((text.len() as u64) < MAX_REFUSAL_LOG_BYTES && lines.len() > 100);
        assert_eq!(lines.last(), Some(&refusal));
    }
}
