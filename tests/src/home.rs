//! A data directory and its daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Instant;
use std::{env, fs, thread};

use ramet_protocol::api::{self, DaemonStatus};
use ramet_protocol::environment::CHECK_SEALS_VARIABLE;
use ramet_protocol::unix;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;

use crate::{Ended, Job, Vm, host, programs, text, wait_until};

/// Waits for the end of its input, which also comes if the tests exit or are interrupted.
const JANITOR: &str = r#"read -r _; timeout 150 "$0" shutdown >/dev/null 2>&1; rm -rf "$1""#;
pub(crate) const BASE: &str = "base";
/// So that a slow test takes no VM away, and a disk that other programs fill takes no cache. A cached boot
/// or a standby would be one more snapshot or process, at no certain time.
const SETTINGS: [(&str, &str); 3] =
    [("idleTimeoutSeconds", "86400"), ("storageBudget", "\"100%\""), ("startAhead", "false")];

pub struct Home {
    path: PathBuf,
    /// The process in whose mount namespace the programs run, and the directory's path there.
    namespace: Option<(u32, PathBuf)>,
    check_seals: bool,
    base_taken: OnceLock<Instant>,
    janitor: Mutex<Option<Job>>,
}

/// For the tests that need no daemon to themselves.
pub fn shared() -> &'static Home {
    static SHARED: LazyLock<Home> = LazyLock::new(Home::fresh);
    &SHARED
}

impl Home {
    /// Its first command starts the daemon.
    pub fn fresh() -> Self {
        Self::configured("")
    }

    /// A fresh directory with these lines in its `config.toml`.
    pub fn configured(toml: &str) -> Self {
        let home = Self::at(host::scratch().keep());
        home.configure(toml);
        home
    }

    /// For the daemon's next start. What the lines leave unsaid is as in `SETTINGS`.
    pub fn configure(&self, toml: &str) {
        let unsaid = SETTINGS.iter().filter(|(key, _)| !toml.contains(key));
        let lines: String = unsaid.map(|(key, value)| format!("{key} = {value}\n")).collect();
        fs::write(self.path.join("config.toml"), lines + toml).unwrap();
    }

