//! What snapshots cost on disk, and what happens when the disk is full or lies.

use std::fs::File;
use std::path::PathBuf;

use ramet_protocol::api::{SnapshotDetails, VmState};
use ramet_protocol::vmm::{RAM_LAYER_BYTES, Saved};
use ramet_tests::{Home, MIB, SmallDisk, Vm, host, shared, wait_until};
use rustix::fs::{SeekFrom, seek};
use serde_json::json;

fn write_random(vm: &Vm, path: &str, mebibytes: u64) {
    vm.sh(&format!("dd if=/dev/urandom of={path} bs=1M count={mebibytes} conv=fsync status=none"));
}

#[test]
fn deleting_every_vm_and_snapshot_returns_the_store_to_its_first_size() {
    let home = Home::fresh();
    // The first VM brings in the kernel and the image, which stay for the next.
    drop(home.boot(&[]));
    let first_size = home.status().data_bytes;

    let parent = home.boot(&[]);
    write_random(&parent, "/root/data", 4);
    let [suspended, killed] = parent.forks();
    let snapshots = [parent.snapshot(), suspended.snapshot()];
    suspended.go_through(&["suspend"]);
    killed.attempt("rollback", &[&snapshots[1]]).ok();
    killed.go_through(&["kill"]);
    assert!(home.status().data_bytes > first_size + 20 * MIB);

    home.ramet(&["snapshot", "delete", &snapshots[0]]).ok();
    drop((parent, suspended, killed));
    home.ramet(&["snapshot", "delete", &snapshots[1]]).ok();
    home.assert_nothing_stored();
    // The database and the logs remember what was done.
    let size = home.status().data_bytes;
    assert!(size < first_size + MIB / 2, "{size} bytes, from {first_size}");
}

#[test]
fn a_full_disk_during_a_snapshot_or_suspend_is_a_clear_error_and_the_vm_runs_on() {
    let disk = SmallDisk::new("300m");
    let home = &disk.home;
    let vm = home.boot(&[]);
    let mut count = vm.start_counter();
    let pid = vm.inspect().pid;
    vm.note("kept");
    // Full in the middle of a layer, and then from the first byte.
    for room in [4 * MIB, 0] {
        for verb in ["snapshot", "suspend"] {
            disk.fill(room);
            vm.attempt(verb, &[]).fails(1, "space");
            count = count.plus(1);
            assert_eq!(vm.count(), count);
            let now = vm.inspect();
            assert_eq!((now.state, now.pid), (VmState::Running, pid));
        }
    }
    assert_eq!(host::tree(&home.path().join("snapshots")), Vec::<PathBuf>::new());

    disk.make_room();
    home.ramet(&["snapshot", "verify", &vm.snapshot()]).ok();
    vm.go_through(&["suspend", "start"]);
    assert_eq!(vm.count(), count.plus(1));
    assert_eq!(vm.notes(), ["kept"; 2]);
}

#[test]
fn verify_finds_one_flipped_bit_in_any_file() {
    let vm = shared().vm();
    vm.note("written");
    let snapshot = vm.snapshot();
    drop(vm);
    let verify = || shared().ramet(&["snapshot", "verify", &snapshot]);
    let files = host::tree(&shared().snapshot_folder(&snapshot));
    // A manifest, the kernel, the initrd, and at least two layers each of memory and disk.
    assert!(files.len() >= 7, "{files:?}");
    for (index, path) in files.iter().enumerate() {
        let flip = |file: &File| {
            // In turn the first byte of data, one in the middle, which may be in a hole, and the last.
            let length = file.metadata().unwrap().len();
            host::flip_bit(file, [seek(file, SeekFrom::Data(0)).unwrap(), length / 2, length - 1][index % 3]);
        };
        host::with_damaged(path, flip, || verify().fails(1, &snapshot));
    }
    assert!(verify().ok().contains("intact"));
}

#[test]
fn a_snapshot_after_changing_8_mib_writes_under_24_mib_also_after_a_resume() {
    let vm = shared().vm();
    let scratch = host::scratch();
    write_random(&vm, "/dev/shm/old", 24);
    vm.snapshot();
    for (name, verbs) in [("warm", &[][..]), ("resumed", &["suspend", "start"])] {
        vm.go_through(verbs);
        // Reading is not changing.
        vm.sh("cat /dev/shm/old >/dev/null");
        write_random(&vm, &format!("/dev/shm/{name}"), 8);
        let saved: Saved = vm.socket().post("/snapshot", &json!({ "path": scratch.path().join(name) }));
        assert!((8 * MIB..24 * MIB).contains(&saved.written_bytes), "{name}: {saved:?}");
    }
}

/// How much of a new snapshot's memory is in its layers, and not left out as zeros.
fn saved_memory_bytes(home: &Home, vm: &Vm) -> u64 {
    let details: SnapshotDetails = home.json(&["snapshot", "inspect", &vm.snapshot()]);
    let layers = details.storage["layers"].as_array().unwrap().iter();
    layers.filter(|layer| layer["kind"] == "memory").map(|layer| layer["liveBytes"].as_u64().unwrap()).sum()
}

#[test]
fn memory_that_the_guest_frees_is_left_out_of_the_next_snapshot() {
    const FREED: u64 = 96 * MIB;
    let vm = shared().create(&["--memory", "256M", "--disk", "64M"]);
    write_random(&vm, "/dev/shm/data", FREED / MIB);
    let full = saved_memory_bytes(shared(), &vm);
    let socket = vm.socket();
    let released = || socket.status().counters["balloon.releasedBytes"];
    let before = socket.settled().counters["balloon.releasedBytes"];
    vm.sh("rm /dev/shm/data");
    // A guest reports only whole free blocks of 2 MiB, and keeps some pages at hand.
    wait_until("the guest has reported its free memory", || released() >= before + FREED * 3 / 4);
    let emptied = saved_memory_bytes(shared(), &vm);
    assert!(emptied + FREED * 2 / 3 < full, "{full} bytes before, and {emptied} after");

    // What was given back can be used again.
    write_random(&vm, "/dev/shm/data", 16);
    assert_eq!(vm.fork().sh("md5sum /dev/shm/data"), vm.sh("md5sum /dev/shm/data"));
}

#[test]
fn the_remapping_after_a_snapshot_waits_until_the_guest_is_quiet() {
    let vm = shared().vm();
    let socket = vm.socket();
    let private_bytes = || {
        let status = socket.status();
        host::memory_bytes(status.runner_pid.unwrap(), "RssAnon") + status.counters[RAM_LAYER_BYTES]
    };
    vm.sh("setsid sh -c 'while [ ! -e /run/stop ]; do :; done' >/dev/null 2>&1 &");
    // On a crowded host, even this guest can seem quiet for a moment.
    let mut held = 0;
    wait_until("it is put off", || {
        write_random(&vm, "/dev/shm/data", 8);
        held = private_bytes();
        vm.snapshot();
        socket.settled().counters["memory.rebasePutOff"] == 1
    });
    let sum = vm.sh("md5sum /dev/shm/data; touch /run/stop");
    wait_until("it is done", || socket.settled().counters["memory.rebasePutOff"] == 0);
    let left = private_bytes();
    assert!(left + 6 * MIB < held, "{held} private bytes before, and {left} after");
    wait_until("the log is off", || socket.status().counters["memory.logged"] == 0);
    assert_eq!(vm.sh("md5sum /dev/shm/data"), sum);
    let sum = vm.sh("echo more >>/dev/shm/data; md5sum /dev/shm/data");
    assert_eq!(vm.fork().sh("md5sum /dev/shm/data"), sum);
}
