//! The process that serves a VM's socket. It owns the VM's files and starts its runner.

mod api;
mod cgroup;
mod client;
mod config;
mod console;
mod disk;
mod fork;
mod freezer;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod home;
mod http;
mod merging;
mod network;
mod process;
mod progress;
mod refusals;
mod signals;
mod snapshot;
mod spare;
mod standby;
mod start;
mod upkeep;
mod vm;
mod working_set;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ramet_protocol::vmm::{End, Exit, Place, State, Status};
use ramet_snapshot::Context;

use crate::{Error, Result, lock};
use cgroup::Cgroup;
use client::Client;
use console::Console;
use freezer::Freezer;
use home::Home;
use process::Runner;
use progress::Progress;
pub use spare::CHILD_FLAG;
use spare::Spare;
use standby::Standby;
use upkeep::Upkeep;
use vm::Vm;

/// How often a kill checks whether the request before it has ended.
const KILL_POLL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Options {
    pub socket: Option<PathBuf>,
    pub config: Option<PathBuf>,
    pub dir: Option<PathBuf>,
    pub pool: Option<PathBuf>,
    pub cgroup: Option<PathBuf>,
    /// Whether a parent's launcher sends the VM on standard input.
    pub child: bool,
    /// Whether the socket and the directory are named on standard input.
    pub spare: bool,
    /// The snapshot that a spare gets ready for, in `dir`.
    pub standby: Option<PathBuf>,
}

struct Launcher {
    home: Home,
    console: Console,
    cgroup: Option<Cgroup>,
    upkeep: Upkeep,
    freezer: Freezer,
    progress: Progress,
    /// The network traffic of this VM's earlier runners, as each reported it when it ended.
    earlier_network_bytes: Mutex<Option<u64>>,
    /// A runner that was started ahead, for the VM's first start.
    spare_runner: Mutex<Option<Runner>>,
    standby: Mutex<Option<Standby>>,
    /// Set once a kill has arrived. From then on it is the kill that ends the process.
    is_killed: AtomicBool,
    /// Each request that changes the VM holds this lock, so they run one at a time.
    vm: Mutex<Option<Vm>>,
    /// Has a lock of its own, so that it can be read while a long request holds the VM's.
    status: Mutex<Status>,
}

/// Returns only if it cannot start; otherwise the process ends with the VM.
pub fn run(mut options: Options) -> Result<()> {
    process::prepare_self();
    if options.child || options.spare {
        process::leave_session();
    }
    if options.spare {
        spare::release_inherited(&mut options).doing("let go of what the process inherited")?;
    }
    let signals = signals::block()?;
    if options.child {
        return fork::become_child(options, signals);
    }
    let boot = options.config.as_deref().map(config::read).transpose()?;
    let spare = Spare::new(options.cgroup.as_deref())?;
    if let Some(snapshot) = &options.standby {
        return Launcher::new(spare, &options)?.stand_by(snapshot, signals);
    }
    if options.spare {
        match spare::read_place() {
            Ok(Some(place)) => options = options.at(place),
            none => {
                spare.dismiss();
                return none.map(drop);
            }
        }
    }
    let launcher = Launcher::new(spare, &options)?;
    if let Some(boot) = boot {
        launcher.console.attach_terminal();
        launcher.boot(&boot).inspect_err(|_| launcher.withdraw())?;
    } else if let Some(socket) = &options.socket {
        report_listening(socket).inspect_err(|_| launcher.withdraw())?;
    }
    launcher.serve(signals)
}

impl Options {
    fn at(self, place: Place) -> Self {
        Self { socket: Some(place.socket), dir: place.dir, ..self }
    }
}

/// Fails if the process that started this one has died, since nobody would then ever find this one.
fn report_listening(socket: &Path) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "listening on {}", socket.display())
        .doing("report that the socket is ready")?)
}

/// Reports trouble that no request is waiting to hear of. Unlike `eprintln!`, it survives a full disk.
pub fn warn(error: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "ramet-vmm: {error}");
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).doing("start a thread")?;
    Ok(())
}

impl Launcher {
    fn new(spare: Spare, options: &Options) -> Result<Self> {
        let claim = || -> Result<_> {
            let home = Home::claim(options)?;
            Ok((Console::new(home.folder.path()).inspect_err(|_| home.leave(None))?, home))
        };
        let (console, home) = match claim() {
            Ok(claimed) => claimed,
            Err(error) => {
                spare.dismiss();
                return Err(error);
            }
        };
        let Spare { upkeep, freezer, runner, cgroup } = spare;
        let path = cgroup.as_ref().map(|cgroup| cgroup.path().to_owned());
        let status = Status { pid: std::process::id(), cgroup: path, ..Status::default() };
        Ok(Self {
            home,
            console,
            cgroup,
            upkeep,
            freezer,
            progress: Progress::default(),
            earlier_network_bytes: Mutex::default(),
            spare_runner: Mutex::new(runner),
            standby: Mutex::default(),
            is_killed: AtomicBool::new(false),
            vm: Mutex::new(None),
            status: Mutex::new(status),
        })
    }

