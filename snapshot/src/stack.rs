//! A stack of layers, kept flat: one sorted list says which layer holds each page.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::pages::{pack, unpack};
use crate::{Error, Layer, LayerId, LayerRecord, PAGE_SIZE, Pages, Result, Runs};

/// What a seal found. The two lists share no page.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Change {
    /// Pages that the new layer holds.
    pub data: Runs,
    /// Pages that are now zeros.
    pub zero: Runs,
}

#[derive(Clone, Copy, Debug)]
struct Extent {
    pages: Pages,
    /// An index into the stack's layers.
    layer: usize,
}

/// The sealed content of a memory or a disk. A page in no extent is zeros.
#[derive(Clone, Debug)]
pub struct Stack {
    pages: u64,
    extents: Arc<[Extent]>,
    /// Oldest first. Each has at least one extent.
    layers: Vec<Arc<Layer>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StackRecord {
    pub pages: u64,
    pub layers: Vec<LayerRecord>,
    /// First page, page count and layer index of each extent.
    extents: ByteBuf,
}

impl Stack {
    pub fn zeros(pages: u64) -> Self {
        Self { pages, extents: Arc::new([]), layers: Vec::new() }
    }

    /// Drops the layers that no extent uses, and joins extents that continue each other.
    fn new(pages: u64, mut extents: Vec<Extent>, layers: Vec<Arc<Layer>>) -> Self {
        extents.dedup_by(|next, last| {
            let continues = last.layer == next.layer && last.pages.end == next.pages.start;
            if continues {
                last.pages.end = next.pages.end;
            }
            continues
        });
        let mut used = vec![false; layers.len()];
        extents.iter().for_each(|extent| used[extent.layer] = true);
        let mut kept = Vec::new();
        let mut new_index = Vec::new();
        for (layer, used) in layers.into_iter().zip(used) {
            new_index.push(kept.len());
            kept.extend(used.then_some(layer));
        }
        extents.iter_mut().for_each(|extent| extent.layer = new_index[extent.layer]);
        Self { pages, extents: extents.into(), layers: kept }
    }

    /// `open` is called for each of the record's layers, in order.
    pub fn from_record(
        record: &StackRecord,
        open: &mut impl FnMut(&LayerRecord) -> Result<Arc<Layer>>,
    ) -> Result<Self> {
        let invalid = |reason: &str| Error::Invalid(format!("its list of extents {reason}"));
        if record.pages > u32::MAX.into() {
            return Err(invalid("is for an impossible size"));
        }
        let layers = record.layers.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut extents: Vec<Extent> = Vec::new();
        for [start, count, layer] in unpack(&record.extents).ok_or_else(|| invalid("is cut"))? {
            let extent = Extent { pages: Pages::new(start, start + count), layer: layer as usize };
            if count == 0 || start < extents.last().map_or(0, |last| last.pages.end) {
                return Err(invalid("is out of order"));
            }
            let limit = layers.get(extent.layer).map_or(0, |layer| layer.length() / PAGE_SIZE);
            if extent.pages.end > record.pages.min(limit) {
                return Err(invalid("reaches outside its layers"));
            }
            extents.push(extent);
        }
        Ok(Self::new(record.pages, extents, layers))
    }

    pub fn record(&self) -> StackRecord {
        let rows =
            self.extents.iter().map(|extent| [extent.pages.start, extent.pages.count(), extent.layer as u64]);
        let layers = self.layers.iter().map(|layer| layer.record()).collect();
        StackRecord { pages: self.pages, layers, extents: pack(rows).into() }
    }

    pub fn all(&self) -> Pages {
        Pages::new(0, self.pages)
    }

    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    pub fn extent_count(&self) -> usize {
        self.extents.len()
    }

    /// Each layer, with how many of its pages no later layer hides.
    pub fn live_pages(&self) -> Vec<(&Arc<Layer>, u64)> {
        let mut live: Vec<_> = self.layers.iter().map(|layer| (layer, 0)).collect();
        self.extents.iter().for_each(|extent| live[extent.layer].1 += extent.pages.count());
        live
    }

    /// Cuts `pages` into pieces that each come from one layer, or are zeros (`None`).
    pub fn pieces(&self, pages: Pages) -> impl Iterator<Item = (Pages, Option<&Arc<Layer>>)> {
        self.indexed_pieces(pages).map(|(piece, layer)| (piece, layer.map(|index| &self.layers[index])))
    }

