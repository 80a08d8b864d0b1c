//! What all measures share: the options, the programs, the guest's parts and the scratch space.

use std::env;
use std::fmt::Display;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use ramet_emulator::THROTTLED_DIR_VARIABLE;
use ramet_protocol::parts;
use ramet_protocol::size::Size;
use serde_json::Value;
use tempfile::TempDir;

use crate::host::{self, THROTTLE};
use crate::options::{FIRECRACKER_VARIABLE, Options, Selection};
use crate::products::daemon::Daemon;
use crate::products::product::Product;
use crate::report::{Report, Row};
use crate::timeline::{Step, millis};
use crate::{files, wait};

const EMULATED_RUNS: usize = 5;
const EMULATED_LONG_RUNS: usize = 3;
const NATIVE_RUNS: usize = 20;
const IMAGE: &str = "image";

pub struct Lab {
    options: Options,
    selection: Selection,
    pub runs: usize,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
    pub image: PathBuf,
    pub ramet: PathBuf,
    pub vmm: PathBuf,
    pub firecracker: Option<PathBuf>,
    pub qemu: Option<PathBuf>,
    pub start: Instant,
    /// Comes before the scratch space, which it must not outlive.
    daemon: Shared<Daemon>,
    pub idle_snapshot: Shared<Value>,
    scratch: TempDir,
    host: String,
    notes: Mutex<Vec<String>>,
    steps: Mutex<Vec<Step>>,
}

/// A value that is made on first use, and shared by all measures. A failure is kept, and not retried.
pub struct Shared<T>(OnceLock<Result<T, String>>);

impl<T> Shared<T> {
    pub fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let made = self.0.get_or_init(|| make().map_err(|error| format!("{error:#}")));
        made.as_ref().map_err(|reason| anyhow!("{reason}"))
    }
}

impl Lab {
    pub fn new(options: Options, selection: Selection) -> Result<Self> {
        // /tmp is often in memory.
        let parent = options.dir.clone().or_else(|| env::var_os("TMPDIR").map(PathBuf::from));
        let scratch = files::scratch_in(&path::absolute(parent.unwrap_or_else(|| "/var/tmp".into()))?)?;
        let stage = |from: PathBuf, name: &str| {
            let to = scratch.path().join(name);
            match options.image_extents.as_ref().filter(|_| name == IMAGE) {
                Some(extents) => files::copy_extents(&from, &to, extents)?,
                None => files::copy_sparse(&from, &to)?,
            }
            fs::set_permissions(&to, Permissions::from_mode(0o555))?;
            anyhow::Ok(to)
        };
        // An emulated host would fetch them from the real one while the clock runs.
        let program = |from, name| if host::is_emulated() { stage(from, name) } else { Ok(from) };
        // The daemon looks for it beside itself, as for the VMM.
        program(parts::fetcher()?, "ramet-fetch")?;
        Ok(Self {
            runs: options.runs.unwrap_or(if host::is_emulated() { EMULATED_RUNS } else { NATIVE_RUNS }),
            kernel: stage(parts::kernel()?, "vmlinux")?,
            initrd: stage(parts::initrd()?, "initrd")?,
            image: stage(parts::default_image()?, IMAGE)?,
            ramet: program(env::current_exe()?, "ramet")?,
            vmm: program(parts::vmm()?, "ramet-vmm")?,
            firecracker: firecracker()?.map(|path| program(path, "firecracker")).transpose()?,
            qemu: ramet_emulator::find_qemu().ok(),
            host: host::describe()?,
            start: Instant::now(),
            daemon: Shared(OnceLock::new()),
            idle_snapshot: Shared(OnceLock::new()),
            notes: Mutex::default(),
            steps: Mutex::default(),
            options,
            selection,
            scratch,
        })
    }

    pub fn wants(&self, measure: &str) -> bool {
        self.selection.measures.contains(&measure)
    }

    /// Whether the rows that are in neither table of targets are wanted too.
    pub fn wants_other_rows(&self) -> bool {
        self.selection.has_other_rows
    }

