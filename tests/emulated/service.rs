//! The packaged unit, under the systemd of the image `debian`. That runs in namespaces of an emulated
//! host, so its daemon has a KVM and real VMs. `delegation.rs` has the quick form, with no systemd.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ramet_protocol::api::VmState;
use ramet_protocol::fetch::{Job as Fetch, Order, Report};
use ramet_protocol::unix;
use ramet_tests::{Home, Job, Vm, host, programs, source, wait_until};

use crate::own_host::on_own_host_with;

const IMAGE_VARIABLE: &str = "RAMET_TEST_DEBIAN_IMAGE";
const GROUP: &str = "/sys/fs/cgroup/machine/system.slice/ramet.service";

/// Builds it, unless the cache has it.
fn debian_image() -> PathBuf {
    let scratch = host::scratch();
    let order =
        Order { job: Fetch::Debian { mirror: None, refresh: false }, directory: scratch.path().into() };
    let mut fetcher = Job::start(&mut Command::new(programs().join("ramet-fetch")));
    let mut orders = fetcher.take_input();
    serde_json::to_writer(&mut orders, &order).unwrap();
    std::io::Write::write_all(&mut orders, b"\n").unwrap();
    loop {
        match serde_json::from_str(&fetcher.line()).unwrap() {
            Report::Image(image) => return image.path,
            Report::Failed(failure) => panic!("{failure}"),
            _ => {}
        }
    }
}

fn systemctl(args: &[&str]) -> String {
    let systemd = fs::read_to_string("/sys/fs/cgroup/machine/init.scope/cgroup.procs").unwrap();
    let enter = ["--target", systemd.lines().next().unwrap(), "--mount", "--pid", "--root", "systemctl"];
    Job::run(Command::new("nsenter").args(enter).args(args).arg("ramet.service")).ok()
}

/// Any command would start a daemon of its own before that.
fn await_daemon(home: &Home) {
    wait_until("the service listens", || unix::connect(&home.path().join("ramet.sock")).is_ok());
}

fn limits(vm: &Vm) -> [String; 3] {
    let group = Path::new(GROUP).join(format!("vm-{}", vm.inspect().pid.unwrap()));
    assert!(!fs::read(group.join("cgroup.procs")).unwrap().is_empty());
    ["cpu.max", "pids.max", "memory.max"].map(|name| fs::read_to_string(group.join(name)).unwrap())
}

#[test]
fn the_unit_leaves_the_vms_to_its_daemon() {
    let unit = fs::read_to_string(source("packaging/deb/ramet.service")).unwrap();
    for setting in ["KillMode=process", "Restart=on-failure", "OOMPolicy=continue", "ExecStopPost="] {
        assert!(unit.lines().any(|line| line.starts_with(setting)), "{setting}");
    }
}

#[test]
#[ignore = "slow"]
fn under_systemd_vms_and_their_limits_outlive_a_killed_daemon_and_a_stop_suspends_them() {
    on_own_host_with(
        "4G",
        || vec![(IMAGE_VARIABLE, debian_image())],
        || {
            let home = Home::fresh();
            let mut machine = Command::new("unshare");
            machine
                .args(["--pid", "--kill-child", "--mount", "--uts", "--ipc"])
                .arg(source("tests/emulated/service.sh"));
            machine.arg(env::var_os(IMAGE_VARIABLE).unwrap()).args([programs(), source("packaging/deb")]);
            let mut machine = Job::start(machine.arg(home.path()));
            wait_until("the service starts", || {
                home.path().join("ramet.sock").exists() || !machine.is_running()
            });
            assert!(machine.is_running(), "{}", machine.finish().stderr);

            let old = home.boot(&[]);
            let count = old.start_counter();
            let before = (old.inspect().pid, limits(&old));
            assert_eq!(before.1[..2], ["600000 100000\n", "17\n"]);
            for round in 1..=2 {
                host::kill(home.daemon_pid());
                await_daemon(&home);
                assert_eq!(systemctl(&["show", "--value", "--property=NRestarts"]), round.to_string());
                assert_eq!((old.inspect().pid, limits(&old)), before);
                assert_eq!(old.count(), count.plus(round));
            }
            let new = old.fork();
            assert_eq!(limits(&new), before.1);

            systemctl(&["stop"]);
            assert_eq!(systemctl(&["show", "--value", "--property=Result"]), "success");
            let events = fs::read_to_string(Path::new(GROUP).join("cgroup.events")).unwrap_or_default();
            assert!(!events.contains("populated 1"), "a process is left");
            systemctl(&["start"]);
            await_daemon(&home);
            for vm in [old, new] {
                assert_eq!((vm.inspect().state, vm.count()), (VmState::Suspended, count.plus(3)));
            }
            systemctl(&["stop"]);
        },
    );
}
