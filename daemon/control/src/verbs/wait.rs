//! Waiting for a VM to stop. This neither wakes it nor keeps it awake.

use std::time::Duration;

use ramet_protocol::api::{AwaitVm, Code, ExitedVm, LastExit, VmId, VmState};

use crate::Daemon;
use crate::error::{Error, Result};

pub async fn exit(daemon: &Daemon, vm: &str, request: AwaitVm) -> Result<ExitedVm> {
    let vm = daemon.vm(vm)?;
    let limit = request.timeout_seconds.map_or(Duration::MAX, Duration::from_secs);
    let mut finished = daemon.finished.subscribe();
    tokio::select! {
        biased;
        exit = stopped(daemon, &vm.id) => {
            exit.map(|exit| ExitedVm { id: vm.id.clone(), exit_status: exit.reason, message: exit.message })
        }
        _ = finished.wait_for(|finished| *finished) => {
            Err(Error::new(Code::ShuttingDown, format!("the daemon shut down before {} stopped", vm.label())))
        }
        () = tokio::time::sleep(limit) => {
            Err(Error::new(Code::WrongState, format!("{} did not stop in {} seconds", vm.label(), limit.as_secs())))
        }
    }
}

async fn stopped(daemon: &Daemon, id: &VmId) -> Result<LastExit> {
    let because = |reason: &str| LastExit { reason: reason.to_owned(), message: None };
    loop {
        let ended = daemon.vm_ended.notified();
        match daemon.database.vm(id.as_str())? {
            None => return Ok(because("deleted")),
            Some(vm)
                if vm.state == VmState::Stopped
                    && !(vm.interrupted && vm.settings.life.checkpoints.recover) =>
            {
                return Ok(vm.last_exit.unwrap_or(because("stopped")));
            }
            Some(_) => ended.await,
        }
    }
}
