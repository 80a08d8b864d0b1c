//! Decides whether guests run on this machine's own KVM, by running one.
//!
//! That `/dev/kvm` opens is not enough: some hosts have one that makes vCPUs on a CPU with no
//! virtualization, and runs an ordinary kernel at a crawl or not at all.

use std::io::{PipeReader, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use ramet_protocol::environment::{VMM, is_emulated, restrict};
use ramet_protocol::parts;
use ramet_protocol::size::{MIB, Size};
use ramet_protocol::vmm::Boot;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};

use crate::initramfs::Initramfs;
use crate::tools::tie_to_this_thread;

const DEVICE: &str = "/dev/kvm";
/// What Linux prints when the probe's init has run: see [`exiting_program`].
const MARKER: &str = "Attempted to kill init! exitcode=0x00002a00";
const MAX_CONSOLE_BYTES: usize = 1 << 16;
/// How long the probe's guest may take. It needs well under a second, but a CPU with virtualization
/// extensions is given much longer.
const TIMEOUT_WITH_HARDWARE: Duration = Duration::from_secs(30);
const TIMEOUT_WITHOUT_HARDWARE: Duration = Duration::from_secs(4);

/// Why no guest runs natively.
#[derive(Debug, thiserror::Error)]
pub enum NoKvm {
    #[error("cannot open /dev/kvm: {0}")]
    Closed(io::Error),
    /// It is there, and this user may not open it. The number is its group.
    #[error("this user may not open /dev/kvm")]
    Forbidden(u32),
    #[error("a guest on /dev/kvm did not start within {} s", .0.as_secs())]
    TooSlow(Duration),
    #[error("a guest on /dev/kvm failed: {0}")]
    Failed(String),
    #[error("cannot try a guest on /dev/kvm: {0}")]
    Untried(String),
}

pub fn kvm_runs_guests() -> bool {
    probe_kvm().is_ok()
}

/// Runs a guest, unless this user has the verdict from earlier in this boot.
pub fn probe_kvm() -> Result<(), NoKvm> {
    fs::File::options().read(true).write(true).open(DEVICE).map_err(|error| match fs::metadata(DEVICE) {
        Ok(device) if error.kind() == io::ErrorKind::PermissionDenied => NoKvm::Forbidden(device.gid()),
        _ => NoKvm::Closed(error),
    })?;
    if is_emulated() {
        return Ok(());
    }
    let memo = Memo::find();
    match memo.as_ref().and_then(Memo::read) {
        Some(true) => return Ok(()),
        Some(false) => return Err(NoKvm::TooSlow(TIMEOUT_WITHOUT_HARDWARE)),
        None => {}
    }
    let hardware = cpu_has_virtualization();
    let untried = |cause: &dyn std::error::Error| NoKvm::Untried(cause.to_string());
    let vmm = parts::vmm().map_err(|cause| untried(&cause))?;
    let kernel = parts::kernel().map_err(|cause| untried(&cause))?;
    let timeout = if hardware { TIMEOUT_WITH_HARDWARE } else { TIMEOUT_WITHOUT_HARDWARE };
    let verdict = run_guest(&vmm, kernel, timeout).unwrap_or_else(|cause| Err(untried(&cause)));
    // Any other failure may come from a broken file or a busy moment, and be gone next time.
    let lasting = verdict.is_ok() || (!hardware && matches!(verdict, Err(NoKvm::TooSlow(_))));
    if let (true, Some(memo)) = (lasting, memo) {
        let _ = memo.write(verdict.is_ok());
    }
    verdict
}

/// Whether the CPU shows Intel VT-x or AMD-V.
pub fn cpu_has_virtualization() -> bool {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let flags = cpus.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
}

fn run_guest(vmm: &Path, kernel: PathBuf, timeout: Duration) -> io::Result<Result<(), NoKvm>> {
    let directory = tempfile::tempdir()?;
    let initrd = directory.path().join("initrd");
    let config = directory.path().join("boot.json");
    let mut archive = Initramfs::new()?;
    archive.add_bytes("init", &exiting_program())?;
    let mut archive = archive.finish()?;
    archive.rewind()?;
    io::copy(&mut archive, &mut fs::File::create(&initrd)?)?;
    let memory = Some(Size(128 * MIB));
    let boot = Boot { kernel: Some(kernel), initrd: Some(initrd), memory, ..Boot::default() };
    fs::write(&config, serde_json::to_vec(&boot)?)?;

    let (console, far_console) = io::pipe()?;
    let mut command = Command::new(vmm);
    restrict(&mut command, VMM).arg("--config").arg(config).env("TMPDIR", directory.path());
    command.stdin(Stdio::null()).stdout(far_console.try_clone()?).stderr(far_console);
    tie_to_this_thread(&mut command);
    let mut process = command.spawn()?;
    drop(command);
    let verdict = watch(console, timeout);
    let _ = kill_process_group(Pid::from_child(&process), Signal::KILL);
    process.wait()?;
    verdict
}

