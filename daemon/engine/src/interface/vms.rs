//! VMs: their lifecycle, their settings, and what can be read of them.

use std::num::NonZeroU16;

use futures_util::future::join_all;
use ramet_base::blocking;
use ramet_base::error::{Context, Result};
use ramet_protocol::api::{
    AwaitVm, Budget, ChangeBudget, ChangeLife, ChangePolicy, ChangeVm, ExitedVm, ForkVm, Forks, Policy, Port,
    PortList, Publish, ResizeVm, RollbackVm, SignalVm, SignaledVm, Spec, StartVm, Vm, VmId, VmList, VmState,
};
use ramet_protocol::net::Refusal;
use ramet_store::{Attempt, VmRecord, Wanted};

use super::Engine;
use crate::describe;
use crate::lifecycle::Verb;
use crate::specs::Readiness;
use crate::state::gate::Priority;
use crate::verbs::create::{self, CreateOptions};
use crate::verbs::power::{self, Outcome};
use crate::verbs::settings::change_life;
use crate::verbs::{budget, change, delete, fork, network, rollback, signal, start, wait};
use crate::vm_lock::VmLock;

impl Engine {
    /// Builds what the spec lacks, and returns when a command can run in the new VM.
    pub async fn create_vm(&self, spec: Box<Spec>, options: CreateOptions) -> Result<Vm> {
        self.run(|core| create::vm(core, spec, options)).await
    }

    /// Makes running copies of a VM in any state, all or none.
    pub async fn fork(&self, vm: &str, request: ForkVm, attempt: Attempt) -> Result<Forks> {
        let vm = vm.to_owned();
        self.run(|core| fork::fork(core, vm, request, attempt)).await
    }

    /// Boots or resumes a VM. One that another host has handed over is first taken from the bucket.
    ///
    /// A shutdown that has begun refuses it even in a [`Self::batch`], so make it the first change there.
    pub async fn start_vm(&self, vm: &str, request: StartVm, readiness: Readiness) -> Result<Vm> {
        start::start(&self.core, vm.to_owned(), request, readiness).await
    }

    /// Saves a VM's memory, and ends its process.
    pub async fn suspend(&self, vm: &str) -> Result<Outcome> {
        let vm = vm.to_owned();
        self.run(|core| power::end(core, vm, Verb::Suspend, None)).await
    }

    /// As [`Self::suspend`], and changes the VM's life before any other verb can have it.
    pub async fn suspend_and_change_life(&self, vm: &str, change: ChangeLife) -> Result<Outcome> {
        let vm = vm.to_owned();
        self.run(|core| power::end(core, vm, Verb::Suspend, Some(change))).await
    }

    /// Has the guest shut down, and cuts its power if it does not in time.
    pub async fn stop(&self, vm: &str) -> Result<Outcome> {
        let vm = vm.to_owned();
        self.run(|core| power::end(core, vm, Verb::Stop, None)).await
    }

    /// Cuts a VM's power, ahead of the verbs that wait for it.
    pub async fn kill(&self, vm: &str) -> Result<Outcome> {
        let vm = vm.to_owned();
        self.run_as(Priority::Urgent, |core| power::end(core, vm, Verb::Kill, None)).await
    }

    /// Goes ahead as a kill does. With `forget`, the VM is not rebuilt even if it asked to be.
    pub async fn delete_vm(&self, vm: &str, forget: bool) -> Result<VmId> {
        let vm = vm.to_owned();
        self.run_as(Priority::Urgent, |core| delete::vm(core, vm, forget)).await
    }

    /// Puts a snapshot in a VM's place, and keeps the state that it replaces as a checkpoint.
    pub async fn roll_back(&self, vm: &str, request: RollbackVm) -> Result<Vm> {
        let vm = vm.to_owned();
        self.run(|core| rollback::rollback(core, vm, request)).await
    }

    /// Changes a VM's life, labels or alarm.
    pub async fn change_vm(&self, vm: &str, request: ChangeVm) -> Result<Vm> {
        let vm = vm.to_owned();
        self.run(|core| change::change(core, vm, request)).await
    }

    /// As [`Self::change_vm`], but a change that changes nothing has no event.
    pub async fn change_life(&self, vm: &str, change: ChangeLife) -> Result<()> {
        let vm = vm.to_owned();
        self.run(|core| async move { change_life(&mut VmLock::acquire(&core, &vm).await?, &change).await })
            .await
    }

