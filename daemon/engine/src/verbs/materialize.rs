//! Making sure that a VM or a snapshot is on this host, before a verb locks it. One that is gone is rebuilt
//! from its recipe under its old id, if it asked for that. A snapshot is otherwise pulled from the bucket. If
//! neither is possible, this succeeds, and the verb then fails to find it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use ramet_base::error::{Context, Error, Result};
use ramet_base::locks::ExclusiveLock;
use ramet_base::progress::Progress;
use ramet_protocol::api::{Code, Publish};
use ramet_protocol::size::Size;
use ramet_spec::Base;
use ramet_store::{RecordKind, Settings, SnapshotRecord, VmRecord};
use serde::de::DeserializeOwned;

use super::make::{NewVm, Wait, keep_layer, make_vm};
use crate::bucket::snapshots::pull_if_missing;
use crate::ports;
use crate::specs::root::Root;
use crate::specs::{Build, Recipe};
use crate::state::Core;

/// Boxed so that each verb's future need not be as large as a create's.
pub fn vm<'a>(core: &'a Arc<Core>, vm: &'a str) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        if let Some((mut old, _lock)) = to_rebuild::<VmRecord>(core, RecordKind::Vm, vm).await? {
            old.name.take_if(|name| matches!(core.database.vm(name.as_str()), Ok(Some(_))));
            rebuild_vm(core, old).await.context(format!("cannot recreate {vm}"))?;
        }
        Ok(())
    })
}

/// For a verb that locks a VM and then starts a snapshot. The VM's other verbs thus do not wait for a bucket
/// or a rebuild. No snapshot is rebuilt for a VM that does not exist.
pub async fn vm_and_snapshot(core: &Arc<Core>, vm_name: &str, snapshot_name: &str) -> Result<()> {
    pull_if_missing(core, snapshot_name).await?;
    vm(core, vm_name).await?;
    core.database.require_vm(vm_name)?;
    rebuild_snapshot_if_gone(core, snapshot_name).await
}

/// As [`Build::prepare`], but first brings the snapshot that the recipe starts from to this host.
pub async fn build(core: &Arc<Core>, mut recipe: Recipe, progress: &Progress) -> Result<Build> {
    // This may take long, so it comes before the snapshot is locked.
    recipe.resolve(core, progress).await?;
    let base = match &recipe.plan.base {
        Base::Snapshot(snapshot) => {
            rebuild_snapshot_if_gone(core, snapshot).await?;
            pull_if_missing(core, snapshot).await?;
            Some(core.use_snapshot(snapshot).await?)
        }
        Base::Image(_) => None,
    };
    Build::prepare(core, recipe, base, progress).await
}

/// Boxed because a rebuild may start from another snapshot.
fn rebuild_snapshot_if_gone<'a>(core: &'a Arc<Core>, snapshot: &'a str) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        if let Some((mut old, _lock)) =
            to_rebuild::<SnapshotRecord>(core, RecordKind::Snapshot, snapshot).await?
        {
            old.name.take_if(|name| matches!(core.database.snapshot(name.as_str()), Ok(Some(_))));
            rebuild_snapshot(core, old).await.context(format!("cannot recreate {snapshot}"))?;
        }
        Ok(())
    })
}

/// If this is gone and has a recipe: its last record, and the lock for rebuilding it.
async fn to_rebuild<T: DeserializeOwned>(
    core: &Core,
    kind: RecordKind,
    id_or_name: &str,
) -> Result<Option<(T, ExclusiveLock)>> {
    let find_gone = || -> Result<_> {
        let exists = match kind {
            RecordKind::Vm => core.database.vm(id_or_name)?.is_some(),
            RecordKind::Snapshot => core.database.snapshot(id_or_name)?.is_some(),
        };
        let tombstone = if exists { None } else { core.database.tombstone(kind, id_or_name)? };
        Ok(tombstone.and_then(|tombstone| Some((tombstone.id, tombstone.record?))))
    };
    let Some((id, _)) = find_gone()? else { return Ok(None) };
    let rebuilding = core.locks.rebuilds.exclusive(&id).await;
    let Some((_, record)) = find_gone()? else { return Ok(None) };
    Ok(Some((serde_json::from_str(&record).map_err(Error::internal)?, rebuilding)))
}

async fn rebuild_vm(core: &Arc<Core>, old: VmRecord) -> Result<()> {
    let recipe = Recipe::read(old.recipe.as_deref())?;
    let progress = Progress::unwatched();
    let wait = Wait::of(&recipe.plan, recipe.readiness);
    let (root, settings) = rebuild_root(core, recipe, old.settings, &progress).await?;
    let mut ports = Vec::new();
    for port in &old.ports {
        let same = Publish { host_port: Some(port.host_port), ..port.for_fork() };
        ports.extend(match ports::open(core, &old.id, &[same]).await {
            Err(error) if error.code == Code::PortInUse => {
                ports::open(core, &old.id, &[port.for_fork()]).await?
            }
            opened => opened?,
        });
    }
    let record = VmRecord { recipe: old.recipe, ..VmRecord::new(old.id, old.name, settings) };
    let new = NewVm { record, root, skip_cache: false, ports, wait, budget: Default::default() };
    make_vm(core, new, &progress).await.map(drop)
}

async fn rebuild_snapshot(core: &Arc<Core>, old: SnapshotRecord) -> Result<()> {
    let recipe = Recipe::read(old.recipe.as_deref())?;
    let (layer, settings) = rebuild_root(core, recipe, old.settings, &Progress::unwatched()).await?;
    let name = old.name;
    let recipe = old.recipe;
    let cache_key = old.cache_key;
    keep_layer(core, &layer, old.id, |copy| SnapshotRecord { name, settings, recipe, cache_key, ..copy })
        .await?;
    Ok(())
}

/// Builds the recipe again. The sizes, life, labels and network policy are those that `old` had last.
async fn rebuild_root(
    core: &Arc<Core>,
    mut recipe: Recipe,
    old: Settings,
    progress: &Progress,
) -> Result<(Root, Settings)> {
    let plan = &mut recipe.plan;
    if matches!(plan.base, Base::Image(_)) {
        plan.cpus = Some(old.cpus);
        plan.memory = Some(Size(old.memory_bytes));
        plan.disk = Some(Size(old.disk_bytes));
    }
    let build = build(core, recipe, progress).await?;
    let root = build.stack.build(core, build.root, false, progress).await?;
    Ok((root, Settings { life: old.life, labels: old.labels, policy: old.policy, ..build.settings }))
}
