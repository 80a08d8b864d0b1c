//! Drives the release programs as a user does. `make` builds them.
//!
//! Every wait has a time-out, and whatever a test starts ends when its value is dropped.

mod api;
pub mod crash;
mod guest;
mod home;
pub mod host;
mod job;
mod paths;
mod random;
pub mod saved_state;
mod small_disk;
mod vm;
mod vmm;
mod wait;
pub mod web;
pub mod world;

pub use api::{Pending, id_of, ids_of};
pub use guest::{Count, Mark};
pub use home::{Home, shared};
pub use job::{Ended, Job};
pub use paths::{guest_file, programs, source, text};
pub use random::Random;
pub use small_disk::SmallDisk;
pub use vm::Vm;
pub use vmm::{Socket, Vmm};
pub use wait::{TIMEOUT, wait_until};

pub const MIB: u64 = 1 << 20;
