//! How much of the host's memory a VM holds, and the two ways to keep that down: freezing its vCPUs, and
//! paging it out.

use std::sync::Arc;
use std::time::Duration;

use ramet_base::error::{Error, Result};
use ramet_base::locked;
use ramet_base::proc::ProcessMemory;
use ramet_protocol::api::Code;
use ramet_protocol::limits::GUEST_FLUSH_SECONDS;
use ramet_protocol::vmm::{COPIED_IN_BYTES, RAM_LAYER_BYTES, Status, WAITS_FOR_SPACE};
use serde::de::IgnoredAny;
use tokio::time::{sleep, timeout};

use super::Vmm;
use super::request::poll_interval;

const FREEZE_RETRY: Duration = Duration::from_secs(1);
/// Checking whether the host holds a guest up sends no request, so it is done this many times more often than
/// a VMM is polled.
const HOLD_CHECKS_PER_POLL: u32 = 5;

/// From the VMM's last status.
#[derive(Clone, Copy, Default)]
pub(super) struct LastStatus {
    runner_pid: Option<u32>,
    ram_layer_bytes: u64,
    copied_in_bytes: u64,
    waits_for_space: bool,
}

impl Vmm {
    pub(super) fn note_status(&self, status: &Status) {
        let count = |name| status.counters.get(name).copied().unwrap_or(0);
        *locked(&self.last_status) = LastStatus {
            runner_pid: status.runner_pid,
            ram_layer_bytes: count(RAM_LAYER_BYTES),
            copied_in_bytes: count(COPIED_IN_BYTES),
            waits_for_space: count(WAITS_FOR_SPACE) > 0,
        };
        // If the VMM is not in the wanted state, as when the last daemon left it frozen, send the order
        // again.
        self.frozen.send_if_modified(|wanted| *wanted != status.frozen);
    }

    /// As of the last time that its counters were read.
    pub fn waits_for_space(&self) -> bool {
        locked(&self.last_status).waits_for_space
    }

    /// Read from the kernel, so a busy VMM does not delay it. `None` if the runner's pid is not known, as
    /// just after a reboot.
    pub fn memory(&self) -> Option<ProcessMemory> {
        let runner = locked(&self.last_status).runner_pid?;
        self.process.runner_memory(runner)
    }

    /// What is in RAM and in no file, as the VM's own part and the part that forks may share. A save
    /// writes about this much. Read the counters first.
    pub fn unsaved_bytes(&self) -> (u64, u64) {
        let memory = self.memory().unwrap_or_default();
        let last_status = *locked(&self.last_status);
        (
            memory.private.saturating_sub(last_status.copied_in_bytes),
            last_status.ram_layer_bytes.max(memory.shared),
        )
    }

    /// Returns once the host can reclaim the guest's memory.
    pub async fn page_out(&self) -> Result<()> {
        self.post::<IgnoredAny>("/page-out", ()).await.map(drop)
    }

    /// Returns at once. A background task sends the order to the VMM.
    pub fn set_frozen(&self, frozen: bool) {
        self.frozen.send_if_modified(|wanted| std::mem::replace(wanted, frozen) != frozen);
    }

    pub fn is_frozen(&self) -> bool {
        *self.frozen.borrow()
    }

    /// Returns when the guest may run again, or after as long as a flush may take.
    pub async fn until_thawed(&self) {
        let mut frozen = self.frozen.subscribe();
        let thawed = timeout(self.scale.seconds(GUEST_FLUSH_SECONDS), frozen.wait_for(|frozen| !frozen));
        tokio::select! {
            _ = self.gone() => {}
            _ = self.unless_overtaken(async { drop(thawed.await) }) => {}
        }
    }

    /// Returns why, once the host keeps the guest from running or from writing.
    pub(crate) async fn until_held_up(&self) -> Error {
        loop {
            if self.waits_for_space() {
                let message = "its guest's writes wait for room on the host's disk; free some space";
                return Error::new(Code::NoSpace, message);
            }
            if self.is_frozen() || self.meter.is_paused_by_budget() {
                let message = "its guest was paused for lack of memory or budget; try again later";
                return Error::new(Code::WrongState, message);
            }
            sleep(poll_interval() / HOLD_CHECKS_PER_POLL).await;
        }
    }

    /// Runs `work`. If the host kept the guest from running or writing at any time meanwhile, also returns
    /// why.
    pub(crate) async fn noting_holds<T>(&self, work: impl Future<Output = T>) -> (T, Option<Error>) {
        let mut work = Box::pin(work);
        let hold = tokio::select! {
            done = &mut work => return (done, None),
            hold = self.until_held_up() => hold,
        };
        (work.await, Some(hold))
    }

    /// Sends each change of `wanted` to the VMM, and retries until it is accepted. Returns when the process
    /// ends.
    pub(super) async fn forward_freezes(self: Arc<Self>, mut wanted: tokio::sync::watch::Receiver<bool>) {
        let forward = async {
            while wanted.changed().await.is_ok() {
                let route = if *wanted.borrow_and_update() { "/freeze" } else { "/thaw" };
                let sent = self.exchange::<IgnoredAny>("POST", route, &());
                if !matches!(timeout(self.answer_timeout(), sent).await, Ok(Ok(_))) {
                    sleep(FREEZE_RETRY).await;
                    wanted.mark_changed();
                }
            }
        };
        tokio::select! {
            _ = self.gone() => {}
            () = forward => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use ramet_access::Access;
    use ramet_base::config::Config;
    use ramet_base::home::Home;
    use ramet_base::host::Host;
    use ramet_store::Database;
    use tokio::time::Instant;

    use super::*;
    use crate::kvm::Kvm;
    use crate::machines::Machines;

    const SECOND: Duration = Duration::from_secs(1);

    /// This process stands for the VMM.
    fn vmm(home: &tempfile::TempDir) -> Arc<Vmm> {
        let access = Access::new(Arc::new(Database::open(home.path()).unwrap()));
        let home = Home::at(home.path()).unwrap();
        let host = Host::default();
        let config = Config::default();
        let kvm = Arc::new(Kvm::new(home.clone(), &host, &config, None));
        Machines::new(kvm, access, &host, &config).attach(std::process::id(), home.vm_paths("vm")).unwrap()
    }

    async fn freeze_for(vmm: &Vmm, time: Duration) {
        vmm.set_frozen(true);
        sleep(time).await;
        vmm.set_frozen(false);
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_for_a_thaw_ends_with_the_thaw_or_after_as_long_as_a_flush() {
        let home = tempfile::tempdir().unwrap();
        let vmm = vmm(&home);
        for (frozen, waited) in [(3, 3), (10 * GUEST_FLUSH_SECONDS, GUEST_FLUSH_SECONDS)] {
            let began = Instant::now();
            let wait = async {
                vmm.until_thawed().await;
                began.elapsed().as_secs()
            };
            assert_eq!(tokio::join!(biased; freeze_for(&vmm, Duration::from_secs(frozen)), wait).1, waited);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_the_host_held_up_for_a_while_is_not_blamed_for_being_late() {
        let home = tempfile::tempdir().unwrap();
        let vmm = vmm(&home);
        assert!(vmm.noting_holds(sleep(SECOND)).await.1.is_none());
        let (_, hold) = vmm.noting_holds(freeze_for(&vmm, SECOND)).await;
        assert_eq!(hold.unwrap().code, Code::WrongState);
    }
}
