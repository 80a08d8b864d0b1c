//! The daemon: the record of VMs and snapshots, their lifecycle, and the HTTP API.

mod daemon;
pub mod error;
pub mod guest;
pub mod home;
pub mod http;
pub mod listen;
pub mod process;

use std::io;

pub use daemon::Daemon;

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // The kernel fills a request of up to 256 bytes whole.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
