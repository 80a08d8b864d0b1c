//! Create: a VM or a snapshot, from an image, a snapshot or a spec.

use std::sync::Arc;

use ramet_base::error::{Context, Error, Result};
use ramet_base::progress::Progress;
use ramet_machine::guest::ready;
use ramet_protocol::api::{Code, DEBIAN_IMAGE, Name, Snapshot, Spec, Vm};
use ramet_spec::{Defaults, Layer, Plan, Step};
use ramet_store::{Attempt, RecordKind, SnapshotRecord, VmRecord};
use serde_json::json;

use super::make::{NewVm, Wait, keep_layer, make_vm};
use super::materialize;
use crate::ports;
use crate::specs::root::hash;
use crate::specs::{Readiness, Recipe};
use crate::state::Core;
use crate::state::locks::Subject;
use crate::vm_lock::VmLock;

/// What a create needs beside its spec.
pub struct CreateOptions {
    pub attempt: Attempt,
    /// Gets the build's updates. The build is cancelled if its client leaves.
    pub progress: Progress,
    /// The image of a VM whose spec names none.
    pub default_image: &'static str,
    pub readiness: Readiness,
}

pub async fn vm(core: Arc<Core>, spec: Box<Spec>, options: CreateOptions) -> Result<Vm> {
    let what = format!("cannot create {}", spec.name.as_ref().map_or("a VM", Name::as_str));
    let created = async {
        let CreateOptions { attempt, progress, default_image, readiness } = &options;
        let id = attempt.vm_id(0);
        let _create_lock = core.locks.creates.exclusive(&Subject::Vm(id.clone())).await;
        if attempt.is_retry()
            && (core.database.vm(id.as_str())?.is_some()
                || core.database.tombstone(RecordKind::Vm, id.as_str())?.is_some())
        {
            return Ok(VmLock::acquire(&core, id.as_str()).await?.describe());
        }
        let plan = plan(&core, &spec, default_image, progress)?;
        let name = plan.name.clone();
        let skip_cache = plan.skip_cache;
        let wait = Wait::of(&plan, *readiness);
        if let Some(name) = &name {
            check_is_free(name, core.database.vm(name.as_str())?.map(|vm| vm.id))?;
        }
        let ports = ports::open(&core, &id, &plan.publish).await?;
        let budget = plan.budget;
        let build =
            materialize::build(&core, Recipe { plan, image: None, readiness: *readiness }, progress).await?;
        let root = build.stack.build(&core, build.root, skip_cache, progress).await?;
        let record = VmRecord {
            snapshot_id: build.base,
            recipe: build.recipe,
            ..VmRecord::new(id, name, build.settings)
        };
        make_vm(&core, NewVm { record, root, skip_cache, ports, wait, budget }, progress).await
    };
    created.await.context(what)
}

/// The same request again gives the same snapshot, for as long as that is kept.
pub async fn snapshot(core: Arc<Core>, spec: Box<Spec>, options: CreateOptions) -> Result<Snapshot> {
    let what = format!("cannot create {}", spec.name.as_ref().map_or("a snapshot", Name::as_str));
    let created = async {
        let CreateOptions { attempt, progress, readiness, .. } = &options;
        let id = attempt.snapshot_id();
        let _create_lock = core.locks.creates.exclusive(&Subject::Snapshot(id.clone())).await;
        if let Some(made) = core.database.snapshot(id.as_str())? {
            return Ok(made);
        }
        let mut plan = plan(&core, &spec, DEBIAN_IMAGE, progress)?;
        if !plan.publish.is_empty() {
            let message =
                "a snapshot has no ports; leave out \"publish\" and \"ports\", and give them to its VMs";
            return Err(Error::new(Code::UnsupportedOption, message));
        }
        if plan.budget.sets_anything() {
            let message = "a snapshot has no budget; leave out \"budget\", and give one to each of its VMs";
            return Err(Error::new(Code::UnsupportedOption, message));
        }
        plan.persistence.map(|given| given.checked_for_snapshot()).transpose().map_err(Error::bad_request)?;
        plan.layers.extend(last_layer(&plan, *readiness, &core));
        let name = plan.name.clone();
        let skip_cache = plan.skip_cache;
        let build =
            materialize::build(&core, Recipe { plan, image: None, readiness: *readiness }, progress).await?;
        let key = hash(&json!([build.stack.key(), name, build.settings, build.recipe.is_some()]));
        let same = || if skip_cache { Ok(None) } else { core.database.snapshot_by_key(&key) };
        if let Some(same) = same()? {
            build.stack.report_cached(0..usize::MAX, progress);
            core.database.touch_snapshot(&same.id)?;
            return Ok(same);
        }
        if let Some(name) = &name {
            check_is_free(name, core.database.snapshot(name.as_str())?.map(|snapshot| snapshot.id))?;
        }
        let layer = build.stack.build(&core, build.root, skip_cache, progress).await?;
        let _lock = core.locks.cache_keys.exclusive(&key).await;
        if let Some(same) = same()? {
            return Ok(same);
        }
        let settings = build.settings;
        let recipe = build.recipe;
        let cache_key = Some(key.clone());
        keep_layer(&core, &layer, id, |copy| SnapshotRecord { name, settings, recipe, cache_key, ..copy })
            .await
    };
    Ok(created.await.context(what)?.into_api())
}

/// The layer that a snapshot's plan needs at its end, if any. A snapshot is a copy of its last layer, so
/// there must be one, and any wait for the ready signal must be part of it.
fn last_layer(plan: &Plan, readiness: Readiness, core: &Core) -> Option<Layer> {
    let steps: Vec<_> = match Wait::of(plan, readiness) {
        Wait::Signal(seconds) => vec![Step::Run {
            title: "ramet-guest await-ready --signal".into(),
            exec: ready::until_signalled(seconds, core.host.time_scale()),
        }],
        // A builder always starts up.
        Wait::Nothing | Wait::StartUp(_) => Vec::new(),
    };
    let title = if steps.is_empty() { "start" } else { "ready signal" };
    (plan.layers.is_empty() || !steps.is_empty()).then(|| Layer {
        title: title.into(),
        steps,
        discriminator: None,
    })
}

fn plan(core: &Core, spec: &Spec, image: &str, progress: &Progress) -> Result<Plan> {
    let mut plan = ramet_spec::plan(spec, &Defaults { image, git_base: &core.config.git_base })?;
    ready::check(plan.ready_signal_timeout_seconds)?;
    plan.secrets.iter().try_for_each(|name| core.database.require_secret(name).map(drop))?;
    let has_password = plan.docker_credentials.is_some()
        || plan.layers.iter_mut().flat_map(Layer::checkouts).any(|checkout| checkout.given.is_some());
    if plan.recreate && has_password {
        progress.notice(
            "a password in the request is not stored, so a recreate may be unable to fetch what needs it",
        );
    }
    Ok(plan)
}

/// Fails early, so that no build is wasted. The database checks again when the record is stored.
fn check_is_free(name: &Name, holder: Option<impl std::fmt::Display>) -> Result<()> {
    match holder {
        Some(id) => {
            Err(Error::new(Code::NameTaken, format!("{id} is already named {name}; choose another name")))
        }
        None => Ok(()),
    }
}
