//! How a stack is laid into memory with a bounded number of mappings.

use std::io;

use super::mapping::{HUGE_PAGES, Mapping};
use crate::{Context, Pages, Result, Stack};

/// Well under Linux's default `vm.max_map_count` of 65,530, which freed pages also draw on.
pub const MAX_MAPPINGS: usize = 4096;

/// Limits on how finely a memory is divided into mappings.
#[derive(Clone, Copy, Debug)]
pub struct Grain {
    pub max_mappings: usize,
    /// The top is mapped, and becomes a layer, in aligned chunks of this size: a power of two.
    pub chunk_pages: u64,
}

impl Grain {
    /// A chunk is a huge page, or large enough that no guest can cut its top into too many mappings.
    pub fn of(stack: &Stack) -> Self {
        let chunk_pages = (stack.all().count() / MAX_MAPPINGS as u64).next_power_of_two().max(HUGE_PAGES);
        Self { max_mappings: MAX_MAPPINGS, chunk_pages }
    }

    /// What a seal copies at a time. It lies within one chunk.
    pub(super) fn region_pages(self) -> u64 {
        self.chunk_pages.min(HUGE_PAGES)
    }
}

/// Pages, and the index of the layer that they come from; `None` is zeros.
type Piece = (Pages, Option<usize>);

#[derive(Debug)]
pub struct Plan {
    stack: Stack,
    /// Covers every page, in order.
    mapped: Vec<Piece>,
    /// The pieces that differ from what is mapped under them, and are copied in.
    copied: Vec<Piece>,
}

impl Plan {
    /// Maps the largest pieces. The small ones between them are cut into short stretches. Each of those is mapped
    /// from the layer that has most of it, and the rest is copied.
    pub fn new(stack: Stack, max_mappings: usize) -> Self {
        let pieces: Vec<Piece> = stack.indexed_pieces(stack.all()).collect();
        if pieces.len() <= max_mappings {
            return Self { stack, mapped: pieces, copied: Vec::new() };
        }
        let mut sizes: Vec<u64> = pieces.iter().map(|(pages, _)| pages.count()).collect();
        // A large piece takes a mapping, and so does the stretch after it, and the one after a cut.
        let third = (max_mappings - 1) / 3;
        let small = *sizes.select_nth_unstable_by(third, |a, b| b.cmp(a)).1;
        let between_cuts = stack.all().count().div_ceil(third as u64 + 1);
        let go_together = |(a, _): &Piece, (b, _): &Piece| {
            a.count() <= small && b.count() <= small && a.start / between_cuts == b.start / between_cuts
        };

        let (mut mapped, mut copied): (Vec<Piece>, Vec<Piece>) = Default::default();
        let mut shares = vec![0; stack.layers().len() + 1];
        for group in pieces.chunk_by(go_together) {
            shares.fill(0);
            group
                .iter()
                .for_each(|(pages, layer)| shares[layer.map_or(0, |index| index + 1)] += pages.count());
            let main =
                (0..shares.len()).max_by_key(|&slot| shares[slot]).and_then(|slot| slot.checked_sub(1));
            copied.extend(group.iter().filter(|(_, layer)| *layer != main));
            let whole = Pages::new(group[0].0.start, group[group.len() - 1].0.end);
            match mapped.last_mut() {
                Some((last, layer)) if *layer == main => last.end = whole.end,
                _ => mapped.push((whole, main)),
            }
        }
        Self { stack, mapped, copied }
    }

    /// The layer that is mapped under each page.
    pub fn mapped(&self) -> Stack {
        self.stack.rearranged(self.mapped.iter().copied())
    }

    pub fn copied_pages(&self) -> u64 {
        self.copied.iter().map(|(pages, _)| pages.count()).sum()
    }

    /// Lays the whole stack into a new mapping.
    pub fn map(&self) -> io::Result<Mapping> {
        let mapping = Mapping::new(self.stack.all().count())?;
        for stretch in self.mapped.split(|(_, layer)| layer.is_none()).filter(|stretch| !stretch.is_empty()) {
            // The oldest layer shows between most others. One mapping of it under them all nearly
            // halves the system calls.
            let oldest = stretch.iter().map(|(_, layer)| *layer).min().flatten();
            let whole = Pages::new(stretch[0].0.start, stretch[stretch.len() - 1].0.end);
            mapping.map_private(whole, self.file(oldest))?;
            for &(pages, layer) in stretch.iter().filter(|(_, layer)| *layer != oldest) {
                mapping.map_private(pages, self.file(layer))?;
            }
        }
        self.copy_in(&mapping, mapping.all()).map(|()| mapping)
    }

    /// Makes `pages` of the mapping show the stack, whatever they held.
    pub fn apply(&self, mapping: &Mapping, pages: Pages) -> io::Result<()> {
        within(&self.mapped, pages)
            .try_for_each(|(piece, layer)| mapping.map_private(piece, self.file(layer)))?;
        self.copy_in(mapping, pages)
    }

    fn copy_in(&self, mapping: &Mapping, pages: Pages) -> io::Result<()> {
        within(&self.copied, pages).try_for_each(|(piece, layer)| mapping.load(piece, self.file(layer)))
    }

    fn file(&self, layer: Option<usize>) -> Option<&std::fs::File> {
        layer.map(|index| self.stack.layers()[index].file())
    }
}

/// The content of a stack, for reading.
pub fn view(stack: &Stack, max_mappings: usize) -> Result<Mapping> {
    Plan::new(stack.clone(), max_mappings).map().doing("map a stack")
}

/// How many of its pages a memory on this stack must hold privately, as they are in pieces too small to map.
pub fn pages_to_copy_in(stack: &Stack) -> u64 {
    Plan::new(stack.clone(), MAX_MAPPINGS).copied_pages()
}

fn within(pieces: &[Piece], pages: Pages) -> impl Iterator<Item = Piece> {
    let rest = &pieces[pieces.partition_point(|(piece, _)| piece.end <= pages.start)..];
    rest.iter()
        .take_while(move |(piece, _)| piece.start < pages.end)
        .map(move |(piece, layer)| (piece.intersect(pages), *layer))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Change, Draft};

    #[test]
    fn of_a_change_that_is_scattered_over_two_layers_only_the_change_is_copied() {
        const PAGES: u64 = 4096;
        let scattered: Vec<_> = (1..PAGES).step_by(8).map(Pages::one).collect();
        let changes = [vec![Pages::new(0, PAGES)], vec![Pages::new(0, PAGES / 4)], scattered];
        let stack = changes.into_iter().fold(Stack::zeros(PAGES), |stack, data| {
            let change = Change { data: data.into_iter().collect(), ..Change::default() };
            stack.with_layer(Draft::in_ram(PAGES).unwrap().seal(0).unwrap(), &change)
        });
        let plan = Plan::new(stack, 46);
        assert!(plan.mapped.len() <= 46);
        assert_eq!(plan.copied_pages(), PAGES / 8);
    }
}
