//! A daemon that is not root, in a cgroup that was delegated to it. Setting that up takes root, which
//! these tests have on an emulated host of their own.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use ramet_tests::{Home, Job, MIB, host, programs, wait_until};
use rustix::fs::{XattrFlags, setxattr};
use serde_json::Value;

const NOBODY: u32 = 65534;
const GROUP: &str = "/sys/fs/cgroup/service";

/// Runs the calling test again as an emulated host's root, and there calls `test`.
fn as_root(test: impl FnOnce()) {
    if env::var_os("RAMET_EMULATED").is_some() {
        return test();
    }
    let mut command = Command::new(programs().join("ramet"));
    command.args(["on-kvm", "--emulate", "--"]).arg(env::current_exe().unwrap());
    let ended = Job::run(command.args([thread::current().name().unwrap(), "--exact"]));
    assert!(ended.status.success() && ended.text().contains("1 passed"), "{}{}", ended.text(), ended.stderr);
}

/// Does what systemd does for `User=nobody` and `Delegate=cpu memory pids`.
fn serve_as_nobody(home: &Home) -> Job {
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids").unwrap();
    fs::create_dir(GROUP).unwrap();
    setxattr(GROUP, "user.delegate", b"1", XattrFlags::empty()).unwrap();
    let given = ["", "cgroup.procs", "cgroup.subtree_control"].map(|name| Path::new(GROUP).join(name));
    for path in given.iter().map(PathBuf::as_path).chain([home.path()]) {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    for open_to_all in ["/dev/kvm".as_ref(), home.path().parent().unwrap()] {
        fs::set_permissions(open_to_all, Permissions::from_mode(0o777)).unwrap();
    }
    // The checkout may be in a directory that only its owner can enter.
    fs::create_dir("/run/programs").unwrap();
    rustix::mount::mount_bind(programs(), "/run/programs").unwrap();
    let script = format!(
        "echo $$ >{GROUP}/cgroup.procs; cd /
         exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups /run/programs/ramet serve"
    );
    let mut daemon = Job::start(
        home.command("sh").args(["-ec", &script]).env("HOME", home.path()).env_remove("XDG_CACHE_HOME"),
    );
    assert!(daemon.line().contains("http://"));
    daemon
}

fn groups_of_vms() -> usize {
    fs::read_dir(GROUP)
        .unwrap()
        .flatten()
        .filter(|entry| entry.file_name().to_str().unwrap().starts_with("vm-"))
        .count()
}

#[test]
fn each_vm_of_a_daemon_without_root_has_landlock_and_limits_of_its_own() {
    as_root(|| {
        let home = Home::fresh();
        let _daemon = serve_as_nobody(&home);
        let parent = home.boot(&[]);
        let count = parent.start_counter();
        let child = parent.fork();
        child.go_through(&["suspend", "start"]);
        assert_eq!(child.count(), count.plus(1));

        let limits = |vm: &ramet_tests::Vm| {
            let status = vm.socket().status();
            let (group, runner) = (status.cgroup.unwrap(), status.runner_pid.unwrap());
            assert_eq!(status.landlock, Some(6));
            assert!(host::process_field(runner, "Uid").unwrap().starts_with(&NOBODY.to_string()));
            let read = |name| fs::read_to_string(group.join(name)).unwrap().trim().to_owned();
            assert_eq!(
                ["cgroup.procs", "cpu.max", "pids.max"].map(read),
                [&runner.to_string(), "200000 100000", "17"]
            );
            read("memory.max").parse::<u64>().unwrap()
        };
        let usual = (3 * 128 + 256) * MIB;
        assert_eq!(limits(&child), usual);
        assert!(limits(&parent) > usual, "the layer that it has filled comes on top");

        let report: Value = home.json(&["doctor"]);
        for name in ["seccomp", "Landlock", "cgroup limits"] {
            let check =
                report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
            assert_eq!(check["status"], "ok", "{check}");
        }

        drop(child);
        drop(parent);
        wait_until("at most the last VM's group is left", || groups_of_vms() <= 1);
    });
}