    /// It has no configuration file, and need not exist.
    pub fn at(path: PathBuf) -> Self {
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR]).arg(programs().join("ramet")).arg(&path).process_group(0);
        let janitor =
            Job::start(janitor.env("RAMET_HOME", &path).env_remove("RAMET_URL").env_remove("RAMET_API_KEY"));
        Self {
            path,
            namespace: None,
            check_seals: true,
            base_taken: OnceLock::new(),
            janitor: Mutex::new(Some(janitor)),
        }
    }

    /// For a directory that only this process, and those in its mount namespace, see at this path.
    pub(crate) fn in_namespace_of(pid: u32, inside: PathBuf) -> Self {
        let mut home = Self::at(format!("/proc/{pid}/root{}", text(&inside)).into());
        home.namespace = Some((pid, inside));
        home
    }

    /// The directory as its daemon names it.
    pub fn daemons_path(&self) -> &Path {
        self.namespace.as_ref().map_or(&self.path, |(_, inside)| inside)
    }

    /// For guests that are too large, or sealed too often, to read whole each time.
    pub fn without_seal_checks(mut self) -> Self {
        self.check_seals = false;
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Any program, in the environment of a user of this directory.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths([programs()].into_iter().chain(env::split_paths(&inherited))).unwrap();
        let mut command = match &self.namespace {
            None => Command::new(program),
            Some((pid, _)) => {
                let user = if geteuid().is_root() { &[][..] } else { &["--user", "--preserve-credentials"] };
                let mut enter = Command::new("nsenter");
                enter.args(["--mount", "--target", &pid.to_string()]).args(user).arg(program);
                enter
            }
        };
        command
            .env("PATH", path)
            .env("RAMET_HOME", self.daemons_path())
            .env_remove("RAMET_URL")
            .env_remove("RAMET_API_KEY");
        command.envs(self.check_seals.then_some((CHECK_SEALS_VARIABLE, "1")));
        command
    }

    pub fn start(&self, args: &[&str]) -> Job {
        Job::start(self.command(programs().join("ramet")).args(args))
    }

    #[track_caller]
    pub fn ramet(&self, args: &[&str]) -> Ended {
        self.start(args).finish()
    }

    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self, args: &[&str]) -> T {
        serde_json::from_str(&self.ramet(&[&["--json"], args].concat()).ok()).unwrap()
    }

    #[track_caller]
    pub fn status(&self) -> DaemonStatus {
        self.json(&["status"])
    }

    #[track_caller]
    pub fn list(&self) -> Vec<api::Vm> {
        self.json(&["vm", "list"])
    }

    #[track_caller]
    pub fn create(&self, options: &[&str]) -> Vm<'_> {
        Vm::new(self, self.ramet(&[&["vm", "create"], options].concat()).ok())
    }

    /// Boots a small guest.
    #[track_caller]
    pub fn boot(&self, options: &[&str]) -> Vm<'_> {
        self.create(&[&["--memory", "128M", "--disk", "64M"], options].concat())
    }

    /// A small guest from a snapshot, so that one boot serves many tests.
    #[track_caller]
    pub fn vm(&self) -> Vm<'_> {
        self.base_taken();
        self.create(&["--snapshot", BASE])
    }

    /// When the snapshot behind [`Home::vm`] was taken.
    pub fn base_taken(&self) -> Instant {
        *self.base_taken.get_or_init(|| {
            self.ramet(&["vm", "snapshot", self.boot(&[]).id(), "--name", BASE]).ok();
            Instant::now()
        })
    }

    /// Ends the daemon but not its VMs, and starts another, for which all that is stored is an hour older.
    pub fn restart_an_hour_later(&self, toml: &str) {
        self.configure(toml);
        host::kill(self.daemon_pid());
        let age =
            "UPDATE vms SET used_at = used_at - 3600000; UPDATE snapshots SET used_at = used_at - 3600000";
        rusqlite::Connection::open(self.path.join("ramet.db")).unwrap().execute_batch(age).unwrap();
        self.status();
    }

    /// What the layers of VMs and snapshots take, without those of the kernel and the images.
    pub fn layer_bytes(&self) -> u64 {
        let files = |paths: Vec<PathBuf>| -> BTreeMap<u64, u64> {
            let found = paths.iter().filter_map(|path| path.metadata().ok());
            found.map(|file| (file.ino(), file.blocks() * 512)).collect()
        };
        let parts =
            files(["parts", "images"].iter().flat_map(|name| host::tree(&self.path.join(name))).collect());
        let mut stored = self.stored_files();
        stored.retain(|path| path.extension() == Some("layer".as_ref()));
        files(stored).iter().filter(|(inode, _)| !parts.contains_key(inode)).map(|(_, bytes)| bytes).sum()
    }

    pub fn snapshot_folder(&self, id: &str) -> PathBuf {
        self.path.join("snapshots").join(id)
    }

    /// The files of VMs and snapshots, and their sockets.
    pub fn stored_files(&self) -> Vec<PathBuf> {
        ["vms", "snapshots", "pool", "run"]
            .iter()
            .flat_map(|name| host::tree(&self.path.join(name)))
            .collect()
    }

    /// The daemon empties its pool in the background, just after a delete has returned.
    #[track_caller]
    pub fn assert_nothing_stored(&self) {
        let pool = self.path.join("pool");
        let left = self.stored_files();
        assert!(left.iter().all(|path| path.starts_with(&pool)), "{left:?}");
        wait_until("the pool is empty", || self.stored_files().is_empty());
    }

    /// Of the daemon that is running now; this starts none.
    #[track_caller]
    pub fn daemon_pid(&self) -> u32 {
        let stream = unix::connect(&self.path.join("ramet.sock")).expect("no daemon listens");
        rustix::net::sockopt::socket_peercred(&stream).unwrap().pid.as_raw_nonzero().get().unsigned_abs()
    }

    /// Of the emulated host that this directory's daemon started.
    #[track_caller]
    pub fn qemu_pid(&self) -> u32 {
        fs::read_to_string(self.path.join("emulated/qemu.pid")).unwrap().trim().parse().unwrap()
    }

    /// Waits until the VMMs that exist are just those of the listed VMs.
    #[track_caller]
    pub fn assert_no_orphans(&self) {
        wait_until("every VMM is listed or gone", || {
            self.status().vms.starting_count == 0 && {
                let listed: BTreeSet<_> = self.list().iter().filter_map(|vm| vm.pid).collect();
                listed == host::vmms_under(self.daemons_path())
            }
        });
    }

    /// What the logs say, for the report of a failed test.
    pub(crate) fn print_logs(&self) {
        for name in ["daemon.log", "vmm.log"] {
            let log = fs::read_to_string(self.path.join(name)).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            lines[lines.len().saturating_sub(4)..].iter().for_each(|line| eprintln!("{name}: {line}"));
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_logs();
        }
        self.janitor.get_mut().unwrap().take().map(Job::finish);
    }
}
