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
use crate::state::Pending;
use crate::state::gate::Priority;
use crate::verbs::create::{self, CreateOptions};
use crate::verbs::power::{self, Outcome};
use crate::verbs::settings::change_life;
use crate::verbs::{budget, change, delete, fork, network, rollback, signal, start, wait};
use crate::vm_lock::VmLock;

impl Engine {
    /// Builds what the spec lacks, and returns when a command can run in the new VM.
    pub fn create_vm(&self, spec: Box<Spec>, options: CreateOptions) -> Pending<'_, Vm> {
        self.run(|core| create::vm(core, spec, options))
    }

    /// Makes running copies of a VM in any state, all or none.
    pub fn fork(&self, vm: &str, request: ForkVm, attempt: Attempt) -> Pending<'_, Forks> {
        let vm = vm.to_owned();
        self.run(|core| fork::fork(core, vm, request, attempt))
    }

    /// Boots or resumes a VM. One that another host has handed over is first taken from the bucket.
    ///
    /// A shutdown that has begun refuses it even in a [`Self::batch`], so make it the first change there.
    pub fn start_vm<'a>(&'a self, vm: &'a str, request: StartVm, readiness: Readiness) -> Pending<'a, Vm> {
        Box::pin(start::start(&self.core, vm.to_owned(), request, readiness))
    }

    /// Saves a VM's memory, and ends its process.
    pub fn suspend(&self, vm: &str) -> Pending<'_, Outcome> {
        let vm = vm.to_owned();
        self.run(|core| power::end(core, vm, Verb::Suspend, None))
    }

    /// As [`Self::suspend`], and changes the VM's life before any other verb can have it.
    pub fn suspend_and_change_life(&self, vm: &str, change: ChangeLife) -> Pending<'_, Outcome> {
        let vm = vm.to_owned();
        self.run(|core| power::end(core, vm, Verb::Suspend, Some(change)))
    }

    /// Has the guest shut down, and cuts its power if it does not in time.
    pub fn stop(&self, vm: &str) -> Pending<'_, Outcome> {
        let vm = vm.to_owned();
        self.run(|core| power::end(core, vm, Verb::Stop, None))
    }

    /// Cuts a VM's power, ahead of the verbs that wait for it.
    pub fn kill(&self, vm: &str) -> Pending<'_, Outcome> {
        let vm = vm.to_owned();
        self.run_as(Priority::Urgent, Box::pin(power::end(self.core.clone(), vm, Verb::Kill, None)))
    }

    /// Goes ahead as a kill does. With `forget`, the VM is not rebuilt even if it asked to be.
    pub fn delete_vm(&self, vm: &str, forget: bool) -> Pending<'_, VmId> {
        let vm = vm.to_owned();
        self.run_as(Priority::Urgent, Box::pin(delete::vm(self.core.clone(), vm, forget)))
    }

    /// Puts a snapshot in a VM's place, and keeps the state that it replaces as a checkpoint.
    pub fn roll_back(&self, vm: &str, request: RollbackVm) -> Pending<'_, Vm> {
        let vm = vm.to_owned();
        self.run(|core| rollback::rollback(core, vm, request))
    }

    /// Changes a VM's life, labels or alarm.
    pub fn change_vm(&self, vm: &str, request: ChangeVm) -> Pending<'_, Vm> {
        let vm = vm.to_owned();
        self.run(|core| change::change(core, vm, request))
    }

    /// As [`Self::change_vm`], but a change that changes nothing has no event.
    pub fn change_life(&self, vm: &str, change: ChangeLife) -> Pending<'_, ()> {
        let vm = vm.to_owned();
        self.run(|core| async move { change_life(&mut VmLock::acquire(&core, &vm).await?, &change).await })
    }

    /// Grows a VM's disk, or changes a stopped VM's memory and vCPUs.
    pub fn resize(&self, vm: &str, request: ResizeVm) -> Pending<'_, Vm> {
        let vm = vm.to_owned();
        self.run(|core| change::resize(core, vm, request))
    }

    /// Returns once the VMs that the budget had put to sleep run again, or wait only for room.
    pub fn change_budget(&self, vm: &str, change: ChangeBudget) -> Pending<'_, Budget> {
        let vm = vm.to_owned();
        self.run(|core| budget::change(core, vm, change))
    }

    /// Returns once the new network policy is in force.
    pub fn change_policy(&self, vm: &str, change: ChangePolicy) -> Pending<'_, Policy> {
        let vm = vm.to_owned();
        self.run(|core| network::change_policy(core, vm, change))
    }

    /// Has a port of the host lead to one of the guest's.
    pub fn publish(&self, vm: &str, request: Publish) -> Pending<'_, Port> {
        let vm = vm.to_owned();
        self.run(|core| network::publish(core, vm, request))
    }

    /// Returns the ports that stay published.
    pub fn unpublish(&self, vm: &str, port: u16) -> Pending<'_, PortList> {
        let vm = vm.to_owned();
        self.run(|core| network::unpublish(core, vm, port))
    }

    /// Answers a guest's `ramet-guest wait`, and wakes its VM.
    pub fn signal(&self, vm: &str, request: SignalVm, attempt: Attempt) -> Pending<'_, SignaledVm> {
        let vm = vm.to_owned();
        self.run(|core| signal::send(core, vm, request, attempt))
    }

    /// Waits for a VM to stop. This neither wakes it nor keeps it awake.
    pub fn wait_for_exit<'a>(&'a self, vm: &'a str, request: AwaitVm) -> Pending<'a, ExitedVm> {
        Box::pin(wait::exit(&self.core, vm, request))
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
