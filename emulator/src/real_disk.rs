//! Keeping the daemon's emulated host from harm when the real disk fills up.
//!
//! Its disk is a sparse file, so it would never know. It is therefore told how much is really free, and
//! lets only that much be used; see `init::free_space`. If a write finds the real disk full all the same,
//! QEMU stands still, since an I/O error would make the file system read-only. It then gets room from a
//! file that was set aside, or else waits for some.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use ramet_protocol::limits::EMULATOR_DISK_RESERVE;
use ramet_protocol::size::MIB;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

use crate::link::{Frame, Link, Message};

const LOOK: Duration = Duration::from_millis(500);
const STEP: u64 = 4 * MIB;

/// A file that holds space on the real disk, to be released when that fills up.
pub struct Reserve(File);

impl Reserve {
    /// On a disk that is full, it gives up enough for the emulated host to start.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let reserve =
            Self(File::options().append(true).create(true).mode(0o600).open(directory.join("reserve"))?);
        if reserve.free_bytes()? < STEP {
            reserve.give_up_a_step()?;
        }
        Ok(reserve)
    }

    /// `monitor` is QEMU's.
    pub fn watch(self, link: Arc<Link>, monitor: UnixStream) -> io::Result<()> {
        let for_link = Arc::new(self);
        let for_monitor = for_link.clone();
        // Two threads, since writes to the link block while QEMU is paused.
        thread::Builder::new().spawn(move || for_link.keep_telling(&link))?;
        thread::Builder::new().spawn(move || for_monitor.keep_continuing(&monitor)).map(drop)
    }

    fn keep_telling(&self, link: &Link) -> io::Result<()> {
        loop {
            let size = EMULATOR_DISK_RESERVE.0;
            if self.0.metadata()?.len() < size && self.free_bytes()? >= 2 * size {
                // A file system that cannot do this has to do without.
                let _ = fallocate(&self.0, FallocateFlags::empty(), 0, size);
            }
            link.send(&Frame::Message(Message::RealFreeBytes(self.free_bytes()?)))?;
            sleep(LOOK);
        }
    }

    /// Nothing but a full disk stops QEMU.
    fn keep_continuing(&self, mut monitor: &UnixStream) -> io::Result<()> {
        monitor.write_all(br#"{"execute": "qmp_capabilities"}"#)?;
        for line in BufReader::new(monitor).lines() {
            if serde_json::from_str::<serde_json::Value>(&line?)?["event"] != "STOP" {
                continue;
            }
            if !self.give_up_a_step()? {
                sleep(LOOK);
            }
            monitor.write_all(br#"{"execute": "cont"}"#)?;
        }
        Ok(())
    }

    /// Releases one step of the reserve. Returns false if none was left.
    fn give_up_a_step(&self) -> io::Result<bool> {
        let length = self.0.metadata()?.len();
        Ok(length > 0 && self.0.set_len(length.saturating_sub(STEP)).is_ok())
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let disk = fstatvfs(&self.0)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}
