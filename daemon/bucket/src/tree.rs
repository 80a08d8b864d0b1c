//! The objects that make up a state. Each is written after all that it names and deleted before, so
//! one that is there stands for its whole tree.

use ramet_snapshot::{LayerRecord, Outline, PAGE_SIZE};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{Bucket, ObjectName, Result, blocking};

pub(crate) const PAGE: usize = PAGE_SIZE as usize;
pub(crate) const CHUNK_PAGES: usize = 1024;
/// A segment describes this many pages of a layer, 256 MiB, and is all that is held in memory of it.
pub(crate) const SEGMENT_PAGES: u64 = 1 << 16;
const MAX_INDEX_BYTES: usize = 8 << 20;

/// The start of a page's BLAKE3. It only finds candidates for reuse: a layer's own hash is what a
/// pull trusts.
pub(crate) type PageHash = [u8; 16];

/// From the root down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    State,
    Layer,
    Segment,
    Chunk,
}

impl Kind {
    pub fn folder(self) -> &'static str {
        match self {
            Self::State => "states",
            Self::Layer => "layers",
            Self::Segment => "segments",
            Self::Chunk => "chunks",
        }
    }

    pub fn path(self, name: ObjectName) -> String {
        format!("{}/{name}", self.folder())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LayerIndex {
    /// Each with its number in the layer, in rising order.
    pub segments: Vec<(u32, ObjectName)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Segment {
    /// Each with how many pages it has.
    pub chunks: Vec<(ObjectName, u16)>,
    places: ByteBuf,
    hashes: ByteBuf,
}

/// Where a page that is not all zeros is kept.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// The page's index in the segment.
    pub page: u16,
    pub chunk: u16,
    /// The page's index in the chunk.
    pub slot: u16,
}

impl Segment {
    pub fn add(&mut self, place: Place, hash: &PageHash) {
        self.places.extend([place.page, place.chunk, place.slot].into_iter().flat_map(u16::to_le_bytes));
        self.hashes.extend(hash);
    }

    /// Once it is valid, each place is within [`Self::chunks`].
    pub fn pages(&self) -> impl Iterator<Item = (Place, &PageHash)> {
        let place = |&[a, b, c, d, e, f]: &[u8; 6]| {
            let [page, chunk, slot] = [[a, b], [c, d], [e, f]].map(u16::from_le_bytes);
            Place { page, chunk, slot }
        };
        self.places.as_chunks().0.iter().map(place).zip(self.hashes.as_chunks().0)
    }

    fn is_valid(&self) -> bool {
        let count = self.pages().count();
        let mut last = None;
        (self.places.len(), self.hashes.len()) == (count * 6, count * size_of::<PageHash>())
            && self.chunks.len() <= count
            && self.pages().all(|(place, _)| {
                last.replace(place.page) < Some(place.page)
                    && self.chunks.get(usize::from(place.chunk)).is_some_and(|(_, pages)| place.slot < *pages)
            })
    }
}

impl Bucket {
    /// The name leaves out the layer's id, so that all hosts give the same content the same name.
    pub(crate) fn layer_name(&self, layer: &LayerRecord) -> ObjectName {
        self.name_of(&[&layer.hash.unwrap_or_default()[..], &layer.length.to_le_bytes()].concat())
    }

    pub fn layer_names(&self, outline: &Outline) -> Vec<ObjectName> {
        outline.layers().map(|layer| self.layer_name(layer)).collect()
    }

    pub async fn outline(&self, state: ObjectName) -> Result<Outline> {
        let bucket = self.clone();
        let content = self.named(Kind::State, state, Outline::MAX_BYTES).await?;
        let blame = move |error| bucket.damaged(&Kind::State.path(state), &format!("is of no use: {error}"));
        blocking(move || Outline::decode(&content).map_err(blame)).await
    }

    pub(crate) async fn layer(&self, name: ObjectName) -> Result<LayerIndex> {
        let path = Kind::Layer.path(name);
        let index: LayerIndex = self.decode(&path, &self.required(&path, MAX_INDEX_BYTES).await?)?;
        let is_valid = index.segments.is_sorted_by(|one, next| one.0 < next.0);
        if is_valid { Ok(index) } else { Err(self.damaged(&path, "is out of order")) }
    }

    pub(crate) async fn segment(&self, name: ObjectName) -> Result<Segment> {
        let path = Kind::Segment.path(name);
        let segment: Segment =
            self.decode(&path, &self.named(Kind::Segment, name, MAX_INDEX_BYTES).await?)?;
        if segment.is_valid() { Ok(segment) } else { Err(self.damaged(&path, "has pages out of place")) }
    }

    pub(crate) async fn chunk(&self, name: ObjectName, pages: u16) -> Result<Vec<u8>> {
        let content = self.named(Kind::Chunk, name, CHUNK_PAGES * PAGE).await?;
        let is_valid = content.len() == usize::from(pages) * PAGE;
        if is_valid {
            Ok(content)
        } else {
            Err(self.damaged(&Kind::Chunk.path(name), "has the wrong length"))
        }
    }

    async fn named(&self, kind: Kind, name: ObjectName, limit: usize) -> Result<Vec<u8>> {
        let bucket = self.clone();
        let path = kind.path(name);
        let content = self.required(&path, limit).await?;
        blocking(move || match bucket.name_of(&content) == name {
            true => Ok(content),
            false => Err(bucket.damaged(&path, "is cut or altered")),
        })
        .await
    }

    async fn required(&self, path: &str, limit: usize) -> Result<Vec<u8>> {
        Ok(self.get(path, limit).await?.ok_or_else(|| self.damaged(path, "is missing"))?.0)
    }
}
