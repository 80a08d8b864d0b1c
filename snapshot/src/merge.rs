//! Merging layers, which bounds their number and frees their dead pages.
//!
//! A stack is flat, so any of its layers can be merged, in any order, while a VM runs on it.

use std::sync::Arc;

use crate::{Change, Context, Draft, Layer, LayerId, Result, Stack, space, sparse};

/// A stack deeper than this is merged in the background.
pub const SHALLOW: usize = 12;
/// A stack this deep is merged before its next seal, which bounds a VM's open files.
pub const DEEPEST: usize = 24;
/// Fewer dead pages than this (16 MiB) are not worth a rewrite.
const LEAST_DEAD_PAGES: u64 = 4096;

/// The small layers whose merging makes the stack shallow, if it is not.
///
/// A layer joins only smaller ones that together come near its own size, so a page is copied a
/// number of times that grows with the logarithm of the number of seals.
pub fn too_many(stack: &Stack) -> Vec<LayerId> {
    let mut layers = stack.live_pages();
    if layers.len() <= SHALLOW {
        return Vec::new();
    }
    layers.sort_by_key(|(_, live)| *live);
    let needed = layers.len() - SHALLOW + 1;
    let mut chosen = Vec::new();
    let mut total = 0;
    for (layer, live) in layers {
        if chosen.len() >= needed && live > total {
            break;
        }
        chosen.push(layer.id());
        total += live;
    }
    chosen
}

/// The layers of which later layers hide more than half.
pub fn mostly_dead(stack: &Stack) -> impl Iterator<Item = &Arc<Layer>> {
    let layers = stack.live_pages().into_iter();
    layers
        .filter(|(layer, live)| layer.pages().saturating_sub(*live) > LEAST_DEAD_PAGES.max(*live))
        .map(|(layer, _)| layer)
}

/// A stack with the same content in one piece, whose zeros are the holes of `draft`.
pub fn flatten(stack: &Stack, draft: Draft) -> Result<Stack> {
    let all: Vec<_> = stack.layers().iter().map(|layer| layer.id()).collect();
    let whole = Change { data: [stack.all()].into_iter().collect(), ..Change::default() };
    Ok(Stack::zeros(stack.all().count()).with_layer(merge(stack, &all, draft)?.reopen()?, &whole))
}

/// Copies the live pages of the layers `ids` into `draft`. The result can replace them, by
/// [`Stack::with_replacement`], in this stack or in any that is sealed on top of it.
pub fn merge(stack: &Stack, ids: &[LayerId], draft: Draft) -> Result<Arc<Layer>> {
    let mut pages = 0;
    let mut write = draft.streaming_writer();
    for (index, layer) in stack.layers().iter().enumerate().filter(|(_, layer)| ids.contains(&layer.id())) {
        let live = stack
            .indexed_pieces(stack.all())
            .filter(|(_, from)| *from == Some(index))
            .map(|(piece, _)| piece);
        let live = live.inspect(|piece| pages += piece.count());
        sparse::visit_data(layer.file(), layer.length(), live, &mut write)
            .doing(format_args!("merge layer {}", layer.id()))?;
    }
    drop(write);
    space::write_back(&draft.file).doing("write a merged layer")?;
    draft.seal(pages)
}
