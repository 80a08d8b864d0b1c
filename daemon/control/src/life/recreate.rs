//! Finding a VM or snapshot for use, and rebuilding it first if it is gone and asked for that.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use ramet_protocol::api::{Event, EventDetails, EventKind};
use serde::de::DeserializeOwned;

use crate::database::{Kind, SnapshotRecord, VmRecord};
use crate::error::{Context, Error, Result};
use crate::queue::{Alone, Shared};
use crate::turn::Turn;
use crate::{Daemon, verbs};

impl Daemon {
    /// Boxed because a rebuild uses VMs.
    pub(crate) fn turn_for_use<'a>(self: &'a Arc<Self>, vm: &'a str) -> BoxFuture<'a, Result<Turn>> {
        Box::pin(async move {
            if let Some((mut old, _alone)) = self.to_rebuild::<VmRecord>(Kind::Vm, vm).await? {
                old.name.take_if(|name| matches!(self.database.vm(name.as_str()), Ok(Some(_))));
                verbs::recreate::vm(self.clone(), old).await.context(format!("cannot recreate {vm}"))?;
            }
            self.turn(vm).await
        })
    }

    /// A snapshot that cannot be deleted or evicted while the guard lives. Boxed because a rebuild
    /// holds the snapshots that it starts from.
    pub(crate) fn hold_snapshot<'a>(
        self: &'a Arc<Self>,
        snapshot: &'a str,
    ) -> BoxFuture<'a, Result<(SnapshotRecord, Shared)>> {
        Box::pin(async move {
            if let Some((mut old, _alone)) =
                self.to_rebuild::<SnapshotRecord>(Kind::Snapshot, snapshot).await?
            {
                old.name.take_if(|name| matches!(self.database.snapshot(name.as_str()), Ok(Some(_))));
                verbs::recreate::snapshot(self.clone(), old)
                    .await
                    .context(format!("cannot recreate {snapshot}"))?;
            }
            crate::bucket::snapshots::pull_if_missing(self, snapshot).await?;
            let (record, held) = self.look_at_snapshot(snapshot).await?;
            // A full disk is no reason to refuse it.
            let _ = self.database.touch_snapshot(&record.id);
            Ok((record, held))
        })
    }

    /// The event of a rebuild, if what is about to be recorded under this id is one.
    pub(crate) fn event_if_rebuilt(&self, kind: Kind, id: &str) -> Result<Option<Event>> {
        let is_rebuilt = self.database.tombstone(kind, id)?.is_some_and(|stone| stone.record.is_some());
        Ok(is_rebuilt.then(|| self.event(EventKind::Recreated, id, None, EventDetails::default())))
    }

    /// Waits out a rebuild, and holds off the next.
    pub(crate) async fn bar_rebuild(&self, kind: Kind, id_or_name: &str) -> Result<Option<Alone>> {
        let Some(stone) = self.database.tombstone(kind, id_or_name)? else { return Ok(None) };
        Ok(Some(self.right_to_rebuild(&stone.id).await))
    }

    async fn right_to_rebuild(&self, id: &str) -> Alone {
        self.queues.alone(&format!("recreate {id}")).await
    }

    /// The last record of one that is to be rebuilt, and the sole right to do so.
    async fn to_rebuild<T: DeserializeOwned>(
        &self,
        kind: Kind,
        id_or_name: &str,
    ) -> Result<Option<(T, Alone)>> {
        let buried = || -> Result<_> {
            let exists = match kind {
                Kind::Vm => self.database.vm(id_or_name)?.is_some(),
                Kind::Snapshot => self.database.snapshot(id_or_name)?.is_some(),
            };
            let stone = if exists { None } else { self.database.tombstone(kind, id_or_name)? };
            Ok(stone.and_then(|stone| Some((stone.id, stone.record?))))
        };
        let Some((id, _)) = buried()? else { return Ok(None) };
        let alone = self.right_to_rebuild(&id).await;
        let Some((_, record)) = buried()? else { return Ok(None) };
        Ok(Some((serde_json::from_str(&record).map_err(Error::internal)?, alone)))
    }
}
