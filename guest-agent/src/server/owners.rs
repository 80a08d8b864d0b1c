//! Finding and ending the processes of an [`Exec::owner`](ramet_protocol::agent::Exec::owner).
//!
//! The cgroups know all of them. A guest without cgroups has only the commands that still run.

use std::io;

use ramet_protocol::limits::MAX_LISTED_OWNERS;

use super::{Machine, Server};

impl<M: Machine> Server<M> {
    pub(super) fn list_owners(&self, after: &str) -> io::Result<Vec<String>> {
        let mut owners = self.spawner.owners()?;
        owners.extend(self.commands.values().filter_map(|command| command.owner().cloned()));
        Ok(owners.into_iter().filter(|owner| owner.as_str() > after).take(MAX_LISTED_OWNERS).collect())
    }

    pub(super) fn end_owned(&mut self, owners: &[String]) -> io::Result<()> {
        for command in self.commands.values_mut() {
            if command.owner().is_some_and(|owner| owners.contains(owner)) {
                command.kill();
            }
        }
        self.spawner.kill_owned(owners)
    }
}
