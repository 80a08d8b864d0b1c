//! What `ramet doctor` looks at.

use std::fs;
use std::path::Path;

use ramet_base::home::Home;
use ramet_emulator::{self as emulator, NoKvm};
use ramet_protocol::environment::is_emulated;
use ramet_protocol::parts;
use ramet_protocol::size::GIB;
use rustix::fs::{Access, access, statvfs};
use rustix::process::{Resource, getrlimit};

use super::report::{Check, Report, Status};
use crate::daemon::emulated::{check_nothing_is_hidden, how_to_open_kvm, is_asked_for};

/// Room to suspend a few VMs of the usual sizes.
const WANTED_FREE_BYTES: u64 = 4 * GIB;
/// Linux's default. A resumed VM maps its memory in up to a few thousand pieces.
const WANTED_MAP_COUNT: u64 = 65_530;
/// The daemon holds descriptors for each VM, and a VMM one for each layer.
const WANTED_OPEN_FILES: u64 = 4096;

pub fn examine() -> Report {
    let home = Home::from_env();
    let native = emulator::probe_kvm();
    let is_chosen = home.as_ref().is_ok_and(|home| emulator::has_disk(home.path()) || is_asked_for(home));
    let emulated = is_chosen || native.is_err();
    let path = home.as_ref().ok().map(Home::path);
    let mut checks = vec![kvm(native, is_chosen), emulation(emulated, path), guest_parts()];
    checks.push(match &home {
        Ok(home) => data_directory(home, emulated),
        Err(error) => Check::failed("data directory", Status::Error, error, "set RAMET_HOME"),
    });
    checks.extend(home.as_ref().ok().map(super::records::examine));
    checks.extend([map_count(), open_files()]);
    checks.extend(super::confinement::examine(home.as_ref().ok(), emulated));
    checks.extend(super::images::examine());
    if !emulated {
        checks.extend(super::speed::examine(path));
    }
    Report::new(emulated || is_emulated(), checks)
}

fn kvm(native: Result<(), NoKvm>, is_emulation_chosen: bool) -> Check {
    let why = match native {
        Ok(()) if is_emulation_chosen => {
            let detail = "/dev/kvm runs guests, but this data directory uses an emulated host";
            let fix = "turn `emulate` off; if the directory has an emulated disk, run ramet move-to-native";
            return Check::failed("KVM", Status::Warning, detail, fix);
        }
        Ok(()) => return Check::passed("KVM", "/dev/kvm runs guests"),
        Err(why) => why,
    };
    let fix = match &why {
        NoKvm::Forbidden(group) => {
            let status = if is_emulation_chosen { Status::Warning } else { Status::Error };
            return Check::failed("KVM", status, &why, how_to_open_kvm(*group));
        }
        NoKvm::Untried(_) => "fix that, then run ramet doctor again",
        _ if !emulator::cpu_has_virtualization() => {
            "this CPU shows neither VT-x nor AMD-V; turn it on in the firmware or, in a VM, turn on nested \
             virtualization"
        }
        NoKvm::Closed(_) => "load kvm_intel or kvm_amd with modprobe; give a container --device /dev/kvm",
        NoKvm::TooSlow(_) | NoKvm::Failed(_) => {
            "end any other hypervisor, and look for KVM's errors in dmesg"
        }
    };
    Check::failed("KVM", Status::Warning, why, fix)
}

fn emulation(needed: bool, home: Option<&Path>) -> Check {
    let name = "emulated host";
    let status = if needed { Status::Error } else { Status::Warning };
    let size = emulator::cpus(home)
        .and_then(|cpus| Ok(format!("{cpus} of the CPUs and up to {}", emulator::memory()?)));
    match (emulator::find_mke2fs().and_then(|_| emulator::find_qemu()), size) {
        (Ok(qemu), Ok(size)) => Check::passed(name, format!("{}, with {size}", qemu.display())),
        (Err(_), _) if !needed => Check::passed(name, "not installed, and not needed"),
        (Err(error), _) => Check::failed(name, status, error, "sudo apt install qemu-system-x86 e2fsprogs"),
        (_, Err(error)) => Check::failed(name, status, error, "unset that variable"),
    }
}

fn guest_parts() -> Check {
    let name = "guest parts";
    let found = [parts::vmm(), parts::kernel(), parts::initrd(), parts::default_image()];
    match found.into_iter().find_map(Result::err) {
        None => Check::passed(name, parts::guest_dir().display()),
        Some(missing) => Check::failed(
            name,
            Status::Error,
            format!("{} is missing", missing.path.display()),
            missing.remedy,
        ),
    }
}

fn data_directory(home: &Home, emulated: bool) -> Check {
    let name = "data directory";
    let path = home.path();
    if emulated && let Err(error) = check_nothing_is_hidden(home) {
        return Check::failed(name, Status::Error, error, "make KVM work, or set RAMET_HOME to another");
    }
    match free_bytes(path) {
        Err(error) => {
            let detail = format!("cannot write to {}: {error}", path.display());
            Check::failed(name, Status::Error, detail, "set RAMET_HOME to a directory of your own")
        }
        Ok(free) => {
            let detail = format!("{}, with {:.1} GiB free", path.display(), free as f64 / GIB as f64);
            let fix = "free some space, or set RAMET_HOME to a directory on a larger disk";
            at_least(name, free, WANTED_FREE_BYTES, detail, fix)
        }
    }
}

/// The space that a directory has, or would have if it were made.
fn free_bytes(path: &Path) -> std::io::Result<u64> {
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(path);
    // The dot makes a file in the directory's place an error.
    access(existing.join("."), Access::WRITE_OK | Access::EXEC_OK)?;
    let space = statvfs(existing)?;
    Ok(space.f_bavail.saturating_mul(space.f_frsize))
}

fn map_count() -> Check {
    let name = "vm.max_map_count";
    match fs::read_to_string("/proc/sys/vm/max_map_count").ok().and_then(|text| text.trim().parse().ok()) {
        Some(count) => {
            at_least(name, count, WANTED_MAP_COUNT, count, format!("sudo sysctl {name}={WANTED_MAP_COUNT}"))
        }
        None => Check::failed(name, Status::Warning, "cannot be read", "mount /proc"),
    }
}

fn open_files() -> Check {
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let fix =
        format!("raise the hard limit to {WANTED_OPEN_FILES} or more, in limits.conf or by LimitNOFILE");
    at_least("open files", most, WANTED_OPEN_FILES, format!("up to {most} for each process"), fix)
}

fn at_least(name: &'static str, value: u64, wanted: u64, detail: impl ToString, fix: impl ToString) -> Check {
    if value >= wanted {
        Check::passed(name, detail)
    } else {
        Check::failed(name, Status::Warning, detail, fix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_data_directory_need_not_exist_but_cannot_be_under_a_file() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("file"), "").unwrap();
        let status = |path| data_directory(&Home::at(&root.path().join(path)).unwrap(), false).status;
        assert_ne!(status("new/home"), Status::Error);
        assert_eq!(status("file"), Status::Error);
        assert_eq!(status("file/home"), Status::Error);
        assert!(!root.path().join("new").exists());
    }
}
