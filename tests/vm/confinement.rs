//! What the process that runs a guest holds, as the host's kernel shows it.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use ramet_protocol::vmm::Status;
use ramet_tests::{host, shared};

fn check_threads(status: &Status) {
    // A container's own filter is inherited, so it is the number of them that tells.
    let inherited: u32 = host::process_field(status.pid, "Seccomp_filters").unwrap().parse().unwrap();
    let mut names = Vec::new();
    for task in fs::read_dir(format!("/proc/{}/task", status.runner_pid.unwrap())).unwrap() {
        let thread = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
        // The thread that warms a fork up may end meanwhile.
        let [Some(name), Some(no_new_privileges), Some(capabilities), Some(filters)] =
            ["Name", "NoNewPrivs", "CapPrm", "Seccomp_filters"]
                .map(|field| host::process_field(thread, field))
        else {
            continue;
        };
        // KVM's own workers are listed among the threads, and run no code of the process.
        if !name.starts_with("kvm-") {
            assert_eq!((no_new_privileges.as_str(), capabilities.trim_matches('0')), ("1", ""), "{name}");
            assert_eq!(filters, (inherited + 2).to_string(), "the process's and its own, in {name}");
            names.push(name);
        }
    }
    names.retain(|name| name != "warm-up");
    names.sort();
    assert_eq!(names, ["devices", "disk", "ramet-vmm", "vcpu0"]);
}

/// The files with a name that the runner can write to.
fn writable_files(runner: u32) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(format!("/proc/{runner}/fd")).unwrap() {
        let link = entry.unwrap().path();
        // A connection may end meanwhile.
        let (Ok(target), Ok(metadata)) = (fs::read_link(&link), fs::symlink_metadata(&link)) else {
            continue;
        };
        let name = target.to_str().unwrap();
        if name.starts_with("/memfd:") {
            let written = File::options().write(true).open(&link).and_then(|mut file| file.write(b"x"));
            assert_eq!(written.unwrap_err().kind(), ErrorKind::PermissionDenied, "a layer in RAM is sealed");
        } else if name.starts_with('/') && name != "/dev/null" {
            // An imported layer shows the name that it was opened by.
            assert!(name.contains(".layer") || name.contains("/parts/"), "{name} is open");
            // The link's mode shows how the file was opened.
            files.extend((!metadata.permissions().readonly()).then_some(target));
        }
    }
    files
}

#[test]
fn a_parent_and_its_fork_are_confined_and_can_write_to_nothing_that_they_share() {
    let parent = shared().boot(&[]);
    parent.note("shared");
    let child = parent.fork();
    for vm in [&parent, &child] {
        let status = vm.socket().settled();
        check_threads(&status);
        let [top] = &writable_files(status.runner_pid.unwrap())[..] else { panic!("more than its top") };
        assert!(top.parent().unwrap().ends_with(vm.inspect().vm_instance_id), "{}", top.display());
    }
}