fn watch(mut console: PipeReader, timeout: Duration) -> io::Result<Result<(), NoKvm>> {
    let start = Instant::now();
    let mut text = String::new();
    while !text.contains(MARKER) {
        let left = timeout.saturating_sub(start.elapsed()).try_into().map_err(io::Error::other)?;
        let ready = || poll(&mut [PollFd::new(&console, PollFlags::IN)], Some(&left));
        if rustix::io::retry_on_intr(ready)? == 0 {
            return Ok(Err(NoKvm::TooSlow(timeout)));
        }
        let mut chunk = [0; 4096];
        let count = console.read(&mut chunk)?;
        if count == 0 || text.len() > MAX_CONSOLE_BYTES {
            let last = text.trim().lines().last().unwrap_or("ramet-vmm ended without a word");
            return Ok(Err(NoKvm::Failed(last.to_owned())));
        }
        text += &String::from_utf8_lossy(&chunk[..count]);
    }
    Ok(Ok(()))
}

/// The smallest proof of user space and system calls: an ELF executable that exits with status 42.
fn exiting_program() -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    const HEADERS: u64 = 64 + 56;
    // mov edi, 42; mov eax, 60 (exit); syscall
    const CODE: [u8; 12] = [0xbf, 42, 0, 0, 0, 0xb8, 60, 0, 0, 0, 0x0f, 0x05];
    let size = HEADERS + CODE.len() as u64;
    let mut elf = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    elf.extend([libc::ET_EXEC, libc::EM_X86_64].map(u16::to_le_bytes).concat());
    elf.extend(libc::EV_CURRENT.to_le_bytes());
    // The entry point, and the offsets of the program and section headers.
    elf.extend([BASE + HEADERS, 64, 0].map(u64::to_le_bytes).concat());
    // No flags; the sizes of the two headers; one segment; no sections.
    elf.extend([0, 0, 64, 56, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    elf.extend([libc::PT_LOAD, libc::PF_R | libc::PF_X].map(u32::to_le_bytes).concat());
    // The segment is the whole file: its offset, addresses, sizes and alignment.
    elf.extend([0, BASE, BASE, size, size, 4096].map(u64::to_le_bytes).concat());
    elf.extend(CODE);
    elf
}

/// The probe's result, cached on disk for one user until the next boot.
struct Memo {
    path: PathBuf,
    key: String,
}

impl Memo {
    fn find() -> Option<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        let cache = variable("RAMET_CACHE").or_else(|| Some(caches()?.join("ramet")))?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self { path: cache.join("kvm-probe"), key: format!("{} {} ", boot.trim(), geteuid().as_raw()) })
    }

    fn read(&self) -> Option<bool> {
        fs::read_to_string(&self.path).ok()?.strip_prefix(&self.key)?.trim().parse().ok()
    }

    fn write(&self, runs: bool) -> io::Result<()> {
        if let Some(parent) = self.path.parent() {
            fs::create_dir_all(parent)?;
        }
        fs::write(&self.path, format!("{}{runs}\n", self.key))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn the_probes_init_exits_with_the_status_in_the_marker() {
        let mut file = fs::File::from(memfd_create("init", MemfdFlags::CLOEXEC).unwrap());
        file.write_all(&exiting_program()).unwrap();
        let status = Command::new(format!("/proc/self/fd/{}", file.as_raw_fd())).status().unwrap();
        assert!(MARKER.ends_with(&format!("{:#010x}", status.code().unwrap() << 8)));
    }

    #[test]
    fn only_the_marker_passes() {
        let verdict = |text: &str, ends: bool| {
            let (console, mut guest) = io::pipe().unwrap();
            guest.write_all(text.as_bytes()).unwrap();
            let _open = (!ends).then_some(guest);
            watch(console, Duration::from_millis(if ends { 30_000 } else { 20 })).unwrap()
        };
        assert!(verdict(&format!("Kernel panic - not syncing: {MARKER}\n"), false).is_ok());
        assert!(matches!(verdict("Linux version", false), Err(NoKvm::TooSlow(_))));
        assert!(
            matches!(verdict("a\ntriple fault\n", true), Err(NoKvm::Failed(why)) if why == "triple fault")
        );
    }

    #[test]
    fn a_verdict_from_another_boot_does_not_count() {
        let directory = tempfile::tempdir().unwrap();
        let memo = |key: &str| Memo { path: directory.path().join("new/memo"), key: key.into() };
        memo("one ").write(false).unwrap();
        assert_eq!((memo("one ").read(), memo("two ").read()), (Some(false), None));
    }
}
