//! The cache of layers: finding the deepest that is there, and building those after it.
//!
//! A builder claims each layer before it stores the one before. So a request that waits for the
//! same layers follows it to the end, and one that shares only the first few leaves it there.

use std::sync::Arc;

use ramet_protocol::api::{Code, LayerState, Life, SnapshotId, Update};
use ramet_spec::Layer;

use super::root::Root;
use super::{ready, steps};
use crate::database::{Settings, SnapshotRecord};
use crate::error::{Context, Result};
use crate::progress::{Claim, Progress};
use crate::turn::Turn;
use crate::verbs::launch::with_builder;
use crate::verbs::{delete, snapshot};
use crate::{Daemon, log, random};

pub struct Stack {
    /// Each with its key.
    layers: Vec<(Layer, String)>,
    /// Of the root. A builder gets less.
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
        daemon: &Arc<Daemon>,
        mut root: Root,
        afresh: bool,
        progress: &Progress,
    ) -> Result<Root> {
        let (mut have, mut told) = (0, 0);
        let mut claim = None;
        loop {
            if let Some((depth, layer)) = self.deepest(daemon, if afresh { usize::MAX } else { have }).await?
            {
                (have, root, claim) = (depth, layer, None);
                self.tell_cached(told..have, progress);
            }
            let Some((_, key)) = self.layers.get(have) else { return Ok(root) };
            if let Some(claim) = claim {
                return self.build_from(daemon, root, have, claim, progress).await;
            }
            // Until it is ours, another may build it.
            let sharing = Some(self.update(have, LayerState::Sharing)).filter(|_| !afresh);
            let claimed = progress.claim(daemon, key, sharing).await?;
            told = have + usize::from(claimed.waited);
            claim = Some(claimed);
        }
    }

    pub fn tell_cached(&self, layers: std::ops::Range<usize>, progress: &Progress) {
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

    /// The last cached layer after the first `have`, and how many that makes.
    async fn deepest(&self, daemon: &Arc<Daemon>, have: usize) -> Result<Option<(usize, Root)>> {
        for (index, (_, key)) in self.layers.iter().enumerate().skip(have).rev() {
            if let Some(layer) = find(daemon, key).await? {
                return Ok(Some((index + 1, layer)));
            }
        }
        Ok(None)
    }

    async fn build_from(
        &self,
        daemon: &Arc<Daemon>,
        root: Root,
        first: usize,
        claim: Claim,
        progress: &Progress,
    ) -> Result<Root> {
        // An entry point waits for the finished VM, which has the files and secrets that it needs.
        let settings = Settings { entrypoint: None, life: Life::default(), ..self.settings.clone() };
        let boots = root.snapshot().is_none_or(|snapshot| !snapshot.has_memory);
        let (source, link) = root.source(daemon, &settings, &claim.progress).await?;
        progress.send(self.update(first, LayerState::Building));
        with_builder(daemon, settings, source, async move |builder: &Turn| {
            drop((root, link));
            let (guest, mut claim) = (builder.guest()?, claim);
            if boots {
                claim.progress.unless_cancelled(daemon, ready::started_up(&guest, None)).await?;
            }
            let mut index = first;
            loop {
                let (layer, key) = &self.layers[index];
                let steps = steps::carry_out(daemon, &guest, layer, &claim.progress);
                let what = format!("layer {}/{}", index + 1, self.layers.len());
                claim.progress.unless_cancelled(daemon, steps).await.context(&what)?;
                index += 1;
                // Before this layer can be found, or a newcomer would start on the next.
                let next = match self.layers.get(index) {
                    Some((_, next)) => Some(progress.claim(daemon, next, None).await),
                    None => None,
                };
                let stored = store(builder, self.settings.clone(), key).await;
                let id = stored.context(format!("cannot store {what}"))?;
                let Some(next) = next else { return Root::hold(daemon, id.as_str()).await };
                claim = next?;
                progress.send(self.update(index, LayerState::Building));
            }
        })
        .await
    }
}

/// The cached layer with this key, held.
pub(super) async fn find(daemon: &Arc<Daemon>, key: &str) -> Result<Option<Root>> {
    let Some(layer) = daemon.database.snapshot_by_key(key)? else { return Ok(None) };
    match Root::hold(daemon, layer.id.as_str()).await {
        Err(error) if [Code::SnapshotNotFound, Code::Evicted].contains(&error.code) => Ok(None),
        held => held.map(Some),
    }
}

/// Takes the place of any other layer with this key.
pub(super) async fn store(builder: &Turn, settings: Settings, key: &str) -> Result<SnapshotId> {
    let daemon = &builder.daemon;
    let replaced = daemon.database.snapshot_by_key(key)?;
    let layer = SnapshotRecord {
        settings,
        cache_key: Some(key.to_owned()),
        is_layer: true,
        ..SnapshotRecord::new(SnapshotId::from_random(random()?), &builder.vm)
    };
    let id = snapshot::store(builder, layer).await?.id;
    replaced.into_iter().for_each(|old| discard(daemon, old.id));
    Ok(id)
}

/// In the background, since it waits for whoever is starting from the layer.
pub(super) fn discard(daemon: &Arc<Daemon>, layer: SnapshotId) {
    let daemon = daemon.clone();
    tokio::spawn(async move {
        let deleted = daemon.carry_out(|daemon| delete::snapshot(daemon, layer.to_string(), true));
        deleted.await.map(drop).unwrap_or_else(log);
    });
}
