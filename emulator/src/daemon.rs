//! Runs the daemon in an emulated host, with its data on a disk in the real data directory.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::thread;

use ramet_protocol::net::HOST_ADDRESS_VARIABLE;
use ramet_protocol::parts::{self, GUEST_DIR_VARIABLE, PAGE_DIR_VARIABLE};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use signal_hook::iterator::Signals;

use crate::addresses::{own_addresses, report_new_addresses};
use crate::disk::Disk;
use crate::error::{Context, Result};
use crate::forwarder::Forwarder;
use crate::host::Host;
use crate::job::{DISK, Job, Kind, PROGRAMS, REAL_HOST};
use crate::link::{Frame, Listener, Message, Target};
use crate::real_disk::Reserve;

/// The daemon's data directory, as the emulated host sees it.
pub fn inner_home() -> PathBuf {
    Path::new(DISK).join("home")
}

/// Whether an emulated host keeps its data in this data directory.
pub fn has_disk(home: &Path) -> bool {
    disk_path(home).exists()
}

/// Whether this data directory's QEMU has been killed. Its supervisor learns that only once QEMU's
/// memory is freed, and until then accepts connections that nothing will answer.
pub fn is_losing_power(home: &Path) -> bool {
    let pending_signals = || {
        let pid: u32 = fs::read_to_string(pid_path(home)).ok()?.trim().parse().ok()?;
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
        u64::from_str_radix(mask.trim(), 16).ok()
    };
    pending_signals().is_some_and(|mask| mask & (1 << (SIGKILL - 1)) != 0)
}

