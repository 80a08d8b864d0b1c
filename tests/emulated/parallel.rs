//! An emulated host whose CPUs run guests at the same time. `make test-hosts` has the long form.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use ramet_tests::{Home, Job, host, programs};
use serde_json::Value;

const ROUNDS_FOR_EACH_HOST: u32 = 10;

#[test]
fn the_self_test_passes_with_two_cpus_and_leaves_nothing() {
    let home = Home::fresh();
    let mut doctor = home.command("ramet");
    doctor.args(["--json", "doctor", "--self-test", "--rounds", "1"]);
    doctor.env("RAMET_EMULATE", "1").env("RAMET_EMULATOR_CPUS", "2");
    let ended = Job::start(&mut doctor).with_timeout(Duration::from_secs(1200)).finish();
    let report = &serde_json::from_str::<Value>(&ended.text()).unwrap()["selfTest"];
    assert!(ended.status.success() && report["passed"] == true, "{report:#}");
    assert_eq!(report["steps"].as_array().unwrap().len(), 6);
    assert_eq!(host::tree(home.path()), [home.path().join("config.toml")]);
}

/// Each write turns a static key of the scheduler on or off. With jump labels that rewrites code which
/// the other CPU is running, and under QEMU 7.2 the kernel panics within a second.
#[test]
fn the_kernel_survives_switching_its_own_features_while_another_cpu_uses_them() {
    const SCRIPT: &str = r#"
        cd /sys/fs/cgroup; echo +cpu >cgroup.subtree_control; mkdir limited
        taskset -c 1 sh -c 'dd if=/dev/zero bs=1 | dd of=/dev/null bs=1M' &
        taskset -c 2 sh -c 'for _ in $(seq 3000); do echo 50000 >limited/cpu.max; echo max >limited/cpu.max; done'
        grep Cpus_allowed_list /proc/self/status"#;
    let mut command = Command::new(programs().join("ramet"));
    command.args(["on-kvm", "--emulate", "--", "sh", "-ec", SCRIPT]).env("RAMET_EMULATOR_CPUS", "2");
    assert_eq!(Job::run(&mut command).ok(), "Cpus_allowed_list:\t1-2");
}

/// `RAMET_TEST_ROUNDS=200` is the measure of whether such a host can be relied on.
#[test]
#[ignore = "takes a minute for each ten rounds"]
fn guests_with_one_and_two_vcpus_boot_fork_and_resume_round_after_round() {
    let rounds: u32 =
        env::var("RAMET_TEST_ROUNDS").map_or(ROUNDS_FOR_EACH_HOST, |text| text.parse().unwrap());
    for first in (0..rounds).step_by(ROUNDS_FOR_EACH_HOST as usize) {
        let home = Home::fresh();
        let mut daemon =
            Job::start(home.command("ramet").args(["serve", "--emulate"]).env("RAMET_EMULATOR_CPUS", "2"));
        assert!(daemon.line().contains("http://"));
        let last = rounds.min(first + ROUNDS_FOR_EACH_HOST);
        thread::scope(|scope| {
            for cpus in ["1", "2"] {
                let home = &home;
                scope.spawn(move || (first..last).for_each(|number| round(home, cpus, number)));
            }
        });
        home.ramet(&["shutdown"]).ok();
        eprintln!("{last} rounds passed");
    }
}

/// In every fourth round the guest is under the self-test's load.
fn round(home: &Home, cpus: &str, number: u32) {
    let count = match number % 4 {
        0 => "ramet-guest load verify",
        _ => "echo >>/run/calls; wc -l </run/calls",
    };
    let parent = home.boot(&["--cpus", cpus]);
    assert_eq!(parent.sh(&format!("dmesg -c >/dev/null; {count}")), "1");
    let child = parent.fork();
    assert_eq!(parent.sh(count), "2");
    drop(parent);
    child.go_through(&["suspend", "start"]);
    assert_eq!(child.sh(&format!("{count}; dmesg -r | sed -n '/^<[0-3]>/p; /WARNING/p'")), "2");
}
