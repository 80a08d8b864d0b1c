//! Many snapshots of one VM, and long chains of forks.

use std::fs;

use ramet_tests::{Home, Socket, Vm, host, shared};

/// The depth at which a seal waits for a merge.
const MAX_LAYERS: u64 = 24;
/// A descriptor for each layer of both stacks, twice over during a merge, and the fixed ones.
const MAX_OPEN_FILES: usize = 4 * MAX_LAYERS as usize + 32;
const MAX_MAPPINGS: u64 = 8192;

#[track_caller]
fn check_bounds(socket: &Socket) {
    let status = socket.status();
    for (name, limit) in
        [("memory.layers", MAX_LAYERS), ("disk.layers", MAX_LAYERS), ("memory.mappings", MAX_MAPPINGS)]
    {
        assert!(status.counters[name] <= limit, "{name} is {}", status.counters[name]);
    }
    let open = fs::read_dir(format!("/proc/{}/fd", status.pid)).unwrap().count();
    assert!(open <= MAX_OPEN_FILES, "the launcher has {open} files open");
    // Only root may list the runner's descriptors, but anyone may see the size of their table.
    let table = host::process_field(status.runner_pid.unwrap(), "FDSize").unwrap();
    assert!(table.parse::<usize>().unwrap() <= 2 * MAX_OPEN_FILES, "the runner has room for {table} files");
}

fn snapshots_under_load(home: &Home, count: usize, samples: usize) {
    let vm = home.boot(&[]);
    let first = vm.start_counter();
    let socket = vm.socket();
    vm.start_load();
    let mut sampled = Vec::new();
    let step = count / samples;
    for number in 1..=count {
        let snapshot = vm.snapshot();
        check_bounds(&socket);
        if number % step == 0 {
            sampled.push((snapshot, vm.count()));
        }
    }
    vm.check_load();
    assert_eq!(vm.count(), first.plus(samples as u32 + 1));
    drop(vm);
    for (snapshot, next) in sampled {
        home.ramet(&["snapshot", "verify", &snapshot]).ok();
        let restored = home.create(&["--snapshot", &snapshot]);
        restored.check_load();
        assert_eq!(restored.count(), next);
    }
}

/// Enough for a merge.
#[test]
fn fourteen_snapshots_in_a_row_under_load_restore_with_right_checksums() {
    snapshots_under_load(&Home::fresh(), 14, 2);
}

#[test]
#[ignore = "slow"]
fn two_hundred_snapshots_in_a_row_under_load_restore_with_right_checksums() {
    snapshots_under_load(&Home::fresh().without_seal_checks(), 200, 5);
}

/// Each VM is deleted once it has a child, and leaves a block that no later one overwrites.
fn chain_of_forks(mut vm: Vm, depth: usize) {
    let count = vm.start_counter();
    for link in 1..=depth {
        vm.sh(&format!("echo {link} >/run/link{link}; echo {link} >/root/link{link}; sync"));
        vm = vm.fork();
    }
    let socket = vm.socket();
    socket.settled();
    check_bounds(&socket);
    vm.go_through(&["suspend", "start"]);
    assert_eq!(vm.count(), count.plus(1));
    let expected = (1..=depth).map(|link| link.to_string()).collect::<Vec<_>>().join("\n");
    assert_eq!(vm.sh("sort -n /run/link*"), expected);
    assert_eq!(vm.sh("echo 3 >/proc/sys/vm/drop_caches; sort -n /root/link*"), expected);
}

#[test]
fn a_chain_of_26_forks_keeps_every_write_with_bounded_layers_and_files() {
    chain_of_forks(shared().vm(), 26);
}

#[test]
#[ignore = "slow"]
fn a_chain_of_100_forks_keeps_every_write_with_bounded_layers_and_files() {
    chain_of_forks(Home::fresh().without_seal_checks().boot(&[]), 100);
}
