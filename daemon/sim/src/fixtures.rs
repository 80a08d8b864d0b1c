//! Records and folders for a test to begin with. Each VM has one vCPU, and 64 MiB of memory and of disk.
//! These panic if the data directory cannot be written.

use std::slice::from_ref;

use ramet_base::home::Home;
use ramet_base::random;
use ramet_protocol::api::{SnapshotId, VmState};
use ramet_protocol::vmm::State;
use ramet_snapshot::PAGE_SIZE;
use ramet_store::{Database, SnapshotRecord, VmRecord, samples};
use ramet_transfer::sample;

use crate::folder;
use crate::guest::GuestMemory;
use crate::simulator::Simulator;

/// The record of a VM that runs, and that never idles. It is not stored yet.
pub fn vm(name: &str) -> VmRecord {
    let mut vm = samples::vm(name);
    vm.settings.cpus = 1;
    vm.settings.memory_bytes = sample::PAGES * PAGE_SIZE;
    vm.settings.disk_bytes = sample::PAGES * PAGE_SIZE;
    vm
}

/// Stores a snapshot with memory, from which VMs can be created with no kernel or image.
pub fn add_snapshot(home: &Home, database: &Database, name: &str) -> SnapshotRecord {
    let id = SnapshotId::from_random(random().unwrap());
    let record = SnapshotRecord { name: Some(name.parse().unwrap()), ..SnapshotRecord::new(id, &vm(name)) };
    folder::create(&home.snapshot(&record.id));
    database.begin_snapshot(&record).unwrap();
    database.finish_snapshot(&record.id).unwrap();
    record
}

/// Stores a VM with the folder that its state needs. If that is `Running` it also gets a process, which an engine
/// adopts at its recovery or at the VM's first use.
pub fn add_vm(simulator: &Simulator, home: &Home, database: &Database, vm: &VmRecord) {
    let dir = home.vm_paths(&vm.folder).dir;
    folder::create(&dir);
    if vm.state != VmState::Suspended {
        folder::store(&dir, &dir, None).unwrap();
    }
    if vm.state == VmState::Running {
        simulator.add_process(dir).run(GuestMemory::default(), State::Running);
    }
    database.add_vms(from_ref(vm)).unwrap();
    database.finish_vms(from_ref(vm)).unwrap();
}
