//! Drives the release programs as a user does. `make` builds them.
//!
//! Every wait has a time-out, and whatever a test starts ends when its value is dropped.

mod api;
pub mod crash;
mod guest;
mod home;
pub mod host;
mod job;
mod random;
pub mod saved_state;
mod small_disk;
mod vm;
mod vmm;
pub mod web;
pub mod world;

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use api::{Pending, id_of, ids_of};
pub use guest::{Count, Mark};
pub use home::{Home, shared};
pub use job::{Ended, Job};
pub use random::Random;
pub use small_disk::SmallDisk;
pub use vm::Vm;
pub use vmm::{Socket, Vmm};

pub const MIB: u64 = 1 << 20;
/// How long any one step may take. It tells a hang from a busy emulated host, and no more.
pub const PATIENCE: Duration = Duration::from_secs(400);

/// A file of the checkout.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Where the programs and `guest/` are: `$RAMET_TEST_PROGRAMS`, or else where `make` leaves them.
pub fn programs() -> PathBuf {
    let chosen = std::env::var_os("RAMET_TEST_PROGRAMS").map(PathBuf::from);
    let directory = chosen.unwrap_or_else(|| source("target/x86_64-unknown-linux-gnu/release"));
    assert!(directory.join("guest/initrd").exists(), "{} is not built; run make", directory.display());
    directory
}

pub fn guest_file(name: &str) -> PathBuf {
    programs().join("guest").join(name)
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let (deadline, mut interval) = (Instant::now() + PATIENCE, Duration::from_millis(5));
    while !is_so() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(interval);
        interval = (interval * 2).min(Duration::from_millis(500));
    }
}
