//! Sending a state: only the layers that the bucket lacks, and of those only the pages that it lacks.
//!
//! Upkeep merges layers into new ones. Their pages are where they were, in layers that the VM's last
//! push had and this one has not, so those are the only ones worth a look.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use object_store::PutMode;
use ramet_snapshot::{Context, Layer, Outline, PAGE_SIZE, cbor};
use tokio::sync::mpsc;

use crate::lock::{Lock, Work};
use crate::tasks::Tasks;
use crate::tree::{CHUNK_PAGES, Kind, LayerIndex, PAGE, PageHash, Place, SEGMENT_PAGES, Segment};
use crate::{Bucket, Error, ObjectName, Result, blocking};

/// An old chunk is used again only if at least one in so many of its pages is, which bounds what a
/// pull fetches in vain.
const SPARSEST: usize = 8;
const PRUNE_WAIT_TIMEOUT: Duration = Duration::from_secs(5);

/// While this lives, no prune deletes what has been sent.
pub struct Push {
    sender: Sender,
    lock: Lock,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pushed {
    /// As they went over the network.
    pub sent_bytes: u64,
    /// Of data that the bucket had already, before compression.
    pub skipped_bytes: u64,
}

#[derive(Clone)]
struct Sender {
    bucket: Bucket,
    resend: bool,
    skipped: Arc<AtomicU64>,
}

/// The pages of one segment that are not all zeros.
struct Window {
    number: u32,
    pages: Vec<(u16, PageHash)>,
}

impl Push {
    /// With `resend`, everything is uploaded again, which repairs objects that were damaged in the bucket.
    pub async fn begin(bucket: &Bucket, resend: bool) -> Result<Self> {
        let bucket = bucket.counted_apart();
        bucket.prepare().await?;
        let lock = Lock::take(&bucket, Work::Push, PRUNE_WAIT_TIMEOUT).await?;
        Ok(Self { sender: Sender { bucket, resend, skipped: Arc::default() }, lock })
    }

    /// `layers` are the outline's, and `earlier` those of the last push of the same VM. Returns the
    /// state's name, to be put in an entry at once.
    pub async fn send(
        &self,
        outline: &Outline,
        layers: &[Arc<Layer>],
        earlier: &[ObjectName],
    ) -> Result<ObjectName> {
        let sender = &self.sender;
        let bucket = &self.sender.bucket;
        let names = bucket.layer_names(outline);
        let mut merged = None;
        for (layer, name) in layers.iter().zip(&names) {
            if sender.has(Kind::Layer, *name).await? {
                sender.skip(layer.data_bytes()?);
                continue;
            }
            if merged.is_none() {
                merged = Some(sender.gone_from(earlier, &names).await?);
            }
            let index = sender.send_layer(layer, merged.as_deref().unwrap_or_default()).await?;
            self.lock.check()?;
            bucket.put(&Kind::Layer.path(*name), cbor::encode(&index)?, PutMode::Overwrite).await?;
        }
        self.lock.check()?;
        let state = sender.send_named(Kind::State, outline.encode()?).await?;
        self.lock.check().map(|()| state)
    }

    /// What is written through this counts as sent.
    pub fn bucket(&self) -> &Bucket {
        &self.sender.bucket
    }

    pub async fn end(self) -> Pushed {
        self.lock.release().await;
        let [sent_bytes, skipped_bytes] =
            [&self.sender.bucket.own.sent, &self.sender.skipped].map(|count| count.load(Ordering::Relaxed));
        Pushed { sent_bytes, skipped_bytes }
    }
}

impl Sender {
    async fn has(&self, kind: Kind, name: ObjectName) -> Result<bool> {
        Ok(!self.resend && self.bucket.has(&kind.path(name)).await?)
    }

    fn skip(&self, bytes: u64) {
        self.skipped.fetch_add(bytes, Ordering::Relaxed);
    }

    async fn gone_from(&self, earlier: &[ObjectName], present: &[ObjectName]) -> Result<Vec<LayerIndex>> {
        let mut gone = Vec::new();
        for name in earlier {
            if !self.resend && !present.contains(name) {
                gone.extend(unless_damaged(self.bucket.layer(*name).await)?);
            }
        }
        Ok(gone)
    }

    async fn send_layer(&self, layer: &Arc<Layer>, merged: &[LayerIndex]) -> Result<LayerIndex> {
        let source = layer.clone();
        let (windows, mut next) = mpsc::channel(1);
        let reading = tokio::task::spawn_blocking(move || read(&source, &windows));
        let mut index = LayerIndex::default();
        while let Some(window) = next.recv().await {
            index.segments.push((window.number, self.send_segment(layer, window, merged).await?));
        }
        reading.await.map_err(Error::local)?.map(|()| index)
    }

