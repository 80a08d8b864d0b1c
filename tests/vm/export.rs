//! A snapshot as one file, and the CPU baseline that lets it move.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use ramet_protocol::api::{ImportedSnapshot, SnapshotDetails};
use ramet_protocol::cpu::CpuBaseline;
use ramet_tests::{Home, MIB, SmallDisk, Vm, host, shared, text};

#[track_caller]
fn assert_is_v2(vm: &Vm) {
    let cpu = vm.sh("cat /proc/cpuinfo");
    let has = |flag| cpu.split_whitespace().any(|word| word == flag);
    assert!(cpu.contains("Ramet x86-64-v2") && cpu.contains("36 bits physical"), "{cpu}");
    assert!(has("sse4_2") && has("popcnt") && !["avx", "xsave", "aes", "bmi2"].into_iter().any(has), "{cpu}");
    assert_eq!(vm.inspect().cpu_baseline, CpuBaseline::V2);
}

#[test]
fn a_vm_at_a_baseline_moves_to_another_data_directory_with_its_processes() {
    let from = shared();
    let to = Home::fresh();
    let scratch = host::scratch();
    let path = scratch.path().join("a snapshot.ramet");
    let file = text(&path);
    let vm = from.boot(&["--cpu-baseline", "x86-64-v2", "--allow", "host.ramet.internal"]);
    let count = vm.start_counter();
    vm.note("before");
    let id = vm.snapshot();
    let notes = vm.notes();
    drop(vm);

    fs::write(&path, "older").unwrap();
    let folder = from.snapshot_folder(&id);
    host::with_damaged(
        &host::largest_file(&folder),
        |layer| host::flip_bit(layer, MIB),
        || {
            from.ramet(&["snapshot", "export", &id, file]).fails(1, "snapshot verify");
        },
    );
    assert_eq!((fs::read(&path).unwrap(), host::tree(scratch.path()).len()), (b"older".to_vec(), 1));
    from.ramet(&["snapshot", "export", &id, file]).ok();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    from.ramet(&["snapshot", "delete", &id]).ok();

    to.start(&["snapshot", "import", "-"])
        .feed(fs::read(&path).unwrap()[..100_000].to_vec())
        .finish()
        .fails_at_last(1, "cut short");
    to.assert_nothing_stored();
    let imported: ImportedSnapshot = to.json(&["snapshot", "import", file, "--name", "moved"]);
    assert!(imported.snapshot.id.as_str() == id && imported.notices[0].contains("host.ramet.internal"));

    to.ramet(&["vm", "create", "--snapshot", "moved", "--cpu-baseline", "host"]).fails(1, "decides");
    let moved = to.create(&["--snapshot", "moved"]);
    assert_eq!((moved.count(), moved.notes()), (count.plus(1), notes));
    assert!(moved.inspect().network.egress.allow.is_empty());
    moved.go_through(&["suspend", "start"]);
    assert_eq!(moved.count(), count.plus(2));
    assert_is_v2(&moved);
}

#[test]
#[ignore = "boots three times"]
fn a_configured_baseline_outlasts_forks_and_reboots() {
    let home = Home::configured("cpuBaseline = \"x86-64-v2\"");
    let fork = home.boot(&["--cpus", "2"]).fork();
    assert_is_v2(&fork);
    let boot_id = || fork.attempt("exec", &["cat /proc/sys/kernel/random/boot_id"]).text();
    let before = boot_id();
    fork.attempt("exec", &["reboot -f"]);
    ramet_tests::wait_until("it has rebooted", || {
        Some(boot_id()).is_some_and(|now| now.len() == before.len() && now != before)
    });
    assert_is_v2(&fork);

    // A stopped VM's snapshot has no memory, and boots.
    fork.go_through(&["stop"]);
    let id = fork.snapshot();
    let archive = home.ramet(&["snapshot", "export", &id, "-"]).stdout;
    home.ramet(&["snapshot", "delete", &id]).ok();
    assert_eq!(home.start(&["snapshot", "import", "-"]).feed(archive).finish().ok(), id);
    assert_is_v2(&home.create(&["--snapshot", &id]));
}

#[test]
#[ignore = "fills a disk"]
fn an_import_onto_a_full_disk_is_a_clear_error_and_leaves_nothing() {
    let from = shared();
    let disk = SmallDisk::new("256m");
    let scratch = host::scratch();
    let id = from.vm().snapshot();
    let path = scratch.path().join("archive");
    from.ramet(&["snapshot", "export", &id, "/dev/full"]).fails(1, "No space");
    from.ramet(&["snapshot", "export", &id, text(&path)]).ok();
    from.ramet(&["snapshot", "delete", &id]).ok();
    disk.fill(70 * MIB);
    disk.home.ramet(&["snapshot", "import", text(&path)]).fails_at_last(1, "free disk space");
    disk.home.assert_nothing_stored();
    disk.make_room();
    disk.home.ramet(&["snapshot", "import", text(&path)]).ok();
    assert!(disk.home.json::<SnapshotDetails>(&["snapshot", "inspect", &id]).snapshot.has_memory);
}
