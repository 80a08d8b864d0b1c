//! Stopping the vCPUs at the launcher's word, even while the main thread is busy with a seal.

use std::fs::File;
use std::io::Read;
use std::sync::{Arc, OnceLock};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};

use super::gate::Closed;
use super::vcpu::Vcpus;

/// Runs on the devices' thread.
pub struct Freezer {
    /// A pipe from the launcher, with one byte for each command: 1 to freeze, and 0 to thaw.
    commands: File,
    /// Set before that thread first runs.
    vcpus: Arc<OnceLock<Arc<Vcpus>>>,
    frozen: Option<Closed>,
}

impl Freezer {
    pub fn new(commands: File, vcpus: Arc<OnceLock<Arc<Vcpus>>>) -> Self {
        Self { commands, vcpus, frozen: None }
    }
}

impl MutEventSubscriber for Freezer {
    fn init(&mut self, ops: &mut EventOps) {
        if let Err(error) = ops.add(Events::new(&self.commands, EventSet::IN)) {
            super::die(format_args!("cannot listen to the launcher: {error}"));
        }
    }

    fn process(&mut self, _: Events, ops: &mut EventOps) {
        let mut bytes = [0; 256];
        match self.commands.read(&mut bytes).map(|count| bytes[..count].last()) {
            Ok(Some(0)) => self.frozen = None,
            Ok(Some(_)) => self.frozen = self.vcpus.get().map(|vcpus| vcpus.stop()),
            // The launcher has ended, and so will this process.
            Ok(None) => drop(ops.remove(Events::empty(&self.commands))),
            Err(_) => {}
        }
    }
}
