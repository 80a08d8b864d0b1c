//! What a simulated VMM keeps in a VM's folder. The folders are in the real format, so the engine can copy,
//! export and check them. A guest's memory is saved in the place of the devices' state.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use ramet_base::clock::since_epoch;
use ramet_protocol::vmm::{EXIT_FILE, End, Exit};
use ramet_snapshot::{Capture, Folder, Result, Runs, SavedMemory, Stack};
use ramet_transfer::sample;

use crate::guest::GuestMemory;

/// Makes the folder of a VM that is suspended, with an empty guest.
pub(crate) fn create(dir: &Path) {
    sample::store(dir, Stack::zeros(sample::PAGES));
}

/// Nothing if the folder holds no memory.
pub(crate) fn read_memory(dir: &Path) -> Result<Option<GuestMemory>> {
    let saved = Folder::open(dir)?.load()?.memory;
    Ok(saved.map(|saved| serde_json::from_slice(&saved.state).unwrap_or_default()))
}

/// Stores the disk of `from` in `to`, which may be the same folder. Without `memory`, the result is what a VM
/// leaves if it ends without being suspended.
pub(crate) fn store(from: &Path, to: &Path, memory: Option<&GuestMemory>) -> Result<()> {
    let capture = Folder::open(from)?.load_without_memory()?;
    let memory = memory.map(|memory| SavedMemory {
        stack: Stack::zeros(capture.machine.memory_pages),
        state: serde_json::to_vec(memory).expect("a guest's memory is plain data").into(),
        working_set: Runs::default(),
        untrusted: false,
    });
    let folder = if to.exists() { Folder::open(to)? } else { Folder::create(to)? };
    folder.save(&folder.hold_all(&Capture { memory, ..capture })?)?;
    folder.prune([])
}

/// The file's time is that of the simulated clock, since a budget is charged up to it.
pub(crate) fn write_exit(dir: &Path, exit: Exit) -> io::Result<()> {
    let mut file = File::create(dir.join(EXIT_FILE))?;
    file.write_all(&serde_json::to_vec(&End { exit, network_bytes: None })?)?;
    file.set_modified(SystemTime::UNIX_EPOCH + since_epoch())
}

pub(crate) fn remove_exit(dir: &Path) {
    // A new folder has none.
    let _ = fs::remove_file(dir.join(EXIT_FILE));
}
