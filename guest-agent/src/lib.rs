//! What Ramet runs inside each guest.
//!
//! [`init`] prepares the system and keeps the agent alive. The agent, [`serve`], needs nothing
//! from it but a listening socket, so another init can run it as well.

pub mod identity;
pub mod init;
pub mod listen;
pub mod load;
pub mod process;
pub mod server;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

/// Where this program is found in a guest. It is on every command's `PATH`.
const BIN_DIRECTORY: &str = "/run/ramet/bin";

/// Serves the host until something fails.
pub fn serve(listener: OwnedFd) -> io::Result<()> {
    let mut server = server::Server::new(listener, identity::Guest::open()?, process::Spawner::in_guest());
    if let Some(port) = listen::serial_port()? {
        server.add_serial_port(port)?;
    }
    server.run()
}

/// Writes a line to the console.
pub fn log(message: impl Display) {
    let _ = io::stderr().write_all(format!("ramet-guest: {message}\n").as_bytes());
}

/// Puts the step that failed into an error's text, and keeps its kind.
pub fn cannot<E: Into<io::Error>>(step: impl Display) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {step}: {error}"))
    }
}
