//! The built-in image `debian`.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::Duration;

use ramet_protocol::api::Snapshot;
use ramet_tests::wait_until;
use serde_json::json;

use crate::support::build::SpecFile;
use crate::support::{debian, debian_home, debian_vm, own_home, sh_as};

#[test]
fn users_have_their_own_groups_homes_and_files_and_sudo_is_quiet_in_a_fork() {
    let spec = json!({
        "snapshotId": debian(),
        "groups": [{ "name": "team", "gid": 3000 }],
        "users": [{ "name": "ada", "uid": 2001, "groups": ["team"], "sudo": true }, { "name": "bob" }],
    });
    let parent = SpecFile::json(debian_home(), &spec).create(&[]).vm;
    sh_as(&parent, "ada", "echo mine >note; echo 'export EDITOR=ed' >>.profile").ok();
    let vm = parent.fork();
    let ada = sh_as(&vm, "ada", "echo $(id -u) $(id -Gn) $USER $HOME $PWD $SHELL $EDITOR $(stat -c %U note)");
    assert_eq!(ada.ok(), "2001 ada team ada /home/ada /home/ada /bin/bash ed ada");
    for script in ["cat /home/ada/note", "touch /home/ada/other", "ls /root"] {
        assert!(sh_as(&vm, "bob", script).stderr.contains("Permission denied"), "{script}");
    }
    sh_as(&vm, "bob", "sudo --non-interactive true").exits(1);
    let sudo = sh_as(&vm, "ada", "sudo id -u");
    assert_eq!((sudo.ok().as_str(), sudo.stderr.as_str()), ("0", ""));
    sh_as(&vm, "nemo", "true").fails(125, "nemo");
}

#[test]
#[ignore = "slow"]
fn a_cached_boot_serves_one_vm_so_that_each_has_its_own_ids() {
    debian();
    let home = own_home("startAhead = true");
    let create = || home.create(&["--image", "debian", "--memory", "256M", "--disk", "1G"]);
    // Each build stores two layers, and keeps the second.
    let mut seen = HashSet::new();
    let mut await_builds = |builds: usize| {
        wait_until("a boot is cached", || {
            let layers = home.json::<Vec<Snapshot>>(&["snapshot", "list", "--layers"]);
            seen.extend(layers.iter().map(|layer| layer.id.to_string()));
            seen.len() == 2 * builds && layers.len() == 1
        });
    };
    let first = create();
    await_builds(1);
    drop(first);
    let one = create();
    await_builds(2);
    let ids = [one, create()].map(|vm| {
        assert!(vm.sh("ramet-guest status --json").contains("booted"));
        assert_eq!(vm.sh("systemctl is-system-running; hostname"), format!("running\n{}", vm.id()));
        vm.sh("cat /etc/machine-id /proc/sys/kernel/random/boot_id")
    });
    assert!(ids[0].lines().zip(ids[1].lines()).all(|(one, other)| one != other), "{ids:?}");
}

#[test]
fn systemd_starts_a_killed_agent_again() {
    let vm = debian_vm();
    let sleeper = vm.sh("setsid sleep 1000 >/dev/null 2>&1 & echo $!");
    assert!(!vm.attempt("exec", &["kill -9 $PPID; sleep 100"]).status.success());
    assert_eq!(vm.sh(&format!("cat /proc/{sleeper}/comm")), "sleep");
}

/// The guest's clock is put back first, so that it wakes as if a month had passed.
#[test]
#[ignore = "slow"]
fn watchdogs_and_timers_behave_after_a_long_suspend() {
    // Long enough that a crowded host alone does not make it fire.
    const WATCHDOG_SECONDS: u64 = 90;
    let vm = debian_vm();
    vm.sh(&format!(
        r#"date --set "$(date --date '30 days ago' +%F) 12:00"
        systemd-run --unit daily --on-calendar daily sh -c 'echo daily >>/run/fired'
        systemd-run --unit later --on-active 1h sh -c 'echo later >>/run/fired'
        systemd-run --unit watched -p WatchdogSec={WATCHDOG_SECONDS} -p NotifyAccess=all sh -c '
            until [ -e /run/hang ]; do systemd-notify WATCHDOG=1; touch /run/alive; sleep 2; done
            systemd-notify WATCHDOG_USEC=100000; sleep 1000'
        until [ -e /run/alive ]; do sleep 0.2; done; test ! -e /run/fired"#
    ));
    vm.go_through(&["suspend"]);
    sleep(Duration::from_secs(WATCHDOG_SECONDS + 2));
    vm.go_through(&["start"]);
    vm.check_clock();
    vm.sh("until [ -e /run/fired ]; do sleep 0.2; done");
    let states =
        "rm /run/alive; sleep 3; systemctl is-active watched later.timer; systemctl is-system-running";
    assert_eq!(vm.sh(states), "active\nactive\nrunning");
    let hang = "touch /run/hang; while systemctl --quiet is-active watched; do sleep 0.5; done
        systemctl show --value --property Result watched; cat /run/fired";
    assert_eq!(vm.sh(hang), "watchdog\ndaily");
}

#[test]
fn stop_lets_services_finish_and_keeps_the_disk() {
    let vm = debian_vm();
    // systemd also signals a process that appears while it is signalling the others.
    let script = r#"trap 'trap "" TERM; sleep 1; echo stopped >>/root/log; exit' TERM
        echo started >>/root/log; sleep 1000 & wait"#;
    let route = format!("/v1/vms/{}/systemd/services", vm.id());
    debian_home().call("POST", &route, json!({ "name": "careful", "exec": [script], "timeoutSec": 240 }));
    vm.sh("until [ -e /root/log ]; do sleep 0.2; done; echo unflushed >>/root/log");
    let waiting = vm.begin("wait", &[]);
    assert_eq!(debian_home().apply(vm.id(), "stop")["forced"], false);
    assert!(waiting.finish().ok().contains("stopped"));

    vm.go_through(&["start"]);
    vm.sh("ramet-guest await-ready");
    assert_eq!(vm.sh("systemctl is-system-running; dmesg | grep -i 'EXT4.*recovery' || true"), "running");
    let log = "until [ $(grep -c started /root/log) = 2 ]; do sleep 0.2; done; echo $(cat /root/log)";
    assert_eq!(vm.sh(log), "started unflushed stopped started");
}
