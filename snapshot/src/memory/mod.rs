//! A VM's memory: a stack, under a top that takes the writes.
//!
//! The stack's layers are mapped privately, so a write over one makes a private page. Its large holes are
//! mapped shared from the *top*, a file in RAM, which a fork makes a layer without a copy.
//!
//! The rule that all of this keeps: memory equals its stack, except at the pages that were written or
//! released since the last seal. A written page is private or in the top, so the kernel can list them, and
//! the [`Guest`]'s log of writes is on only from a seal until the memory [rests](Memory::rest).

mod changes;
mod copy;
mod growth;
mod mapping;
mod page_map;
mod plan;
mod rebase;
mod seal;
mod top;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use changes::Changes;
use copy::Round;
pub use growth::Growth;
pub use mapping::Mapping;
pub use page_map::{Kind, PAGEMAP_SCAN, PageMap};
use plan::Plan;
pub use plan::{Grain, MAX_MAPPINGS, pages_to_copy_in, view};
pub use rebase::Rebase;
use rustix::mm::Advice;
pub use seal::{Captured, DENSE_ONE_IN, Destination, Sealed, Sealing};
use top::Top;

use crate::{Context, Draft, PageSet, Pages, Result, Runs, Stack};

/// The most that is held twice to make the next fork quick (1 GiB): once for pages that are copied ahead,
/// and once for a rebase that waits. The host cannot reclaim it.
const MAX_SPARE_PAGES: u64 = 1 << 18;

/// Whatever writes to the memory.
pub trait Guest {
    /// Starts or stops the log of writes.
    fn set_logging(&self, on: bool) -> io::Result<()>;
    /// Adds to `written` every page written since the log was started or last drained.
    fn drain(&self, written: &mut PageSet) -> io::Result<()>;
    /// Keeps the vCPUs still during `work`.
    fn while_stopped(&self, work: &mut dyn FnMut());
    /// Has another thread call [`Handle::help`] soon. No seal waits for that.
    fn wake_helper(&self);
}

pub struct Memory {
    shared: Arc<Shared>,
    stack: Stack,
    /// The layer that is mapped under each page. It lags behind `stack` from a seal until the next rebase.
    mapped: Stack,
    copied_in: u64,
    grain: Grain,
    changes: Changes,
    page_map: PageMap,
    is_logged: bool,
    /// A second mapping of the whole top, through which pages are copied into it.
    top_view: Option<Arc<Mapping>>,
    /// How many pages the last seal copied, until a rebase has freed them.
    hot_pages: u64,
    /// Set from a rebase's first step to its last. Until then, `mapped` does not name all that is mapped.
    partly_rebased: bool,
}

struct Shared {
    mapping: Mapping,
    top: Mutex<Top>,
    /// The copying that a helper can take part in.
    round: RwLock<Option<Round>>,
}

impl Shared {
    fn top(&self) -> MutexGuard<'_, Top> {
        self.top.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Memory {
    /// Maps `stack`, which is all zeros for a boot, and reads pages only if it has more pieces than `grain`
    /// allows. `top` is empty and in RAM, and `page_map` is this process's.
    pub fn new(stack: Stack, top: Draft, page_map: PageMap, grain: Grain) -> Result<Self> {
        let plan = Plan::new(stack.clone(), grain.max_mappings);
        let mapping = plan.map().doing("map the guest's memory")?;
        let holes = top::holes(&stack, grain.chunk_pages);
        let top = Top::map(top, &holes, &mapping).doing("map the guest's memory")?;
        Ok(Self {
            shared: Arc::new(Shared { mapping, top: Mutex::new(top), round: RwLock::default() }),
            mapped: plan.mapped().with_zeros(&holes),
            copied_in: plan.copied_pages(),
            stack,
            grain,
            changes: Changes::default(),
            page_map,
            is_logged: false,
            top_view: None,
            hot_pages: 0,
            partly_rebased: false,
        })
    }

    pub fn mapping(&self) -> &Mapping {
        &self.shared.mapping
    }

    /// How many mappings show the stack, and how many pages were copied in to keep them few.
    pub fn layout(&self) -> (usize, u64) {
        (self.mapped.pieces(self.mapped.all()).count(), self.copied_in)
    }

    pub fn is_logged(&self) -> bool {
        self.is_logged
    }

    pub fn handle(&self) -> Handle {
        Handle(self.shared.clone())
    }

    /// Takes the released pages out of the stack without a seal, and returns them.
    pub fn trim(&mut self) -> Runs {
        self.record_writes(&PageSet::default(), None);
        let released = std::mem::take(&mut self.changes.released).runs().collect();
        self.stack = self.stack.with_zeros(&released);
        released
    }

    /// For when no seal is expected soon. Frees what was copied ahead and, once a rebase has freed what the
    /// last seal copied, stops the log, under which KVM maps no huge page.
    pub fn rest(&mut self, guest: &impl Guest) -> Result<()> {
        self.discard_copies_in_top()?;
        if self.is_logged && self.hot_pages == 0 {
            self.is_logged = false;
            guest.set_logging(false).doing("stop the log of written pages")?;
        }
        Ok(())
    }

    /// The first page that differs from the stack. Right after a seal, and before anything writes
    /// again, there is none unless the seal has missed a write.
    pub fn first_difference(&self) -> Result<Option<u64>> {
        let expected = view(&self.stack, self.grain.max_mappings)?;
        // Reading a hole of the top would allocate it.
        let top = self.shared.top();
        let mut zeros = top.pages.clone();
        top.data(self.stack.all()).doing("scan the guest's memory")?.iter().for_each(|run| zeros.remove(run));
        let differs = |page: &u64| match zeros.contains(*page) {
            true => !expected.page_equals(*page, None),
            false => !expected.page_equals(*page, Some(self.mapping())),
        };
        // Most of a guest is a hole in both, and reading those would be most of the work.
        let mut holes = zeros.clone();
        for (piece, layer) in self.stack.pieces(self.stack.all()) {
            if layer.is_some() {
                holes.remove(piece);
            }
        }
        Ok(holes.gaps_within(self.stack.all()).flat_map(|pages| pages.start..pages.end).find(differs))
    }
}

/// The memory, for another thread.
pub struct Handle(Arc<Shared>);

impl Handle {
    pub fn mapping(&self) -> &Mapping {
        &self.0.mapping
    }

    /// Gives pages that the guest has freed back to the host. Afterwards they are zeros; on an error some
    /// are as they were. This works beside a seal that is copying, but not inside a pause.
    pub fn release(&self, pages: Pages) -> io::Result<()> {
        let mut top = self.0.top();
        for (piece, is_in_top) in top.pages.pieces(pages).collect::<Vec<_>>() {
            if is_in_top {
                self.0.mapping.advise(piece, Advice::LinuxRemove)?;
                top.note_emptied(piece);
            } else {
                // MADV_DONTNEED would bring back the layer's bytes, not zeros.
                self.0.mapping.map_private(piece, None)?;
            }
            top.released.insert(piece);
        }
        Ok(())
    }

    /// Takes part in a seal's copying, if one is under way.
    pub fn help(&self) {
        if let Some(round) = &*self.0.round.read().unwrap_or_else(PoisonError::into_inner) {
            while round.step(&self.0.mapping) {}
        }
    }
}