/// Whether an emulated host has this data directory's disk, as one does for a while after its
/// supervisor has died.
pub fn is_disk_in_use(home: &Path) -> bool {
    fs::File::open(disk_path(home))
        .is_ok_and(|disk| matches!(disk.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
}

/// Whether this data directory's disk may hold guests whose kernel has jump labels, as that of 0.1.0 has.
/// On parallel CPUs, QEMU before 8.1 can crash those.
pub(crate) fn may_hold_old_kernels(home: &Path) -> bool {
    has_disk(home) && !parallel_mark(home).exists()
}

fn parallel_mark(home: &Path) -> PathBuf {
    home.join("emulated/parallel")
}

/// Where the tokens of a pod's AWS role are. That is under `/run`, of which an emulated host has its own.
fn token_directories(variables: impl Iterator<Item = (OsString, OsString)>) -> Vec<OsString> {
    let is_token = |name: &str| name.starts_with("AWS_") && name.ends_with("_TOKEN_FILE");
    let files = variables.filter(|(name, _)| name.to_str().is_some_and(is_token));
    files.filter_map(|(_, file)| Some(Path::new(&file).parent()?.canonicalize().ok()?.into())).collect()
}

fn pid_path(home: &Path) -> PathBuf {
    home.join("emulated/qemu.pid")
}

/// The file that holds an emulated host's data.
pub fn disk_path(home: &Path) -> PathBuf {
    home.join("emulated/disk.ext4")
}

pub struct Daemon<'a> {
    /// The real data directory, whose lock the caller holds.
    pub home: &'a Path,
    /// The arguments of `ramet` that serve [`inner_home`].
    pub args: Vec<OsString>,
    /// What to add to this process's environment for it.
    pub env: Vec<(OsString, OsString)>,
    /// Listeners here, each with where its connections go there.
    pub forwards: Vec<(Listener, Target)>,
    /// Gets the emulated host's standard error.
    pub log: &'a mut dyn std::io::Write,
    /// Runs on a thread of its own, to forward more as the daemon asks for it.
    pub attend: Box<dyn FnOnce(Forwarder) + Send>,
}

impl Daemon<'_> {
    /// Passes on the daemon's output and signals to stop it, and returns its last exit status.
    pub fn run(self) -> Result<u8> {
        let action = "start an emulated host";
        let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).cannot(action)?;
        // Creating the disk marks the directory as an emulated one, so first check that no part is missing.
        let kernel = parts::kernel().cannot(action)?;
        let vmm = parts::vmm().cannot(action)?;
        crate::find_qemu()?;
        crate::memory()?;
        let cpus = crate::cpus(Some(self.home))?;

        let path = disk_path(self.home);
        let directory = path.parent().unwrap_or(self.home);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        made.cannot(format_args!("create {}", directory.display()))?;
        if is_disk_in_use(self.home) {
            let pid_file = pid_path(self.home);
            let waiting = "waiting for the last emulated host to suspend its VMs";
            let _ = writeln!(self.log, "ramet: {waiting}; its pid is in {}", pid_file.display());
        }
        let reserve = Reserve::open(directory).cannot("set some disk space aside")?;
        if !path.exists() {
            let mark = parallel_mark(self.home);
            fs::write(&mark, "").cannot(format_args!("write {}", mark.display()))?;
        }
        let disk = Disk::persistent(&path)?;

        let mut job = Job::new(Kind::Daemon, format!("{PROGRAMS}/ramet").into(), self.args);
        job.needed.push(self.home.into());
        job.needed.extend([parts::guest_dir().into(), parts::page_dir().into()]);
        job.needed.extend(token_directories(std::env::vars_os()));
        job.real_addresses = own_addresses().cannot("list this host's addresses")?;
        job.env.extend(self.env);
        job.env.push(("RAMET_HOME".into(), inner_home().into()));
        job.env.push((GUEST_DIR_VARIABLE.into(), parts::guest_dir().into()));
        job.env.push((PAGE_DIR_VARIABLE.into(), parts::page_dir().into()));
        job.env.push((HOST_ADDRESS_VARIABLE.into(), REAL_HOST.to_string().into()));
        let mut host = Host::start(&kernel, cpus, &job, &[disk], &[vmm])?;
        host.monitor().and_then(|monitor| reserve.watch(host.link(), monitor)).cannot(action)?;

        let link = host.link();
        thread::Builder::new()
            .spawn(move || report_new_addresses(&link, job.real_addresses))
            .cannot(action)?;

        let forwarder = Forwarder(host.link());
        let forward = |(listener, target)| forwarder.forward(listener, target).cannot("forward a port");
        let listeners = self.forwards.into_iter().map(forward).collect::<Result<Vec<_>>>()?;
        thread::Builder::new().spawn(|| (self.attend)(forwarder)).cannot(action)?;
        let link = host.link();
        let stop = move || signals.forever().try_for_each(|_| link.send(&Frame::Message(Message::Stop)));
        thread::Builder::new().spawn(stop).cannot(action)?;

        let pid_file = pid_path(self.home);
        fs::write(&pid_file, format!("{}\n", host.pid()))
            .cannot(format_args!("write {}", pid_file.display()))?;
        let status = host.supervise(self.log);
        // Before QEMU is reaped, so that a client sees either this or `is_losing_power`.
        drop(listeners);
        let _ = fs::remove_file(pid_file);
        status
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_disk_without_the_mark_may_hold_old_kernels() {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join("emulated")).unwrap();
        let after = [disk_path, parallel_mark].map(|file| {
            let before = may_hold_old_kernels(home.path());
            fs::write(file(home.path()), "").unwrap();
            (before, may_hold_old_kernels(home.path()))
        });
        assert_eq!(after, [(false, true), (true, false)]);
    }

    #[test]
    fn the_directory_of_a_roles_token_stays_in_sight() {
        let variables =
            [("AWS_WEB_IDENTITY_TOKEN_FILE", "/dev/../run/token"), ("OTHER_TOKEN_FILE", "/dev/token")];
        let variables = variables.into_iter().map(|(name, file)| (name.into(), file.into()));
        assert_eq!(token_directories(variables), ["/run"]);
    }

    #[test]
    fn a_power_cut_shows_at_once() {
        let home = tempfile::tempdir().unwrap();
        assert!(!is_losing_power(home.path()));
        let mut process = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        fs::create_dir(home.path().join("emulated")).unwrap();
        fs::write(pid_path(home.path()), process.id().to_string()).unwrap();
        let before = is_losing_power(home.path());
        process.kill().unwrap();
        assert_eq!((before, is_losing_power(home.path())), (false, true));
        process.wait().unwrap();
    }
}
