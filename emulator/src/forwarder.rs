//! Ways into an emulated host that open and close while it runs.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::{io, thread};

use crate::link::{Link, Listener, Target};

pub struct Forwarder(pub(crate) Arc<Link>);

/// Dropping it frees the listener's address.
pub struct Forwarding(Arc<Listener>);

impl Forwarder {
    /// The stream ends at once if nothing comes to listen at `target`.
    pub fn connect(&self, target: Target) -> io::Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        let link = self.0.clone();
        thread::Builder::new().spawn(move || link.forward(far.into(), target))?;
        Ok(near)
    }

    pub fn forward(&self, listener: Listener, target: Target) -> io::Result<Forwarding> {
        let listener = Arc::new(listener);
        listener.clone().forward(self.0.clone(), target)?;
        Ok(Forwarding(listener))
    }
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        self.0.close();
    }
}
