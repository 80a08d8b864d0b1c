//! Changing a VM's disk, memory and vCPUs.

use ramet_tests::{MIB, Vm};

use crate::support::{small, vm_from};

/// The vCPUs, and the MiB of memory and of the file system, as the guest sees them.
#[track_caller]
fn sizes(vm: &Vm) -> [u32; 3] {
    let script = "nproc; free -m | awk '/^Mem/ { print $2 }'; df -m / | awk 'NR == 2 { print $2 }'";
    vm.sh(script).lines().map(|line| line.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
}

#[test]
fn the_disk_grows_under_a_running_guest_and_memory_and_vcpus_change_after_a_stop() {
    let vm = vm_from(small());
    let count = vm.start_counter();
    vm.note("kept");
    vm.attempt("exec", &["fallocate -l 100M /root/big"]).exits(1);
    vm.attempt("resize", &["--disk", "256M"]).ok();
    vm.sh("fallocate -l 100M /root/big");
    assert_eq!(vm.count(), count.plus(1));
    assert!(matches!(sizes(&vm.fork()), [1, 90..=128, 220..=256]));

    vm.attempt("resize", &["--disk", "128M"]).fails(1, "grow");
    vm.attempt("resize", &["--memory", "192M"]).fails(1, "stop");
    vm.go_through(&["stop"]);
    vm.attempt("resize", &["--memory", "192M", "--cpus", "2", "--disk", "512M"]).ok();
    vm.go_through(&["start"]);
    let found = sizes(&vm);
    assert!(matches!(found, [2, 150..=192, 460..=512]), "{found:?}");
    assert_eq!(vm.notes(), ["", "kept"]);
    let listed = vm.inspect();
    assert_eq!((listed.cpus, listed.memory_bytes, listed.disk_bytes), (2, 192 * MIB, 512 * MIB));
}
