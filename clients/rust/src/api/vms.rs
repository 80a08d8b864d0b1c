//! The lifecycle and settings of VMs. `vm` is always an id or a name.

use anyhow::Result;
use ramet_protocol::api::{
    AwaitVm, Budget, ChangeBudget, ChangePolicy, ChangeVm, DeletedVm, Empty, ExitedVm, ForkVm, Forks,
    History, Policy, Port, PortList, Publish, Refusals, ResizeVm, RollbackVm, SignalVm, SignaledVm, Spec,
    StartVm, StoppedVm, SuspendedVm, Vm, VmList, VmLogs,
};

use crate::client::Client;
use crate::route::{Query, of_vm};
use crate::updates::{self, Updates};

impl Client {
    pub fn create_vm(&self, spec: &Spec) -> Result<Updates<Vm>> {
        Ok(Updates::new(self.send(updates::request("/v1/vms").json(spec)?)?))
    }

    pub fn list_vms(&self, state: Option<&str>, labels: &[(String, String)]) -> Result<VmList> {
        self.get(&format!("/v1/vms{}", Query::default().with_labels(labels).with_each("state", state)))
    }

    pub fn get_vm(&self, vm: &str) -> Result<Vm> {
        self.get(&of_vm(vm, ""))
    }

    pub fn change_vm(&self, vm: &str, request: &ChangeVm) -> Result<Vm> {
        self.patch(&of_vm(vm, ""), request)
    }

    /// With `forget`, the VM is never rebuilt, even if it was made to be.
    pub fn delete_vm(&self, vm: &str, forget: bool) -> Result<DeletedVm> {
        self.delete(&format!("{}{}", of_vm(vm, ""), Query::default().with_flag("forget", forget)))
    }

    pub fn start_vm(&self, vm: &str, request: &StartVm) -> Result<Vm> {
        self.post(&of_vm(vm, "/start"), request)
    }

    pub fn suspend_vm(&self, vm: &str) -> Result<SuspendedVm> {
        self.post(&of_vm(vm, "/suspend"), &Empty {})
    }

    pub fn stop_vm(&self, vm: &str) -> Result<StoppedVm> {
        self.post(&of_vm(vm, "/stop"), &Empty {})
    }

    pub fn kill_vm(&self, vm: &str) -> Result<Vm> {
        self.post(&of_vm(vm, "/kill"), &Empty {})
    }

    /// Waits until the VM is stopped or deleted.
    pub fn await_vm(&self, vm: &str, request: &AwaitVm) -> Result<ExitedVm> {
        self.post(&of_vm(vm, "/await"), request)
    }

    pub fn fork_vm(&self, vm: &str, request: &ForkVm) -> Result<Forks> {
        self.post(&of_vm(vm, "/fork"), request)
    }

    pub fn rollback_vm(&self, vm: &str, request: &RollbackVm) -> Result<Vm> {
        self.post(&of_vm(vm, "/rollback"), request)
    }

    pub fn resize_vm(&self, vm: &str, request: &ResizeVm) -> Result<Vm> {
        self.post(&of_vm(vm, "/resize"), request)
    }

    pub fn signal_vm(&self, vm: &str, request: &SignalVm) -> Result<SignaledVm> {
        self.post(&of_vm(vm, "/signal"), request)
    }

    pub fn get_logs(&self, vm: &str) -> Result<VmLogs> {
        self.get(&of_vm(vm, "/logs"))
    }

    /// One page of the events after the one with the id `after`, oldest first. No `kinds` means all.
    pub fn get_history(&self, vm: &str, after: u64, kinds: &[String]) -> Result<History> {
        let kinds = (!kinds.is_empty()).then(|| kinds.join(","));
        let query = Query::default().with("after", after).with_each("kind", kinds);
        self.get(&of_vm(vm, &format!("/history{query}")))
    }

    /// A history with only the newest event.
    pub fn get_latest_history(&self, vm: &str) -> Result<History> {
        self.get(&of_vm(vm, "/history?order=newest&limit=1"))
    }

    pub fn get_budget(&self, vm: &str) -> Result<Budget> {
        self.get(&of_vm(vm, "/budget"))
    }

    pub fn change_budget(&self, vm: &str, request: &ChangeBudget) -> Result<Budget> {
        self.patch(&of_vm(vm, "/budget"), request)
    }

    pub fn publish_port(&self, vm: &str, request: &Publish) -> Result<Port> {
        self.post(&of_vm(vm, "/ports"), request)
    }

    /// Returns the ports that are still published.
    pub fn unpublish_port(&self, vm: &str, port: u16) -> Result<PortList> {
        self.delete(&of_vm(vm, &format!("/ports/{port}")))
    }

    pub fn get_policy(&self, vm: &str) -> Result<Policy> {
        self.get(&of_vm(vm, "/network"))
    }

    pub fn change_policy(&self, vm: &str, request: &ChangePolicy) -> Result<Policy> {
        self.post(&of_vm(vm, "/network"), request)
    }

    pub fn list_refusals(&self, vm: &str) -> Result<Refusals> {
        self.get(&of_vm(vm, "/network/refusals"))
    }
}
