//! What Ramet runs inside each guest.
//!
//! [`init`] prepares the system. It then keeps the agent, [`agent::serve`], alive itself, or leaves that to
//! the image's [`systemd`].

pub mod agent;
pub mod budget;
pub mod call_client;
mod disk;
mod durable;
pub mod generation;
pub mod identity;
pub mod init;
pub mod lent;
pub mod listen;
pub mod load;
mod overwrite;
pub mod process;
pub mod server;
pub mod sftp;
pub mod systemd;
pub mod wake_requests;

use std::fmt::Display;
use std::io::{self, Write};

/// Holds all that Ramet keeps in a guest. It is in memory.
pub const RUN_DIRECTORY: &str = "/run/ramet";
/// Where this program is found in a guest. It is on every command's `PATH`.
const BIN_DIRECTORY: &str = "/run/ramet/bin";

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Writes a line to the console.
pub fn log(message: impl Display) {
    let _ = io::stderr().write_all(format!("ramet-guest: {message}\n").as_bytes());
}

fn random() -> u64 {
    let mut bytes = [0; 8];
    // With this flag it neither waits nor fails.
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::INSECURE);
    u64::from_le_bytes(bytes)
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}

/// Puts the step that failed into an error's text, and keeps its kind.
pub fn cannot<E: Into<io::Error>>(step: impl Display) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {step}: {error}"))
    }
}
