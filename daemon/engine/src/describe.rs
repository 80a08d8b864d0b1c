//! A VM as the API shows it: its record, and what its process and its guest add to that.

use ramet_protocol::api::{Vm, VmState};
use ramet_store::VmRecord;

use crate::state::Core;
use crate::state::running::traffic_of;

pub fn vm(core: &Core, mut vm: VmRecord) -> Vm {
    let process = core.process(&vm.id);
    vm.traffic = vm.traffic.plus(traffic_of(process.as_deref()));
    let ports = vm.ports.iter().map(|published| core.ports.describe(&vm.id, published)).collect();
    let mut vm =
        Vm { budget: core.budgets.describe(&vm.id), ..vm.into_api(process.map(|vmm| vmm.pid), ports) };
    vm.progress = core.database.progress(&vm.id).unwrap_or_default();
    if vm.state != VmState::Stopped {
        let names = core.database.awaited_signals(&vm.id).unwrap_or_default();
        if !names.is_empty() {
            let mask = core.journal.mask_by_id(vm.id.as_str());
            vm.waiting_for = names.iter().map(|name| mask.apply(name)).collect();
        }
    }
    vm
}
