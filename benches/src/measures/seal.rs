//! A seal of rewritten pages with no KVM, which can be timed on the real CPU of any host.

use std::sync::mpsc::{self, Sender};
use std::time::Instant;
use std::{io, thread};

use anyhow::{Result, ensure};
use ramet_protocol::size::MIB;
use ramet_snapshot::memory::{Destination, Grain, Guest, Memory, PageMap};
use ramet_snapshot::{Draft, PAGE_SIZE, PageSet, Stack};

use super::steps::millis;
use crate::host;
use crate::lab::Lab;
use crate::race::{Contestant, race};
use crate::report::{Row, Target};

pub const NAME: &str = "seal";
const PAGES: u64 = 256 * MIB / PAGE_SIZE;
const DEFAULT_RUNS: usize = 20;

/// A guest that writes nothing during the seal.
struct QuietGuest {
    helper: Sender<()>,
}

impl Guest for QuietGuest {
    fn set_logging(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn drain(&self, _: &mut PageSet) -> io::Result<()> {
        Ok(())
    }

    fn while_stopped(&self, work: &mut dyn FnMut()) {
        work();
    }

    fn wake_helper(&self) {
        let _ = self.helper.send(());
    }
}

/// An emulated host leaves this to the process outside it.
pub fn run(lab: &Lab) -> Vec<Row> {
    if host::is_emulated() { Vec::new() } else { vec![row(Some(lab.runs_or(DEFAULT_RUNS)))] }
}

pub fn row(runs: Option<usize>) -> Row {
    /// Each returns what is to be freed off the clock.
    type SealMethod = fn(&mut Memory, &QuietGuest) -> Result<Option<Draft>>;
    let mut contestants =
        [("Ramet", seal as SealMethod), ("pwrite", pwrite)].map(|(name, way)| Contestant::new(name, Ok(way)));
    let [times] = race(runs.unwrap_or(DEFAULT_RUNS), &mut contestants, |way| {
        let (mut memory, guest) = rewritten()?;
        let start = Instant::now();
        let _layer = way(&mut memory, &guest)?;
        Ok([millis(start.elapsed())])
    });
    Row::times("a seal of 256 MiB rewritten, on the real CPU", &times, 1, Target::RatioAtMost(1.0 / 3.0))
}

/// A memory whose every page has been written over a layer.
fn rewritten() -> Result<(Memory, QuietGuest)> {
    let stack = Stack::zeros(PAGES);
    let grain = Grain::of(&stack);
    let mut memory = Memory::new(stack, Draft::in_ram(PAGES)?, PageMap::of_this_process()?, grain)?;
    let (helper, words) = mpsc::channel();
    let handle = memory.handle();
    thread::Builder::new().spawn(move || words.iter().for_each(|()| handle.help()))?;
    let guest = QuietGuest { helper };
    let write = |memory: &Memory, byte| (0..PAGES).for_each(|page| memory.mapping().write(page, &[byte]));
    write(&memory, 1);
    sealed_pages(&mut memory, &guest)?;
    write(&memory, 2);
    Ok((memory, guest))
}

/// Returns how many it has copied.
fn sealed_pages(memory: &mut Memory, guest: &QuietGuest) -> Result<u64> {
    let sealing = memory.begin_seal(Destination::Top { next: Draft::in_ram(PAGES)? }, guest)?;
    let sealed = sealing.capture(guest)?.finish()?;
    Ok(sealed.pages_copied_before_pause + sealed.pages_copied_in_pause)
}

fn seal(memory: &mut Memory, guest: &QuietGuest) -> Result<Option<Draft>> {
    ensure!(sealed_pages(memory, guest)? == PAGES, "the seal has left pages out");
    Ok(None)
}

fn pwrite(memory: &mut Memory, _: &QuietGuest) -> Result<Option<Draft>> {
    let layer = Draft::in_ram(PAGES)?;
    memory.mapping().store(memory.mapping().all(), &layer.file)?;
    Ok(Some(layer))
}
