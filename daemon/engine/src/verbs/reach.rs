//! Reaching a guest, whether or not it is asleep.

use std::num::NonZeroU16;
use std::sync::Arc;

use ramet_base::error::{Context, Error, Result};
use ramet_machine::guest::{Guest, Tunnel};
use ramet_protocol::api::{Code, ExitReason};
use ramet_store::VmRecord;

use super::{materialize, power};
use crate::history::Recorder;
use crate::state::Core;
use crate::state::running::RunningVm;
use crate::vm_lock::VmLock;

/// The guest of the VM with this id or name, which is woken if need be. If it cannot be had, the error begins
/// "cannot `action` NAME", so pass something like "run a command in".
///
/// This waits for a VM that is starting, rebooting or being ended, but not for a fork or a snapshot. The commands
/// that are started with it get the VM's secrets, and are recorded as the present actor's.
pub async fn guest(core: &Arc<Core>, vm: &str, action: &str) -> Result<Guest> {
    let (record, vmm, mut guest) = find_awake(core, vm, action).await?;
    let values = core.database.secret_values(&record.settings.secrets);
    let values = values.context(format!("cannot {action} {}", record.label()))?;
    guest.mask = core.journal.mask_with(&record, &values);
    guest.env.extend(values);
    let recorder = Recorder::new(core, &guest, vmm);
    Ok(guest.observed_by(recorder))
}

/// As [`guest`], without its secrets, and with no record of its commands.
pub async fn plain_guest(core: &Arc<Core>, vm: &str, action: &str) -> Result<Guest> {
    Ok(find_awake(core, vm, action).await?.2)
}

/// Connects to a port of a guest, and wakes its VM if need be.
pub async fn connect(core: &Arc<Core>, vm: &str, port: NonZeroU16) -> Result<Tunnel> {
    let guest = plain_guest(core, vm, "connect to").await?;
    let what = format!("cannot connect to {}", guest.label);
    guest.connect(port).await.context(what)
}

async fn find_awake(core: &Arc<Core>, vm: &str, action: &str) -> Result<(VmRecord, Arc<RunningVm>, Guest)> {
    if let Some(record) = core.database.vm(vm)?
        && let Some(vmm) = core.process(&record.id)
    {
        vmm.meter.check_budget().context(format_args!("cannot {action} {}", record.label()))?;
        // The guest's hold comes before the check; see `quiet::claim`.
        let guest = vmm.guest(&record);
        if vmm.is_ready() {
            return Ok((record, vmm, guest));
        }
    }
    let vm = vm.to_owned();
    let action = action.to_owned();
    // A burst of requests queues for the lock, and all but the first find the VM running.
    let (record, vmm, _hold, what) = core
        .spawn(|core| async move {
            materialize::vm(&core, &vm).await?;
            let mut lock = VmLock::acquire(&core, &vm).await?;
            let what = format!("cannot {action} {}", lock.vm.label());
            let vmm = awake(&mut lock).await.context(&what)?;
            let hold = vmm.activity.hold();
            Ok((lock.vm, vmm, hold, what))
        })
        .await?;
    vmm.until_greeted().await.context(what)?;
    let guest = vmm.guest(&record);
    Ok((record, vmm, guest))
}

async fn awake(lock: &mut VmLock) -> Result<Arc<RunningVm>> {
    power::wake(lock).await?;
    lock.process().ok_or_else(|| {
        let vm = &lock.vm;
        let crash = vm.last_exit.as_ref().filter(|exit| exit.reason == ExitReason::Crashed);
        let why = crash.and_then(|exit| exit.message.as_ref()).map(|why| format!(", as {why}"));
        let advice = format!("start it with `ramet vm start {}`", vm.label());
        Error::new(Code::WrongState, format!("it is {}{}; {advice}", vm.state, why.unwrap_or_default()))
    })
}
