//! A spare that knows which snapshot it is likely to restore, and does all of that ahead but the guest's clocks
//! and the links to the layers. Any other start works as it does without a standby.

use std::io::Write;
use std::path::{Path, PathBuf};

use ramet_protocol::vmm::Restore;
use ramet_snapshot::memory::pages_to_copy_in;
use ramet_snapshot::{Capture, Context};
use rustix::process::{Pid, WaitStatus};

use super::signals::Signals;
use super::start::{Loaded, load_with_memory};
use super::vm::Vm;
use super::{Launcher, network, report_listening, spare, warn, working_set};
use crate::orders::Started;
use crate::stopwatch::Stopwatch;
use crate::{Error, Result, lock};

/// The most that a standby copies into memory of its own to load its snapshot (4 MiB).
const MAX_COPIED_PAGES: u64 = 1024;

pub struct Standby {
    snapshot: PathBuf,
    capture: Capture,
    loaded: Loaded,
    /// Whether the working set was guessed. The runner has then touched all of the memory, so this run cannot
    /// measure the real one.
    has_guessed: bool,
}

impl Standby {
    pub fn note_reaped(&mut self, pid: Pid, status: WaitStatus) {
        self.loaded.runner.note_reaped(pid, status);
    }

    fn suits(&self, request: &Restore) -> bool {
        let backend = &self.capture.machine.network.backend;
        request.snapshot.as_ref() == Some(&self.snapshot)
            && request.network.backend.as_ref().is_none_or(|wanted| wanted == backend)
            && self.loaded.runner.is_waiting()
    }
}

impl Launcher {
    /// Gets ready in its first directory, moves to the place that standard input names, and serves there.
    pub(super) fn stand_by(mut self, snapshot: &Path, signals: Signals) -> Result<()> {
        match self.load_standby(snapshot).and_then(|()| self.await_place()) {
            Ok(true) => self.serve(signals),
            unplaced => {
                self.withdraw();
                unplaced.map(drop)
            }
        }
    }

    fn load_standby(&self, snapshot: &Path) -> Result<()> {
        let capture = load_with_memory(snapshot)?;
        if capture.memory.as_ref().is_some_and(|saved| pages_to_copy_in(&saved.stack) > MAX_COPIED_PAGES) {
            let path = snapshot.display();
            return Err(Error::wrong_state(format_args!(
                "{path} is too scattered to stand by in little memory"
            )));
        }
        let conditions = self.start_conditions(&capture, true)?;
        let guess = capture.memory.as_ref().and_then(working_set::guess);
        let mut to_warm = capture.clone();
        let has_guessed = guess.is_some();
        if let Some((saved, guess)) = to_warm.memory.as_mut().zip(guess) {
            saved.working_set = guess;
        }
        let loaded = self.load(self.take_runner(), &to_warm, conditions, true, &mut Stopwatch::start())?;
        *lock(&self.standby) = Some(Standby { snapshot: snapshot.to_owned(), capture, loaded, has_guessed });
        Ok(writeln!(std::io::stdout(), "standing by").doing("report that the process is ready")?)
    }

    /// False if standard input ends first.
    fn await_place(&mut self) -> Result<bool> {
        let Some(place) = spare::read_place()? else { return Ok(false) };
        let dir = place.dir.ok_or_else(|| Error::bad_request("a standby needs a directory to move to"))?;
        self.home.move_to(&dir, &place.socket)?;
        self.console.follow_to(&dir);
        report_listening(&place.socket).map(|()| true)
    }

    pub(super) fn take_standby(&self, request: &Restore) -> Option<Standby> {
        lock(&self.standby).take_if(|standby| standby.suits(request))
    }

    pub(super) fn finish_standby(
        &self,
        slot: &mut Option<Vm>,
        standby: Standby,
        request: &Restore,
    ) -> Result<()> {
        let Standby { capture, loaded, has_guessed, .. } = standby;
        let mut watch = Stopwatch::start();
        let finish = || {
            let capture = self.adopt(&network::with_change(capture, &request.network)?)?;
            let conditions = self.start_conditions(&capture, request.paused)?;
            watch.lap("openLayers");
            let started: Started = loaded.runner.ask(&conditions, &[])?;
            watch.lap_around("handOver", started.phases);
            Ok((loaded, capture))
        };
        let finished = finish();
        self.finish_start(slot, finished, request.paused, watch)?;
        slot.iter_mut().filter(|_| has_guessed).for_each(|vm| vm.schedule.working_set = None);
        Ok(())
    }

    pub(super) fn dismiss_standby(&self) {
        if let Some(standby) = lock(&self.standby).take() {
            standby.loaded.runner.end();
            self.home.folder.prune([]).unwrap_or_else(warn);
        }
    }
}