    /// The runs of a measure that writes hundreds of MiB in each, which takes an emulated host long.
    pub fn long_runs(&self) -> usize {
        if self.options.runs.is_some() || !host::is_emulated() {
            return self.runs;
        }
        self.note(format!("Forks of a guest with 256 MiB or more in use have {EMULATED_LONG_RUNS} runs."));
        EMULATED_LONG_RUNS
    }

    /// For a measure with a default of its own.
    pub fn runs_or(&self, default: usize) -> usize {
        self.options.runs.unwrap_or(default)
    }

    /// The daemon that the measures share.
    pub fn daemon(&self) -> Result<&Daemon> {
        self.daemon.get_or_make(|| self.start_daemon())
    }

    /// Starts a daemon for one measure alone.
    pub fn start_daemon(&self) -> Result<Daemon> {
        Daemon::start(&self.ramet, self.scratch())
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Where the cold resume keeps its files. The report says what kind of disk that is.
    pub fn slow_dir(&self) -> PathBuf {
        if let Some(directory) = self.options.slow_dir.as_ref().and_then(|path| path::absolute(path).ok()) {
            self.note("The cold resume reads from the disk that --slow-dir named.");
            directory
        } else if let Some(directory) = env::var_os(THROTTLED_DIR_VARIABLE) {
            let bytes = Size(THROTTLE.bytes_per_second);
            let operations = THROTTLE.operations_per_second;
            self.note(format!("The cold disk is throttled to {bytes} and {operations} requests a second."));
            directory.into()
        } else {
            self.note("The cold disk is not throttled; --slow-dir names one that is.");
            self.scratch().to_owned()
        }
    }

    /// Whether a peer is installed. The report says which version it is, or that it is left out.
    pub fn has(&self, peer: Product) -> bool {
        let (program, remedy) = match peer {
            Product::Ramet | Product::Daemon(_) => return true,
            Product::Firecracker(_) => (&self.firecracker, format!("{FIRECRACKER_VARIABLE} is not set")),
            Product::Qemu(_) => (&self.qemu, "qemu-system-x86_64 is not on PATH".to_owned()),
        };
        self.note(match program {
            Some(program) => format!("Peer: {}.", version(program).unwrap_or_else(|| peer.name().to_owned())),
            None => format!("The comparison with {} is left out: {remedy}.", peer.name()),
        });
        program.is_some()
    }

    pub fn note(&self, note: impl Into<String>) {
        let note = note.into();
        let mut notes = self.notes.lock().unwrap_or_else(PoisonError::into_inner);
        if !notes.contains(&note) {
            say(&note);
            notes.push(note);
        }
    }

    pub fn is_verbose(&self) -> bool {
        self.options.verbose
    }

    pub fn log(&self, message: impl Display) {
        if self.is_verbose() {
            say(format_args!("    {message}"));
        }
    }

    /// Keeps a step for the trace, and returns its milliseconds.
    pub fn record(&self, step: Step) -> f64 {
        self.log(&step);
        let time = millis(step.parts.total());
        self.steps.lock().unwrap_or_else(PoisonError::into_inner).push(step);
        time
    }

    pub fn into_report(self, rows: Vec<Row>) -> Report {
        let emulated_on = host::is_emulated().then(|| "another machine".to_owned());
        Report {
            host: self.host,
            emulated_on,
            runs: self.runs,
            notes: self.notes.into_inner().unwrap_or_else(PoisonError::into_inner),
            rows,
            steps: self.steps.into_inner().unwrap_or_else(PoisonError::into_inner),
        }
    }
}

pub fn firecracker() -> Result<Option<PathBuf>> {
    let Some(path) = env::var_os(FIRECRACKER_VARIABLE).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    ensure!(
        Path::new(&path).is_file(),
        "{FIRECRACKER_VARIABLE} names {}, which is not a file",
        path.display()
    );
    Ok(Some(path::absolute(path)?))
}

fn version(program: &Path) -> Option<String> {
    let mut command = Command::new(program);
    let output = wait::at_most(wait::timeout(), move || command.arg("--version").output()).ok()?.ok()?;
    Some(String::from_utf8_lossy(&output.stdout).lines().next()?.to_owned())
}

pub fn say(message: impl Display) {
    // There is nowhere left to report a failure of this.
    let _ = io::stderr().write_all(format!("{message}\n").as_bytes());
}