    /// Like [`Stack::pieces`], with indexes into [`Stack::layers`].
    pub fn indexed_pieces(&self, pages: Pages) -> impl Iterator<Item = (Pages, Option<usize>)> {
        let mut rest =
            &self.extents[self.extents.partition_point(|extent| extent.pages.end <= pages.start)..];
        let mut start = pages.start;
        std::iter::from_fn(move || {
            let (end, layer) = match rest.split_first() {
                _ if start >= pages.end => return None,
                Some((extent, others)) if extent.pages.start <= start => {
                    rest = others;
                    (extent.pages.end, Some(extent.layer))
                }
                Some((extent, _)) => (extent.pages.start, None),
                None => (pages.end, None),
            };
            let piece = Pages::new(start, end.min(pages.end));
            start = piece.end;
            Some((piece, layer))
        })
    }

    /// The pages that `other` takes from another place.
    pub(crate) fn differences(&self, other: &Self) -> Runs {
        let mut runs = Runs::default();
        for (pages, layer) in self.pieces(self.all()) {
            for (piece, others) in other.pieces(pages) {
                let is_same = match (layer, others) {
                    (Some(layer), Some(others)) => layer.is(others),
                    (layer, others) => layer.is_none() && others.is_none(),
                };
                if !is_same {
                    runs.push(piece);
                }
            }
        }
        runs
    }

    /// A stack of these layers, in other pieces. Those are as [`Stack::indexed_pieces`] gives them.
    pub(crate) fn rearranged(&self, pieces: impl Iterator<Item = (Pages, Option<usize>)>) -> Self {
        let extents = pieces.filter_map(|(pages, layer)| Some(Extent { pages, layer: layer? }));
        Self::new(self.pages, extents.collect(), self.layers.clone())
    }

    /// This stack with `layer` on top.
    pub fn with_layer(&self, layer: Arc<Layer>, change: &Change) -> Self {
        self.with_zeros(&change.zero).covered(&change.data, Some(layer))
    }

    pub fn with_zeros(&self, zero: &Runs) -> Self {
        self.covered(zero, None)
    }

    /// This stack, longer if `pages` is more than it has.
    pub fn grown(&self, pages: u64) -> Self {
        Self { pages: pages.max(self.pages), ..self.clone() }
    }

    /// This stack with `layer`, which holds their live pages, in place of the layers `old`.
    pub fn with_replacement(&self, old: &[LayerId], layer: Arc<Layer>) -> Self {
        let Some(first) = self.layers.iter().position(|layer| old.contains(&layer.id())) else {
            return self.clone();
        };
        let replaced: Vec<bool> = self.layers.iter().map(|layer| old.contains(&layer.id())).collect();
        let repoint = |extent: &Extent| {
            if replaced[extent.layer] { Extent { layer: first, ..*extent } } else { *extent }
        };
        let mut layers = self.layers.clone();
        layers[first] = layer;
        Self::new(self.pages, self.extents.iter().map(repoint).collect(), layers)
    }

    /// This stack with each layer exchanged for a copy of it.
    pub fn try_map(&self, copy: &mut impl FnMut(&Arc<Layer>) -> Result<Arc<Layer>>) -> Result<Self> {
        Ok(Self { layers: self.layers.iter().map(copy).collect::<Result<_>>()?, ..self.clone() })
    }

    fn covered(&self, runs: &Runs, layer: Option<Arc<Layer>>) -> Self {
        if runs.is_empty() {
            return self.clone();
        }
        let top = layer.is_some().then_some(self.layers.len());
        let mut extents = Vec::with_capacity(self.extents.len());
        let mut start = 0;
        for run in
            runs.iter().map(|run| run.intersect(self.all())).chain([Pages::new(self.pages, self.pages)])
        {
            let below = self.indexed_pieces(Pages::new(start, run.start.min(self.pages)));
            let pieces = below.chain([(run, top)]).filter(|(pages, _)| !pages.is_empty());
            extents.extend(pieces.filter_map(|(pages, layer)| Some(Extent { pages, layer: layer? })));
            start = run.end;
        }
        Self::new(self.pages, extents, self.layers.iter().cloned().chain(layer).collect())
    }
}
