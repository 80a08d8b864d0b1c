//! The cache of layers: finding the deepest that is there, and building those after it.
//!
//! A builder claims each layer before it stores the one before. So a request that waits for the
//! same layers follows it to the end, and one that shares only the first few leaves it there.

use std::sync::Arc;

use ramet_base::error::{Context, Result};
use ramet_base::progress::{Claim, Progress};
use ramet_base::random;
use ramet_machine::guest::ready;
use ramet_protocol::api::{Code, LayerState, Life, SnapshotId, Update};
use ramet_spec::Layer;
use ramet_store::{Settings, SnapshotRecord};
use tracing::warn;

use super::root::Root;
use super::steps;
use crate::launch::with_builder;
use crate::state::Core;
use crate::storage::remove::remove_layer;
use crate::storage::save;
use crate::vm_lock::VmLock;

pub struct Stack {
    /// Each with its cache key.
    layers: Vec<(Layer, String)>,
    /// The settings that the root gives a VM. A builder runs without their entry point and life.
    settings: Settings,
}

impl Stack {
    pub fn new(root: &Root, settings: Settings, layers: Vec<Layer>) -> Result<Self> {
        let mut key = if layers.is_empty() { String::new() } else { root.key(&settings)? };
        let keyed = |layer: Layer| {
            key = layer.key(&key);
            (layer, key.clone())
        };
        Ok(Self { layers: layers.into_iter().map(keyed).collect(), settings })
    }

    pub fn key(&self) -> Option<&str> {
        self.layers.last().map(|(_, key)| key.as_str())
    }

    /// Returns its last layer, or `root` if it has none.
    pub async fn build(
        &self,
        core: &Arc<Core>,
        mut root: Root,
        skip_cache: bool,
        progress: &Progress,
    ) -> Result<Root> {
        let mut have = 0;
        let mut reported = 0;
        let mut claim = None;
        loop {
            if let Some((depth, layer)) =
                self.deepest(core, if skip_cache { usize::MAX } else { have }).await?
            {
                have = depth;
                root = layer;
                claim = None;
                self.report_cached(reported..have, progress);
            }
            let Some((_, key)) = self.layers.get(have) else { return Ok(root) };
            if let Some(claim) = claim {
                return self.build_from(core, root, have, claim, progress).await;
            }
            // Another request may build the layer while this one waits for the claim, so check the cache
            // again afterwards.
            let sharing = Some(self.update(have, LayerState::Sharing)).filter(|_| !skip_cache);
            let claimed = core.locks.builds.claim(key, progress, sharing).await?;
            reported = have + usize::from(claimed.waited);
            claim = Some(claimed);
        }
    }

    pub fn report_cached(&self, layers: std::ops::Range<usize>, progress: &Progress) {
        let layers = layers.take_while(|index| *index < self.layers.len());
        layers.for_each(|index| progress.send(self.update(index, LayerState::Cached)));
    }

    fn update(&self, index: usize, state: LayerState) -> Update {
        Update::Layer {
            index: index + 1,
            count: self.layers.len(),
            state,
            title: self.layers[index].0.title.clone(),
        }
    }

    /// The last cached layer after the first `have`, and the number of layers up to and including it.
    async fn deepest(&self, core: &Arc<Core>, have: usize) -> Result<Option<(usize, Root)>> {
        for (index, (_, key)) in self.layers.iter().enumerate().skip(have).rev() {
            if let Some(layer) = find(core, key).await? {
                return Ok(Some((index + 1, layer)));
            }
        }
        Ok(None)
    }

    async fn build_from(
        &self,
        core: &Arc<Core>,
        root: Root,
        first: usize,
        claim: Claim,
        progress: &Progress,
    ) -> Result<Root> {
        // An entry point waits for the finished VM, which has the files and secrets that it needs.
        let settings = Settings { entrypoint: None, life: Life::default(), ..self.settings.clone() };
        let boots = root.snapshot().is_none_or(|snapshot| !snapshot.has_memory);
        let (source, link) = root.source(core, &settings, &claim.progress).await?;
        progress.send(self.update(first, LayerState::Building));
        with_builder(core, settings, source, async move |builder: &VmLock| {
            drop((root, link));
            let guest = builder.guest()?;
            let mut claim = claim;
            if boots {
                claim.progress.unless_cancelled(&core.gate.closing, ready::started_up(&guest, None)).await?;
            }
            let mut index = first;
            loop {
                let (layer, key) = &self.layers[index];
                let steps = steps::run_all(core, &guest, layer, &claim.progress);
                let what = format!("layer {}/{}", index + 1, self.layers.len());
                claim.progress.unless_cancelled(&core.gate.closing, steps).await.context(&what)?;
                index += 1;
                // Claim the next layer before this one is stored, or another request could start to build it.
                let next = match self.layers.get(index) {
                    Some((_, next)) => Some(core.locks.builds.claim(next, progress, None).await),
                    None => None,
                };
                let stored = store(builder, self.settings.clone(), key).await;
                let id = stored.context(format!("cannot store {what}"))?;
                let Some(next) = next else { return Root::hold(core, id.as_str()).await };
                claim = next?;
                progress.send(self.update(index, LayerState::Building));
            }
        })
        .await
    }
}

/// The cached layer with this key, held.
pub(super) async fn find(core: &Arc<Core>, key: &str) -> Result<Option<Root>> {
    let Some(layer) = core.database.snapshot_by_key(key)? else { return Ok(None) };
    match Root::hold(core, layer.id.as_str()).await {
        Err(error) if [Code::SnapshotNotFound, Code::Evicted].contains(&error.code) => Ok(None),
        held => held.map(Some),
    }
}

/// Stores the builder as a cached layer, in place of any other with this key.
pub(super) async fn store(builder: &VmLock, settings: Settings, key: &str) -> Result<SnapshotId> {
    let core = &builder.core;
    let replaced = core.database.snapshot_by_key(key)?;
    let layer = SnapshotRecord {
        settings,
        cache_key: Some(key.to_owned()),
        is_layer: true,
        ..SnapshotRecord::new(SnapshotId::from_random(random()?), &builder.vm)
    };
    let id = save::store(builder, layer).await?.id;
    if let Some(old) = replaced {
        discard(core, old.id);
    }
    Ok(id)
}

/// Removes a cached layer in the background, since that waits for whoever is starting from it.
pub(super) fn discard(core: &Arc<Core>, layer: SnapshotId) {
    let core = core.clone();
    tokio::spawn(async move {
        let deleted = core.spawn(|core| remove_layer(core, layer));
        deleted.await.unwrap_or_else(|error| warn!("{error}"));
    });
}
