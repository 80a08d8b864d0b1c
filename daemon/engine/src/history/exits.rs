//! What follows the end of a command, or of the connection that watched it.

use std::sync::Arc;

use ramet_journal::history::CommandEnd;
use ramet_protocol::agent::Exited;
use ramet_protocol::api::{EventKind, ExitReason, VmId, VmState};

use crate::checkpoint::triggers::after_command;
use crate::state::Core;

/// Records a command's exit and takes the checkpoint that is due after it, or waits for another caller that
/// does. False if that checkpoint could not be taken.
pub async fn command_exited(
    core: &Arc<Core>,
    vm: &VmId,
    id: &str,
    exited: Exited,
    took_ms: Option<u64>,
) -> bool {
    let _lock = core.locks.commands.exclusive(&(vm.clone(), id.to_owned())).await;
    match core.journal.end_command(vm.as_str(), id, CommandEnd::Exited(exited, took_ms)) {
        Some(actor) => actor.scope(after_command(core, vm)).await,
        None => true,
    }
}

/// Leaves a command whose connection has ended to its VM's follower, or records it as lost if the VM has
/// ended too.
pub fn stop_watching(core: &Core, vm: &VmId) {
    match (core.process(vm), core.database.vm(vm.as_str())) {
        (Some(vmm), _) => vmm.watches.dropped.notify_one(),
        // Its start may have been recorded after the VM's end.
        (None, Ok(None)) => core.journal.lose_commands_at(EventKind::Deleted, vm.as_str()),
        (None, Ok(Some(record))) if record.state == VmState::Stopped => {
            let crashed = record.last_exit.is_some_and(|exit| exit.reason == ExitReason::Crashed);
            core.journal
                .lose_commands_at(if crashed { EventKind::Crashed } else { EventKind::Killed }, vm.as_str());
        }
        (None, _) => {}
    }
}
