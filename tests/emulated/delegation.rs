//! A daemon that is not root, in a cgroup that was delegated to it. It takes root to set that up, and to
//! see a runner's descriptors. These tests are root on an emulated host of their own.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use ramet_protocol::limits::SPARE_VMMS;
use ramet_tests::{Home, Job, MIB, host, programs, wait_until};
use rustix::fs::{SealFlags, XattrFlags, fcntl_get_seals, setxattr};
use serde_json::Value;

use super::own_host::on_own_host;

const NOBODY: u32 = 65534;
const GROUP: &str = "/sys/fs/cgroup/service";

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
    start_in_group(home)
}

fn start_in_group(home: &Home) -> Job {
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

/// The files with a name that the runner can write to, and the inodes of those in RAM.
fn writable_files(runner: u32) -> (Vec<PathBuf>, HashSet<u64>) {
    let mut files = Vec::new();
    let mut in_ram = HashSet::new();
    for entry in fs::read_dir(format!("/proc/{runner}/fd")).unwrap() {
        let link = entry.unwrap().path();
        // A connection may end meanwhile.
        let (Ok(target), Ok(metadata)) = (fs::read_link(&link), fs::symlink_metadata(&link)) else {
            continue;
        };
        let name = target.to_str().unwrap();
        if name.starts_with("/memfd:") {
            let seals = fcntl_get_seals(File::open(&link).unwrap()).unwrap();
            if !seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE) {
                in_ram.insert(fs::metadata(&link).unwrap().ino());
            }
        } else if name.starts_with('/') && name != "/dev/null" && name != format!("/proc/{runner}/pagemap") {
            // An imported layer shows the name that it was opened by.
            assert!(name.contains(".layer") || name.contains("/parts/"), "{name} is open");
            // The link's mode shows how the file was opened.
            files.extend((!metadata.permissions().readonly()).then_some(target));
        }
    }
    (files, in_ram)
}

#[test]
fn each_vm_of_a_daemon_without_root_has_landlock_and_limits_and_can_write_to_nothing_shared() {
    on_own_host("2G", || {
        let home = Home::fresh();
        let daemon = serve_as_nobody(&home);
        let parent = home.boot(&[]);
        let count = parent.start_counter();
        parent.note("shared");
        let child = parent.fork();
        let mut memory_tops = HashSet::new();
        for vm in [&parent, &child] {
            let (writable, in_ram) = writable_files(vm.socket().settled().runner_pid.unwrap());
            assert_eq!(in_ram.len(), 1, "all but its memory's top is sealed");
            assert!(in_ram.into_iter().all(|top| memory_tops.insert(top)), "two VMs have one top");
            let [top] = &writable[..] else { panic!("more than its top: {writable:?}") };
            assert!(top.parent().unwrap().ends_with(vm.inspect().vm_instance_id), "{}", top.display());
        }
        child.go_through(&["suspend", "start"]);
        assert_eq!(child.count(), count.plus(1));

        let limits = |vm: &ramet_tests::Vm| {
            let status = vm.socket().status();
            let group = status.cgroup.unwrap();
            let runner = status.runner_pid.unwrap();
            assert_eq!(status.landlock, Some(6));
            assert!(host::process_field(runner, "Uid").unwrap().starts_with(&NOBODY.to_string()));
            let read = |name| fs::read_to_string(group.join(name)).unwrap().trim().to_owned();
            assert_eq!(
                ["cgroup.procs", "cpu.max", "pids.max"].map(read),
                [&runner.to_string(), "600000 100000", "17"]
            );
            // With a CPU of quota for each thread, no seal or download can use up the guest's.
            assert!(host::process_field(runner, "Threads").unwrap().parse::<u32>().unwrap() <= 6);
            read("memory.max").parse::<u64>().unwrap()
        };
        let usual = (3 * 128 + 256) * MIB;
        assert_eq!(limits(&child), usual);
        assert!(limits(&parent) > usual, "the layer that it has filled comes on top");

        // What the packaged unit does when its daemon has died.
        let before = [&parent, &child].map(|vm| (vm.inspect().pid, limits(vm)));
        drop(daemon);
        fs::write(Path::new(GROUP).join("cgroup.subtree_control"), "-cpu -memory -pids").unwrap();
        let _daemon = start_in_group(&home);
        assert_eq!([&parent, &child].map(|vm| (vm.inspect().pid, limits(vm))), before);
        child.go_through(&["suspend", "start"]);
        assert_eq!((child.count(), limits(&child)), (count.plus(2), usual));

        let report: Value = home.json(&["doctor"]);
        for name in ["seccomp", "Landlock", "cgroup limits"] {
            let check =
                report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
            assert_eq!(check["status"], "ok", "{check}");
        }

        drop(child);
        drop(parent);
        wait_until("at most the last VM's group and the spares' are left", || {
            groups_of_vms() <= 1 + SPARE_VMMS
        });
    });
}