    /// Grows a VM's disk, or changes a stopped VM's memory and vCPUs.
    pub async fn resize(&self, vm: &str, request: ResizeVm) -> Result<Vm> {
        let vm = vm.to_owned();
        self.run(|core| change::resize(core, vm, request)).await
    }

    /// Returns once the VMs that the budget had put to sleep run again, or wait only for room.
    pub async fn change_budget(&self, vm: &str, change: ChangeBudget) -> Result<Budget> {
        let vm = vm.to_owned();
        self.run(|core| budget::change(core, vm, change)).await
    }

    /// Returns once the new network policy is in force.
    pub async fn change_policy(&self, vm: &str, change: ChangePolicy) -> Result<Policy> {
        let vm = vm.to_owned();
        self.run(|core| network::change_policy(core, vm, change)).await
    }

    /// Has a port of the host lead to one of the guest's.
    pub async fn publish(&self, vm: &str, request: Publish) -> Result<Port> {
        let vm = vm.to_owned();
        self.run(|core| network::publish(core, vm, request)).await
    }

    /// Returns the ports that stay published.
    pub async fn unpublish(&self, vm: &str, port: u16) -> Result<PortList> {
        let vm = vm.to_owned();
        self.run(|core| network::unpublish(core, vm, port)).await
    }

    /// Answers a guest's `ramet-guest wait`, and wakes its VM.
    pub async fn signal(&self, vm: &str, request: SignalVm, attempt: Attempt) -> Result<SignaledVm> {
        let vm = vm.to_owned();
        self.run(|core| signal::send(core, vm, request, attempt)).await
    }

    /// Waits for a VM to stop. This neither wakes it nor keeps it awake.
    pub async fn wait_for_exit(&self, vm: &str, request: AwaitVm) -> Result<ExitedVm> {
        wait::exit(&self.core, vm, request).await
    }

    /// The error says what became of one that is gone. Like every method below, this wakes and rebuilds nothing.
    pub fn vm_record(&self, vm: &str) -> Result<VmRecord> {
        self.core.database.require_vm(vm)
    }

    /// As [`Self::vm_record`], for a caller to whom a missing VM is no error.
    pub fn find_vm_record(&self, vm: &str) -> Result<Option<VmRecord>> {
        self.core.database.vm(vm)
    }

    /// Also finds a VM that its next use will rebuild.
    pub fn vm_id(&self, vm: &str) -> Result<VmId> {
        self.core.database.vm_id(vm)
    }

    /// With the counters that its process has now.
    pub async fn inspect_vm(&self, vm: &str) -> Result<Vm> {
        Ok(self.inspect(self.vm_record(vm)?).await)
    }

    /// One page, with the count of VMs in each state.
    pub async fn list_vms(&self, state: Option<VmState>, wanted: &Wanted) -> Result<VmList> {
        let page = self.core.database.vms(state, wanted)?;
        let vms = join_all(page.entries.into_iter().map(|vm| self.inspect(vm))).await;
        let next_cursor = page.next.map(|next| next.to_string());
        Ok(VmList { vms, next_cursor, counts: self.core.database.vm_counts()? })
    }

    /// The published ports, with why any of them has no listener.
    pub fn ports(&self, vm: &str) -> Result<Vec<Port>> {
        Ok(describe::vm(&self.core, self.vm_record(vm)?).ports)
    }

    /// Whether this port of the guest's is published.
    pub fn is_published(&self, vm: &VmId, port: NonZeroU16) -> bool {
        self.core.ports.is_published(vm, port)
    }

    /// Completes once it is not.
    pub async fn until_unpublished(&self, vm: &VmId, port: NonZeroU16) {
        self.core.ports.until_unpublished(vm, port).await
    }

    /// The guest's console, with its secrets masked.
    pub async fn console(&self, vm: &str) -> Result<String> {
        let paths = self.core.vm_paths(&self.vm_record(vm)?);
        let read = blocking(move || Ok(paths.mask.apply_to_log(&paths.console()?)));
        read.await.context(format!("cannot read the console of {vm}"))
    }

    /// The connections that its network policy has refused.
    pub async fn refusals(&self, vm: &str) -> Result<Vec<Refusal>> {
        let paths = self.core.vm_paths(&self.vm_record(vm)?);
        blocking(move || Ok(paths.refusals()?)).await.context(format!("cannot read the refusals of {vm}"))
    }

    async fn inspect(&self, vm: VmRecord) -> Vm {
        if let Some(vmm) = self.core.process(&vm.id) {
            vmm.read_counters().await;
        }
        describe::vm(&self.core, vm)
    }
}
