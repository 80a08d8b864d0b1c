//! Sets up the agent in a real guest.

use std::io;
use std::os::fd::OwnedFd;

use crate::{identity, listen, process, server};

/// Serves the host until something fails.
pub fn serve(listener: OwnedFd) -> io::Result<()> {
    let mut server = server::Server::new(listener, identity::Guest::open()?, process::Spawner::in_guest());
    if let Some(port) = listen::serial_port()? {
        server.add_serial_port(port)?;
    }
    server.run()
}
