//! A VM's memory: a stack, under private pages that take the writes.
//!
//! The rule that all of this keeps: memory equals its stack, except at the pages that were written
//! or released since the last seal. The caller reports writes through a [`WriteLog`].

mod mapping;
mod plan;
mod rebase;
mod seal;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use mapping::Mapping;
use plan::Plan;
pub use plan::{MAX_MAPPINGS, pages_to_copy_in};
pub use rebase::Rebase;
use rustix::mm::Advice;
pub use seal::{Captured, Sealed, Sealing};

use crate::{Context, Draft, PageSet, Pages, Result, Runs, Stack};

/// Knows which pages were written.
pub trait WriteLog {
    /// Adds to `written` every page written since the last call, and logs them afresh. It need not
    /// know of writes before the first seal.
    fn drain(&self, written: &mut PageSet) -> io::Result<()>;
}

pub struct Memory {
    shared: Arc<Shared>,
    backing: Backing,
    max_mappings: usize,
    /// Set from a rebase's first step to its last. Until then, `mapped` does not name all that is mapped.
    partly_rebased: bool,
}

enum Backing {
    /// Since boot: one shared file, which the first seal takes over without a copy.
    Fresh(Draft),
    /// `mapped` lags behind `stack` from a seal until the next rebase.
    Stacked { stack: Stack, mapped: Plan },
}

struct Shared {
    mapping: Mapping,
    changes: Mutex<Changes>,
}

#[derive(Default)]
struct Changes {
    /// Whether the mapping is a private one of a stack.
    private: bool,
    written: PageSet,
    /// Pages that are zeros, unless they were written afterwards.
    released: PageSet,
}

impl Shared {
    fn changes(&self) -> MutexGuard<'_, Changes> {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Memory {
    /// Zeros, for a VM that boots.
    pub fn fresh(draft: Draft, pages: u64) -> Result<Self> {
        let mapping = Mapping::new(pages).doing("reserve the guest's memory")?;
        mapping.map_shared(&draft.file).doing("map the guest's memory")?;
        // Only a hint, which most hosts ignore for a file in RAM.
        let _ = mapping.advise(mapping.all(), Advice::LinuxHugepage);
        let shared = Arc::new(Shared { mapping, changes: Mutex::default() });
        Ok(Self { shared, backing: Backing::Fresh(draft), max_mappings: MAX_MAPPINGS, partly_rebased: false })
    }

    /// Maps `stack`. It reads pages only if the stack has more than [`MAX_MAPPINGS`] pieces.
    pub fn on_stack(stack: Stack) -> Result<Self> {
        Self::with_max_mappings(stack, MAX_MAPPINGS)
    }

    pub fn with_max_mappings(stack: Stack, max_mappings: usize) -> Result<Self> {
        let mapping = Mapping::new(stack.all().count()).doing("reserve the guest's memory")?;
        let mapped = Plan::new(stack.clone(), max_mappings);
        mapped.apply_to_zeros(&mapping).doing("map the guest's memory")?;
        let changes = Mutex::new(Changes { private: true, ..Changes::default() });
        Ok(Self {
            shared: Arc::new(Shared { mapping, changes }),
            backing: Backing::Stacked { stack, mapped },
            max_mappings,
            partly_rebased: false,
        })
    }

    pub fn mapping(&self) -> &Mapping {
        &self.shared.mapping
    }

    /// Whether no seal has happened since boot, so that writes need no log yet.
    pub fn is_fresh(&self) -> bool {
        matches!(self.backing, Backing::Fresh(_))
    }

    /// How many mappings show the stack, and how many pages were copied in to keep them few.
    pub fn layout(&self) -> (usize, u64) {
        match &self.backing {
            Backing::Fresh(_) => (1, 0),
            Backing::Stacked { mapped, .. } => (mapped.mappings(), mapped.copied_pages()),
        }
    }

    pub fn handle(&self) -> Handle {
        Handle(self.shared.clone())
    }

    /// Takes the released pages out of the stack without a seal, and returns them.
    pub fn trim(&mut self) -> Runs {
        let Backing::Stacked { stack, .. } = &mut self.backing else { return Runs::default() };
        let released = std::mem::take(&mut self.shared.changes().released).runs().collect();
        *stack = stack.with_zeros(&released);
        released
    }

    /// The first page that differs from the stack. Right after a seal, and before anything writes
    /// again, there is none unless a write was missing from the log.
    pub fn first_difference(&self) -> Result<Option<u64>> {
        let Backing::Stacked { stack, .. } = &self.backing else { return Ok(None) };
        let expected = Self::on_stack(stack.clone())?;
        Ok((0..stack.all().end).find(|&page| !self.mapping().page_equals(page, Some(expected.mapping()))))
    }
}

/// The memory, for another thread.
pub struct Handle(Arc<Shared>);

impl Handle {
    pub fn mapping(&self) -> &Mapping {
        &self.0.mapping
    }

    /// Gives pages that the guest has freed back to the host. Afterwards they are zeros; on an error
    /// they are as they were. This works beside a seal that is copying, but not inside a pause.
    pub fn release(&self, pages: Pages) -> io::Result<()> {
        let mut changes = self.0.changes();
        if !changes.private {
            return self.0.mapping.advise(pages, Advice::LinuxRemove);
        }
        // MADV_DONTNEED would bring back the layer's bytes, not zeros.
        self.0.mapping.map_private(pages, None)?;
        changes.written.remove(pages);
        changes.released.insert(pages);
        Ok(())
    }
}
