//! Recreate: making a deleted or evicted VM or snapshot again from its recipe, under its old id.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use ramet_protocol::api::{Code, Publish};
use ramet_protocol::size::Size;
use ramet_spec::Base;

use super::create::{Wait, keep_layer, make_vm};
use crate::database::{Settings, SnapshotRecord, VmRecord};
use crate::error::Result;
use crate::progress::Progress;
use crate::specs::root::Root;
use crate::specs::{Build, Recipe};
use crate::{Daemon, ports};

/// Boxed because it opens ports, whose connections may call for another of these.
pub fn vm(daemon: Arc<Daemon>, old: VmRecord) -> BoxFuture<'static, Result<()>> {
    Box::pin(remake_vm(daemon, old))
}

async fn remake_vm(daemon: Arc<Daemon>, old: VmRecord) -> Result<()> {
    let (recipe, progress) = (Recipe::read(old.recipe.as_deref())?, Progress::unwatched());
    let wait = Wait::of(&recipe.plan, recipe.is_freestyle);
    let (root, settings) = rebuild(&daemon, recipe, old.settings, &progress).await?;
    let mut held = Vec::new();
    for port in &old.ports {
        let same = Publish { host_port: Some(port.host_port), ..port.for_fork() };
        held.extend(match ports::open(&daemon, &old.id, &[same]).await {
            Err(error) if error.code == Code::PortInUse => {
                ports::open(&daemon, &old.id, &[port.for_fork()]).await?
            }
            opened => opened?,
        });
    }
    let vm = VmRecord { recipe: old.recipe, ..VmRecord::new(old.id, old.name, settings) };
    make_vm(&daemon, vm, (root, false), held, wait, Default::default(), &progress).await.map(drop)
}

pub async fn snapshot(daemon: Arc<Daemon>, old: SnapshotRecord) -> Result<()> {
    let recipe = Recipe::read(old.recipe.as_deref())?;
    let (layer, settings) = rebuild(&daemon, recipe, old.settings, &Progress::unwatched()).await?;
    let (name, recipe, cache_key) = (old.name, old.recipe, old.cache_key);
    keep_layer(&daemon, &layer, old.id, |copy| SnapshotRecord { name, settings, recipe, cache_key, ..copy })
        .await?;
    Ok(())
}

/// What was changed from outside since the create is kept.
async fn rebuild(
    daemon: &Arc<Daemon>,
    mut recipe: Recipe,
    old: Settings,
    progress: &Progress,
) -> Result<(Root, Settings)> {
    let plan = &mut recipe.plan;
    if matches!(plan.base, Base::Image(_)) {
        (plan.cpus, plan.memory, plan.disk) =
            (Some(old.cpus), Some(Size(old.memory_bytes)), Some(Size(old.disk_bytes)));
    }
    let build = Build::prepare(daemon, recipe, progress).await?;
    let root = build.stack.build(daemon, build.root, false, progress).await?;
    Ok((root, Settings { life: old.life, labels: old.labels, policy: old.policy, ..build.settings }))
}
