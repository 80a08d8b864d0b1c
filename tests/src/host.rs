//! What a test looks at on the host: processes and files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use ramet_protocol::vmm::CONSOLE_FILE;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Job, text, wait_until};

/// Not in `/tmp`, which is often in memory.
pub fn scratch() -> TempDir {
    let parent = std::env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into());
    tempfile::Builder::new().prefix("ramet-test-").tempdir_in(parent).unwrap()
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// For a process that may have just ended by itself. Returns whether it had not.
pub fn signal_if_alive(pid: u32, signal: Signal) -> bool {
    is_alive(pid) && kill_process(Pid::from_raw(pid as i32).unwrap(), signal).is_ok()
}

/// SIGKILL, and the wait for it to take effect.
pub fn kill(pid: u32) {
    signal(pid, Signal::KILL);
    wait_until("a killed process is gone", || !is_alive(pid));
}

/// As [`kill`], for a process that may have just ended by itself. Returns whether it had not.
pub fn kill_if_alive(pid: u32) -> bool {
    let was_alive = signal_if_alive(pid, Signal::KILL);
    wait_until("a killed process is gone", || !is_alive(pid));
    was_alive
}

/// A zombie whose threads have all ended is not.
pub fn is_alive(pid: u32) -> bool {
    process_field(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
        || process_field(pid, "Threads").is_some_and(|threads| threads.parse::<u32>().unwrap() > 1)
}

/// A line of `/proc/PID/status`.
pub fn process_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn peak_memory_bytes(pid: u32) -> u64 {
    memory_bytes(pid, "VmHWM")
}

/// One of the sizes in `/proc/PID/status`.
pub fn memory_bytes(pid: u32, name: &str) -> u64 {
    process_field(pid, name).unwrap().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
}

fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn children(parent: u32) -> Vec<u32> {
    processes().filter(|pid| parent_of(*pid) == Some(parent)).collect()
}

pub fn parent_of(pid: u32) -> Option<u32> {
    process_field(pid, "PPid")?.parse().ok()
}

/// Each launcher of a VMM under `directory`, with its runner if it has one yet.
pub fn vmm_processes(directory: &Path) -> BTreeMap<u32, Option<u32>> {
    let mut vmms: BTreeMap<_, _> = vmms_under(directory).into_iter().map(|pid| (pid, None)).collect();
    for pid in processes().filter(|pid| arguments(*pid).contains("\0--runner\0")) {
        if let Some(runner) = parent_of(pid).and_then(|launcher| vmms.get_mut(&launcher)) {
            *runner = Some(pid);
        }
    }
    vmms
}

fn arguments(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default()
}

/// The VMMs that hold a folder under `directory`. One that was started ahead names none in its arguments.
pub fn vmms_under(directory: &Path) -> BTreeSet<u32> {
    let is_launcher = |pid: &u32| {
        process_field(*pid, "Name").is_some_and(|name| name == "ramet-vmm")
            && !arguments(*pid).contains("\0--runner\0")
    };
    let has_console = |pid: &u32| {
        let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let mut paths = files.filter_map(|file| fs::read_link(file.path()).ok());
        paths.any(|path| path.starts_with(directory) && text(&path).contains(CONSOLE_FILE))
    };
    processes().filter(is_launcher).filter(has_console).collect()
}

/// Everything under `directory`, at any depth, in order.
pub fn tree(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(directory).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths.into_iter().flat_map(|path| [path.clone()].into_iter().chain(tree(&path))).collect()
}

pub fn random_bytes(count: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    File::open("/dev/urandom").unwrap().take(count).read_to_end(&mut bytes).unwrap();
    bytes
}

/// Runs `check` while a stored file is changed by `damage`. The change is to a copy, since the file
/// may be a link to one that other VMs use.
pub fn with_damaged(path: &Path, damage: impl FnOnce(&File), check: impl FnOnce()) {
    let aside = scratch();
    let original = aside.path().join("original");
    fs::rename(path, &original).unwrap();
    Job::run(Command::new("cp").arg("--sparse=always").args([&original, path])).ok();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    damage(&File::options().read(true).write(true).open(path).unwrap());
    fs::set_permissions(path, fs::metadata(&original).unwrap().permissions()).unwrap();
    check();
    fs::rename(original, path).unwrap();
}

pub fn flip_bit(file: &File, offset: u64) {
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 0x10], offset).unwrap();
}

/// The file in `directory` that takes the most space.
pub fn largest_file(directory: &Path) -> PathBuf {
    tree(directory).into_iter().max_by_key(|path| path.metadata().unwrap().blocks()).unwrap()
}
