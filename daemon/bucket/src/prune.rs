//! Deleting the objects that no snapshot and no VM names.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::TryStreamExt;

use crate::lock::{Lock, Work};
use crate::tasks::Tasks;
use crate::tree::Kind;
use crate::{Bucket, ObjectName, Result};

const PUSH_WAIT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pruned {
    pub deleted_objects: u64,
    pub deleted_bytes: u64,
    pub kept_bytes: u64,
}

impl Bucket {
    /// Deletes unused objects. It deletes nothing unless it can read every entry, and every object that lists
    /// what an entry needs.
    pub async fn prune(&self) -> Result<Pruned> {
        let mut pruned = Pruned::default();
        if !self.check().await? {
            return Ok(pruned);
        }
        let lock = Lock::take(self, Work::Prune, PUSH_WAIT_TIMEOUT).await?;
        let needed = self.needed().await?;
        for kind in [Kind::State, Kind::Layer, Kind::Segment, Kind::Chunk] {
            let mut objects = self.list(kind.folder());
            let mut unused = Vec::new();
            while let Some((name, meta)) = objects.try_next().await? {
                match ObjectName::parse(&name) {
                    Some(name) if needed.contains(&(kind, name)) => {
                        pruned.kept_bytes = pruned.kept_bytes.saturating_add(meta.size);
                    }
                    Some(name) => {
                        unused.push(name);
                        pruned.deleted_objects += 1;
                        pruned.deleted_bytes = pruned.deleted_bytes.saturating_add(meta.size);
                    }
                    // It is not ours.
                    None => {}
                }
            }
            let mut tasks = Tasks::default();
            for name in unused {
                lock.check()?;
                let bucket = self.clone();
                tasks.start(async move { bucket.delete(&kind.path(name)).await }).await?;
            }
            tasks.finish().await?;
        }
        lock.release().await;
        Ok(pruned)
    }

    async fn needed(&self) -> Result<HashSet<(Kind, ObjectName)>> {
        let mut states = Vec::new();
        for id in self.snapshot_ids().await? {
            states.extend(self.snapshot(&id).await?.map(|entry| entry.state));
        }
        for id in self.vm_ids().await? {
            states.extend(self.lease(&id).await?.and_then(|(lease, _)| lease.saved).map(|saved| saved.state));
        }
        let mut needed = HashSet::new();
        for state in states {
            if !needed.insert((Kind::State, state)) {
                continue;
            }
            for layer in self.layer_names(&self.outline(state).await?) {
                if !needed.insert((Kind::Layer, layer)) {
                    continue;
                }
                for (_, segment) in self.layer(layer).await?.segments {
                    if needed.insert((Kind::Segment, segment)) {
                        let chunks = self.segment(segment).await?.chunks;
                        needed.extend(chunks.into_iter().map(|(chunk, _)| (Kind::Chunk, chunk)));
                    }
                }
            }
        }
        Ok(needed)
    }
}
