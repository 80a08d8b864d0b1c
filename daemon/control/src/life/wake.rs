//! Reaching a guest, whether or not it is asleep.

use std::sync::Arc;

use ramet_protocol::api::Code;

use crate::budgets::Tab;
use crate::database::VmRecord;
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::history::Recorder;
use crate::turn::Turn;
use crate::verbs::power;
use crate::vmm::Vmm;
use crate::{Daemon, secrets};

impl Daemon {
    /// The VM with this id or name, woken if need be. If it cannot be had, the error begins
    /// "cannot `action` NAME", so pass something like "run a command in".
    ///
    /// This waits for a VM that is starting, rebooting or being ended, but not for a fork or a
    /// snapshot. The commands that are started with it are recorded as the present actor's.
    pub async fn guest(self: &Arc<Self>, vm: &str, action: &str) -> Result<Guest> {
        let (record, mut guest) = self.reach(vm, action).await?;
        let values = secrets::values(self, &record.settings.secrets);
        let values = values.context(format!("cannot {action} {}", record.label()))?;
        guest.mask = self.mask_with(&record, &values);
        guest.recorder = Some(Recorder::new(self, &guest));
        guest.env.extend(values);
        Ok(guest)
    }

    /// As [`Self::guest`], without its secrets, and with no record of its commands.
    pub(crate) async fn reach(self: &Arc<Self>, vm: &str, action: &str) -> Result<(VmRecord, Guest)> {
        if let Some(record) = self.database.vm(vm)?
            && let Some(vmm) = self.process(&record.id)
        {
            vmm.meter
                .tab
                .get()
                .and_then(Tab::overdue)
                .map_or(Ok(()), Err)
                .context(format_args!("cannot {action} {}", record.label()))?;
            // The hold comes first; see `idle::claim`.
            let guest = Guest::new(&record, &vmm, self.slowness());
            if vmm.is_ready() {
                return Ok((record, guest));
            }
        }
        let (vm, action) = (vm.to_owned(), action.to_owned());
        // A burst of requests queues for the turn, and all but the first find the VM running.
        let (record, vmm, _hold, what) = self
            .carry_out(|daemon| async move {
                let mut turn = daemon.turn_for_use(&vm).await?;
                let what = format!("cannot {action} {}", turn.vm.label());
                let vmm = awake(&mut turn).await.context(&what)?;
                let hold = vmm.activity.hold();
                Ok((turn.vm, vmm, hold, what))
            })
            .await?;
        vmm.until_greeted().await.context(what)?;
        let guest = Guest::new(&record, &vmm, self.slowness());
        Ok((record, guest))
    }
}

async fn awake(turn: &mut Turn) -> Result<Arc<Vmm>> {
    power::wake(turn).await?;
    turn.process().ok_or_else(|| {
        let vm = &turn.vm;
        let crash = vm.last_exit.as_ref().filter(|exit| exit.reason == "crashed");
        let why = crash.and_then(|exit| exit.message.as_ref()).map(|why| format!(", as {why}"));
        let advice = format!("start it with `ramet vm start {}`", vm.label());
        Error::new(Code::WrongState, format!("it is {}{}; {advice}", vm.state, why.unwrap_or_default()))
    })
}
