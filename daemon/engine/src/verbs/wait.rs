//! Waiting for a VM to stop. This neither wakes it nor keeps it awake.

use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_protocol::api::{AwaitVm, Code, ExitReason, ExitedVm, LastExit, VmId, VmState};

use crate::state::Core;

pub async fn exit(core: &Core, vm: &str, request: AwaitVm) -> Result<ExitedVm> {
    let vm = core.database.require_vm(vm)?;
    let limit = request.timeout_seconds.map_or(Duration::MAX, Duration::from_secs);

    tokio::select! {
        biased;
        exit = stopped(core, &vm.id) => {
            exit.map(|exit| ExitedVm { id: vm.id.clone(), exit_status: exit.reason, message: exit.message })
        }
        () = core.gate.until_finished() => {
            Err(Error::new(Code::ShuttingDown, format!("the daemon shut down before {} stopped", vm.label())))
        }
        () = tokio::time::sleep(limit) => {
            Err(Error::new(Code::WrongState, format!("{} did not stop in {} seconds", vm.label(), limit.as_secs())))
        }
    }
}

async fn stopped(core: &Core, id: &VmId) -> Result<LastExit> {
    let because = |reason| LastExit { reason, message: None };
    loop {
        let ended = core.vm_ended.notified();
        match core.database.vm(id.as_str())? {
            None => return Ok(because(ExitReason::Deleted)),
            Some(vm) if vm.state == VmState::Stopped && !vm.is_due_to_recover() => {
                return Ok(vm.last_exit.unwrap_or(because(ExitReason::Stopped)));
            }
            Some(_) => ended.await,
        }
    }
}