    fn serve(self, signals: signals::Signals) -> Result<()> {
        let launcher = Arc::new(self);
        let for_api = launcher.clone();
        let for_upkeep = launcher.clone();
        let started = spawn("api", move || for_api.accept_clients())
            .and_then(|()| spawn("upkeep", move || for_upkeep.keep_up()));
        if let Err(error) = started {
            launcher.end_process(&mut launcher.vm(), &Exit::Crashed { message: error.to_string() });
        }
        launcher.watch(signals)
    }

    fn vm(&self) -> MutexGuard<'_, Option<Vm>> {
        let vm = lock(&self.vm);
        self.progress.note_lock_taken();
        vm
    }

    fn vm_if_free(&self) -> Option<MutexGuard<'_, Option<Vm>>> {
        self.vm.try_lock().ok().inspect(|_| self.progress.note_lock_taken())
    }

    /// Takes the VM lock for a kill. If the lock's holder is waiting for the runner, the runner is killed to
    /// end that wait.
    fn vm_to_kill(&self) -> MutexGuard<'_, Option<Vm>> {
        self.is_killed.store(true, Ordering::SeqCst);
        loop {
            if let Some(vm) = self.vm_if_free() {
                return vm;
            }
            process::kill_awaited_runner();
            std::thread::sleep(KILL_POLL);
        }
    }

    /// Runs `action` under the VM lock. Fails if there is no VM.
    fn with_vm<T>(&self, action: impl FnOnce(&mut Vm) -> Result<T>) -> Result<T> {
        let result = action(self.vm().as_mut().ok_or_else(no_vm)?);
        self.upkeep.reschedule();
        result
    }

    /// As [`Self::with_vm`], but skips `action` if the client disconnects while it waits for the lock.
    fn with_vm_for<T>(&self, client: Client, action: impl FnOnce(&mut Vm) -> Result<T>) -> Result<T> {
        self.with_vm(|vm| client.check().and_then(|()| action(vm)))
    }

    fn set_paused(&self, vm: &mut Vm, paused: bool) -> Result<()> {
        vm.set_paused(paused)?;
        lock(&self.status).state = if paused { State::Paused } else { State::Running };
        Ok(())
    }

    fn status(&self) -> Status {
        // During a long request, the counters are as they last were.
        let (counters, progress) = match self.vm_if_free() {
            Some(vm) => (vm.as_ref().map(Vm::counters), self.progress.lock_count()),
            None => (None, self.progress.of_holder()),
        };
        let mut status = lock(&self.status);
        status.counters.extend(counters.into_iter().flatten());
        Status { progress: Some(progress), ..status.clone() }
    }

    /// Ends the VM and gives up the directory and the sockets. The process must then exit, with the
    /// lock still held.
    fn end(&self, vm: &mut Option<Vm>, exit: &Exit) {
        if let Some(vm) = vm.take() {
            vm.end(&self.home, exit);
        }
        self.end_waiting_runner();
        self.console.close();
        self.upkeep.refusals.write(self.home.folder.path());
        let end = End { exit: exit.clone(), network_bytes: *lock(&self.earlier_network_bytes) };
        self.home.leave((lock(&self.status).state != State::Empty).then_some(&end));
        self.cgroup.iter().for_each(Cgroup::sweep);
    }

    fn end_process(&self, vm: &mut Option<Vm>, exit: &Exit) -> ! {
        self.end(vm, exit);
        let failure = match exit {
            Exit::PoweredOff | Exit::Suspended | Exit::Killed => std::process::exit(0),
            Exit::Panicked => "the guest's kernel panicked",
            Exit::Crashed { message } => message,
        };
        warn(failure);
        std::process::exit(1)
    }

    /// Removes all traces of a VM that will not be started after all.
    fn withdraw(&self) {
        self.vm().take();
        self.end_waiting_runner();
        self.console.close();
        self.home.leave(None);
        self.cgroup.iter().for_each(Cgroup::sweep);
    }

    fn end_waiting_runner(&self) {
        lock(&self.spare_runner).take().into_iter().for_each(Runner::end);
        self.dismiss_standby();
    }
}

fn no_vm() -> Error {
    Error::wrong_state("there is no VM yet; boot or restore one first")
}
