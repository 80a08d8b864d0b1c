//! The self-test's own data directory and daemon, which it drives through the `ramet` command.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use ramet_base::home::Home;
use ramet_protocol::api::Vm;
use ramet_protocol::environment::{CHECK_SEALS_VARIABLE, EMULATE_VARIABLE, PROGRAM, VMM, restrict};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

/// Tells a hang from a slow emulated host.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(10);
const LOG_LINES: usize = 15;
/// Of Ramet's own variables, none that names another daemon, a bucket or an address to listen on.
const VARIABLES: &[&str] = &["HOME", "XDG_*", "RAMET_CACHE", "RAMET_EMULATOR_*", "QEMU_MODULE_DIR"];

/// Its VMs, its daemon and its files go when it is dropped.
pub struct Lab {
    program: PathBuf,
    directory: TempDir,
    emulated: bool,
    is_interrupted: Arc<AtomicBool>,
}

impl Lab {
    pub fn start(home: &Home, emulated: bool) -> Result<Self> {
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        home.create()?;
        let directory = tempfile::Builder::new().prefix("self-test-").tempdir_in(home.path());
        let directory = directory.with_context(|| format!("cannot write to {}", home.path().display()))?;
        Ok(Self { program: env::current_exe()?, directory, emulated, is_interrupted })
    }

    /// Returns what the command prints, without the space around it.
    pub fn ramet(&self, args: &[&str]) -> Result<String> {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| self.directory.path().join(name));
        let mut command = Command::new(&self.program);
        restrict(&mut command, &[PROGRAM, VMM, VARIABLES].concat());
        command.env("RAMET_HOME", self.directory.path()).env(CHECK_SEALS_VARIABLE, "1");
        command.envs(self.emulated.then_some((EMULATE_VARIABLE, "1")));
        // In a group of its own, so that a second Ctrl-C does not end the cleaning up.
        command.args(args).process_group(0).stdin(Stdio::null());
        let mut child =
            command.stdout(fs::File::create(&stdout)?).stderr(fs::File::create(&stderr)?).spawn()?;
        let start = Instant::now();
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            if start.elapsed() > COMMAND_TIMEOUT {
                child.kill().and_then(|()| child.wait())?;
                bail!("no answer in {} s", COMMAND_TIMEOUT.as_secs());
            }
            thread::sleep(POLL);
        };
        ensure!(!self.is_interrupted.swap(false, Ordering::SeqCst), "interrupted");
        let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        ensure!(status.success(), "{} ({status})", read(stderr)?);
        Ok(read(stdout)?)
    }

    pub fn exec(&self, vm: &str, script: &str) -> Result<String> {
        self.ramet(&["vm", "exec", vm, script])
    }

    /// The last lines of the daemon's logs, and of each VM's console.
    pub fn logs(&self) -> BTreeMap<String, String> {
        let file = |name: &str| (name.to_owned(), fs::read_to_string(self.directory.path().join(name)).ok());
        let console = |vm: String| (format!("{vm} console"), self.ramet(&["vm", "logs", &vm]).ok());
        let logs =
            [file("daemon.log"), file("vmm.log")].into_iter().chain(self.vms().into_iter().map(console));
        let tail = |log: String| {
            let lines: Vec<_> = log.lines().collect();
            lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
        };
        logs.filter_map(|(name, log)| Some((name, tail(log?)))).collect()
    }

    fn vms(&self) -> Vec<String> {
        let listed = self.ramet(&["--json", "vm", "list"]).unwrap_or_default();
        let vms: Vec<Vm> = serde_json::from_str(&listed).unwrap_or_default();
        vms.iter().map(|vm| vm.id.to_string()).collect()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for vm in self.vms() {
            let _ = self.ramet(&["vm", "delete", &vm]);
        }
        let _ = self.ramet(&["shutdown"]);
    }
}