    async fn send_segment(
        &self,
        layer: &Arc<Layer>,
        window: Window,
        merged: &[LayerIndex],
    ) -> Result<ObjectName> {
        let mut segment = Segment::default();
        let mut kept = self.reuse(&window, merged, &mut segment).await?;
        let mut fresh = Vec::new();
        for (page, hash) in &window.pages {
            let (chunk, slot) = *kept.entry(*hash).or_insert_with(|| {
                fresh.push(u64::from(window.number) * SEGMENT_PAGES + u64::from(*page));
                let at = fresh.len() - 1;
                ((segment.chunks.len() + at / CHUNK_PAGES) as u16, (at % CHUNK_PAGES) as u16)
            });
            segment.add(Place { page: *page, chunk, slot }, hash);
        }
        let mut tasks = Tasks::default();
        for pages in fresh.chunks(CHUNK_PAGES) {
            let count = pages.len();
            let pages = pages.to_vec();
            let layer = layer.clone();
            let bucket = self.bucket.clone();
            let gathered = blocking(move || gather(&layer, &pages).map(|data| (bucket.name_of(&data), data)));
            let (name, data) = gathered.await?;
            let sender = self.clone();
            segment.chunks.push((name, count as u16));
            tasks.start(async move { sender.put_if_missing(Kind::Chunk, name, data).await }).await?;
        }
        tasks.finish().await?;
        self.send_named(Kind::Segment, cbor::encode(&segment)?).await
    }

    /// Adds to `segment` the old chunks that are worth using, and returns where each page is in them.
    async fn reuse(
        &self,
        window: &Window,
        merged: &[LayerIndex],
        segment: &mut Segment,
    ) -> Result<HashMap<PageHash, (u16, u16)>> {
        let mut wanted: HashSet<PageHash> = window.pages.iter().map(|(_, hash)| *hash).collect();
        let mut kept = HashMap::new();
        for index in merged {
            let Some((_, name)) = index.segments.iter().find(|(number, _)| *number == window.number) else {
                continue;
            };
            let Some(old) = unless_damaged(self.bucket.segment(*name).await)? else { continue };
            let mut found = vec![HashMap::new(); old.chunks.len()];
            for (place, hash) in old.pages().filter(|(_, hash)| wanted.contains(*hash)) {
                found[usize::from(place.chunk)].insert(*hash, place.slot);
            }
            for (mut found, (name, pages)) in found.into_iter().zip(old.chunks) {
                found.retain(|hash, _| wanted.contains(hash));
                if !found.is_empty() && found.len() * SPARSEST >= usize::from(pages) {
                    self.skip(found.len() as u64 * PAGE_SIZE);
                    for (hash, slot) in found {
                        wanted.remove(&hash);
                        kept.insert(hash, (segment.chunks.len() as u16, slot));
                    }
                    segment.chunks.push((name, pages));
                }
            }
        }
        Ok(kept)
    }

    async fn send_named(&self, kind: Kind, content: Vec<u8>) -> Result<ObjectName> {
        let name = self.bucket.name_of(&content);
        self.put_if_missing(kind, name, content).await.map(|()| name)
    }

    /// Checks for the object first, so that an interrupted push continues where it stopped.
    async fn put_if_missing(&self, kind: Kind, name: ObjectName, content: Vec<u8>) -> Result<()> {
        if !self.has(kind, name).await? {
            self.bucket.put(&kind.path(name), content, PutMode::Overwrite).await?;
        } else if kind == Kind::Chunk {
            self.skip(content.len() as u64);
        }
        Ok(())
    }
}

/// What was pruned or damaged is simply not reused.
fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if matches!(error, Error::Damaged(_)) { Ok(None) } else { Err(error) })
}

/// Hashes each page. A layer that is corrupt on this host must not be uploaded under the name of its intact
/// content.
fn read(layer: &Layer, windows: &mpsc::Sender<Window>) -> Result<()> {
    let pass_on = |window: Window| match window.pages.is_empty() {
        true => Ok(()),
        false => windows.blocking_send(window).map_err(|_| io::Error::other("the push has ended")),
    };
    let mut window = Window { number: 0, pages: Vec::new() };
    let hash = layer.read_all(|offset, bytes| {
        for (bytes, page) in bytes.chunks(PAGE).zip(offset / PAGE_SIZE..) {
            let number = (page / SEGMENT_PAGES) as u32;
            if number != window.number {
                pass_on(std::mem::replace(&mut window, Window { number, pages: Vec::new() }))?;
            }
            let mut hash = PageHash::default();
            blake3::Hasher::new().update(bytes).finalize_xof().fill(&mut hash);
            window.pages.push(((page % SEGMENT_PAGES) as u16, hash));
        }
        Ok(())
    });
    let hash = hash.and_then(|hash| pass_on(window).map(|()| hash));
    let hash = hash.doing(format_args!("read layer {}", layer.id()))?;
    if layer.record().hash.is_some_and(|known| *known == hash) {
        return Ok(());
    }
    Err(ramet_snapshot::Error::Invalid(format!("layer {} has been altered on this host", layer.id())).into())
}

/// A layer's last page may be short, and is filled with zeros.
fn gather(layer: &Layer, pages: &[u64]) -> Result<Vec<u8>> {
    let mut data = vec![0; pages.len() * PAGE];
    let mut at = 0;
    for run in pages.chunk_by(|page, next| page + 1 == *next) {
        let offset = run[0] * PAGE_SIZE;
        let whole = run.len() * PAGE;
        let length = (layer.length() - offset).min(whole as u64) as usize;
        let read = layer.file().read_exact_at(&mut data[at..at + length], offset);
        read.doing(format_args!("read layer {}", layer.id()))?;
        at += whole;
    }
    Ok(data)
}
