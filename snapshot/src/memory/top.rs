//! The file in RAM that is mapped shared where the stack has large holes.

use std::fs::File;
use std::io;
use std::sync::Arc;

use super::Mapping;
use crate::{Draft, LayerId, PageSet, Pages, Runs, Stack, sparse};

pub struct Top {
    pub id: LayerId,
    /// Outside `pages` it holds what was copied for the next fork, which is not the guest's to see.
    pub file: Arc<File>,
    /// Where it is mapped: whole chunks. This changes only in a pause.
    pub pages: PageSet,
    /// The part of `pages` that has not been given huge pages.
    pub small: PageSet,
    /// The part of `small` that the guest was seen to have begun on.
    pub begun: PageSet,
    /// The pages, here or elsewhere, that were released since the memory last took them in.
    pub released: PageSet,
}

impl Top {
    /// `holes` must be zeros already.
    pub fn map(draft: Draft, holes: &Runs, mapping: &Mapping) -> io::Result<Self> {
        holes.iter().try_for_each(|hole| mapping.map_shared(hole, &draft.file))?;
        let pages: PageSet = holes.iter().collect();
        let (begun, released) = Default::default();
        Ok(Self { id: draft.id, file: Arc::new(draft.file), small: pages.clone(), pages, begun, released })
    }

    /// The pages among `within` that the guest may have written.
    pub fn data(&self, within: Pages) -> io::Result<Runs> {
        let mut data = Runs::default();
        for mapped in self.pages.runs_within(within) {
            sparse::data_runs(&self.file, mapped)?.iter().for_each(|run| data.push(run));
        }
        Ok(data)
    }

    pub fn note_emptied(&mut self, pages: Pages) {
        self.small.insert(pages);
        self.begun.remove(pages);
    }

    /// For chunks that have been mapped from elsewhere.
    pub fn leave(&mut self, pages: Pages) -> io::Result<()> {
        self.pages.runs_within(pages).try_for_each(|run| sparse::punch(&self.file, run))?;
        [&mut self.pages, &mut self.small, &mut self.begun].into_iter().for_each(|set| set.remove(pages));
        Ok(())
    }
}

/// The whole chunks in which `stack` has no page. The memory's last chunk may be short.
pub fn holes(stack: &Stack, chunk_pages: u64) -> Runs {
    let end_of = |hole: Pages| match hole.end {
        end if end == stack.all().end => end,
        end => end / chunk_pages * chunk_pages,
    };
    let holes = stack.pieces(stack.all()).filter(|(_, layer)| layer.is_none());
    holes.map(|(hole, _)| Pages::new(hole.start.next_multiple_of(chunk_pages), end_of(hole))).collect()
}
