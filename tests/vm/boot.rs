//! The machine that a guest sees, and the ways in which it ends.

use ramet_protocol::api::VmState;
use ramet_tests::{Home, guest_file, host, shared, text, wait_until};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

#[test]
fn a_vmlinux_and_a_bzimage_both_boot() {
    for name in ["vmlinux", "bzImage"] {
        let vm = shared().boot(&["--kernel", text(&guest_file(name))]);
        assert_eq!(vm.sh("uname -s"), "Linux");
    }
}

fn every_vcpu_runs(count: u32) {
    let parent = shared().create(&["--cpus", &count.to_string(), "--memory", "256M", "--disk", "64M"]);
    // The 39th field is the CPU that the process last ran on.
    let script = "for n in $(seq $(nproc)); do taskset $(printf %x $((1 << n - 1))) cut -d' ' -f39 /proc/self/stat; done";
    let expected = (0..count).map(|cpu| cpu.to_string()).collect::<Vec<_>>().join("\n");
    assert_eq!(parent.sh(script), expected);
    assert_eq!(parent.fork().sh(script), expected);
}

#[test]
fn three_vcpus_all_run_before_and_after_a_fork() {
    every_vcpu_runs(3);
}

#[test]
#[ignore = "slow"]
fn thirty_two_vcpus_all_run_before_and_after_a_fork() {
    every_vcpu_runs(32);
}

#[test]
fn a_5_gib_guest_keeps_data_above_4_gib() {
    let home = Home::fresh().without_seal_checks();
    let parent = home.create(&["--memory", "5G", "--disk", "64M"]);
    let sum =
        parent.sh("dd if=/dev/urandom of=/dev/shm/data bs=1M count=16 status=none; md5sum /dev/shm/data");
    // The zone "Normal" is the memory above 4 GiB.
    let pages = parent
        .sh("awk '/^Node/ { zone = $4 } zone == \"Normal\" && /nr_zone_.*active_anon/ { n += $2 } END { print n }' /proc/zoneinfo");
    assert!(pages.parse::<u32>().unwrap() >= 4000, "only {pages} pages are above 4 GiB");

    let child = parent.fork();
    assert_eq!(child.sh("md5sum /dev/shm/data"), sum);
    let later = child.sh(
        "dd if=/dev/urandom of=/dev/shm/data bs=1M count=4 conv=notrunc status=none; md5sum /dev/shm/data",
    );
    child.go_through(&["suspend", "start"]);
    assert_eq!([parent.sh("md5sum /dev/shm/data"), child.sh("md5sum /dev/shm/data")], [sum, later]);
}

#[test]
fn the_entropy_device_gives_new_bytes_each_time() {
    let vm = shared().vm();
    assert!(vm.sh("cat /sys/class/misc/hw_random/rng_current").starts_with("virtio"));
    let read = || vm.sh("head -c 32 /dev/hwrng | xxd -p -c 32");
    let first = read();
    let second = read();
    assert_eq!(first.len(), 64);
    assert_ne!(first, second);
}

#[test]
fn a_guest_that_powers_off_is_stopped_and_has_no_process() {
    let vm = shared().vm();
    let pid = vm.inspect().pid.unwrap();
    // The VM may be gone before the command has been reported as ended.
    vm.attempt("exec", &["poweroff"]);
    vm.wait_for(VmState::Stopped);
    assert_eq!(vm.inspect().last_exit.unwrap().reason.as_str(), "stopped");
    wait_until("the VMM is gone", || !host::is_alive(pid));
}

#[test]
fn a_guest_that_reboots_stays_running_and_keeps_its_disk() {
    let vm = shared().vm();
    let first_boot = vm.sh(&format!("echo unflushed >/root/file; {BOOT_ID}"));
    let socket = vm.socket();
    vm.attempt("exec", &["reboot"]);
    wait_until("the guest boots again", || socket.status().counters.get("boots") == Some(&1));
    assert_eq!(vm.inspect().state, VmState::Running);
    assert_ne!(vm.sh(BOOT_ID), first_boot);
    assert_eq!(vm.sh("cat /root/file; hostname"), format!("unflushed\n{}", vm.id()));
}

#[test]
fn a_guest_that_panics_is_stopped_and_says_why() {
    let vm = shared().vm();
    vm.attempt("exec", &["echo c >/proc/sysrq-trigger"]).fails(125, "panic");
    vm.wait_for(VmState::Stopped);
    let exit = vm.inspect().last_exit.unwrap();
    assert_eq!(exit.reason.as_str(), "crashed");
    assert!(exit.message.unwrap().contains("sysrq triggered crash"));
    assert!(vm.attempt("logs", &[]).ok().contains("Kernel panic"));
    let crash = shared().events(vm.id()).pop().unwrap();
    assert!(crash["kind"] == "crashed" && crash["message"].to_string().contains("Kernel panic"), "{crash}");
    // Only `start` boots it again, so that the crash is not hidden.
    vm.attempt("exec", &["true"]).fails(125, "stopped");
}
