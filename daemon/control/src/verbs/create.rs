//! Create: a VM or a snapshot, from an image, a snapshot or a spec.

use std::slice::from_ref;
use std::sync::Arc;

use ramet_protocol::api::{
    ChangeBudget, Code, DEBIAN_IMAGE, DEFAULT_IMAGE, Name, Snapshot, SnapshotId, Spec, Vm,
};
use ramet_spec::{Defaults, Layer, Plan};
use serde_json::json;

use super::launch::{Made, bring_up, launch, make_all, settle};
use crate::attempt::Attempt;
use crate::database::{Kind, SnapshotRecord, VmRecord};
use crate::error::{Context, Error, Result};
use crate::ports::Held;
use crate::progress::Progress;
use crate::specs::boots::Boot;
use crate::specs::root::Root;
use crate::specs::{self, Build, Recipe, ready};
use crate::vmm::Standbys;
use crate::{Daemon, log, ports, secrets};

pub struct Caller {
    pub attempt: Attempt,
    pub progress: Progress,
    /// Such a client expects `debian`, and its guests know no `ramet-guest ready`.
    pub is_freestyle: bool,
}

/// What a new VM is waited for, beyond being able to run a command. Each has its timeout.
#[derive(Clone, Copy)]
pub enum Wait {
    Nothing,
    StartUp(Option<u64>),
    Signal(Option<u64>),
}

impl Wait {
    pub fn of(plan: &Plan, is_freestyle: bool) -> Self {
        match plan.ready_signal_timeout_seconds {
            _ if !plan.wait_for_ready_signal => Self::Nothing,
            seconds if is_freestyle => Self::StartUp(seconds),
            seconds => Self::Signal(seconds),
        }
    }
}

pub async fn vm(daemon: Arc<Daemon>, spec: Box<Spec>, caller: Caller) -> Result<Vm> {
    let what = format!("cannot create {}", spec.name.as_ref().map_or("a VM", Name::as_str));
    let created = async {
        let (id, progress, is_freestyle) = (caller.attempt.vm_id(0), &caller.progress, caller.is_freestyle);
        let _only_try = daemon.queues.alone(&format!("create {id}")).await;
        if caller.attempt.is_retry()
            && (daemon.database.vm(id.as_str())?.is_some()
                || daemon.database.tombstone(Kind::Vm, id.as_str())?.is_some())
        {
            return Ok(daemon.turn(id.as_str()).await?.describe());
        }
        let plan = plan(&daemon, &spec, if is_freestyle { DEBIAN_IMAGE } else { DEFAULT_IMAGE }, progress)?;
        let (name, afresh, wait) = (plan.name.clone(), plan.skip_cache, Wait::of(&plan, is_freestyle));
        if let Some(name) = &name {
            check_is_free(name, daemon.database.vm(name.as_str())?.map(|vm| vm.id))?;
        }
        let (ports, budget) = (ports::open(&daemon, &id, &plan.publish).await?, plan.budget);
        let build = Build::prepare(&daemon, Recipe { plan, image: None, is_freestyle }, progress).await?;
        let root = build.stack.build(&daemon, build.root, afresh, progress).await?;
        let vm = VmRecord {
            snapshot_id: build.base,
            recipe: build.recipe,
            ..VmRecord::new(id, name, build.settings)
        };
        make_vm(&daemon, vm, (root, afresh), ports, wait, budget, progress).await
    };
    created.await.context(what)
}

/// With `afresh`, it boots even if there is a cached boot.
pub(super) async fn make_vm(
    daemon: &Arc<Daemon>,
    mut vm: VmRecord,
    (root, afresh): (Root, bool),
    ports: Vec<Held>,
    wait: Wait,
    budget: ChangeBudget,
    progress: &Progress,
) -> Result<Vm> {
    vm.ports = ports.iter().map(|port| port.published).collect();
    let boot = if afresh { None } else { Boot::of(daemon, &root, &vm.settings)? };
    let cached = match &boot {
        Some(boot) => boot.take(daemon).await?,
        None => None,
    };
    let is_cached = cached.is_some();
    let snapshot = cached.as_ref().unwrap_or(&root).snapshot().map(|snapshot| snapshot.id.clone());
    let made = match (wait, budget.sets_anything()) {
        (Wait::Nothing, false) => Made::WithFolders,
        _ => Made::WithRecords,
    };
    let (source, link) = cached.as_ref().unwrap_or(&root).source(daemon, &vm.settings, progress).await?;
    let (turn, began) = (daemon.first_turn(vm).await, std::time::Instant::now());
    let make = async {
        crate::budgets::give(daemon, &turn.vm.id, &budget)?;
        match (launch(daemon, &turn.vm, source).await, &cached) {
            // That is how a VMM refuses a snapshot.
            (Err(error), Some(cached)) if error.code == Code::BadRequest => {
                log(format_args!("a cached boot is discarded: {error}"));
                Boot::discard(daemon, cached);
                let (source, _link) = root.source(daemon, &turn.vm.settings, progress).await?;
                bring_up(&turn, source).await?;
            }
            (vmm, _) => settle(&turn, vmm?, turn.identity().booted_if(is_cached)).await?,
        }
        daemon.metrics.took("create", began);
        drop((root, cached, link));
        let is_ready = async {
            match wait {
                Wait::Nothing => Ok(()),
                Wait::StartUp(seconds) => {
                    progress.unless_cancelled(daemon, ready::started_up(&turn.guest()?, seconds)).await
                }
                Wait::Signal(seconds) => {
                    progress.unless_cancelled(daemon, ready::wait(&turn.guest()?, seconds)).await
                }
            }
        };
        let vmm = turn.process().ok_or_else(|| Error::internal("it has no process"))?;
        let waited = vmm.unless_stalled(Box::pin(is_ready)).await?;
        waited.map_err(|error| Error::new(error.code, turn.place().with_console(&error.message)))
    };
    make_all(daemon, from_ref(&turn), made, make).await?;
    daemon.ports.keep(&turn.vm.id, ports);
    match boot.filter(|boot| !is_cached || boot.serves_one_vm()) {
        Some(boot) => boot.cache(&turn),
        None => snapshot.into_iter().for_each(|snapshot| Standbys::expect_start(daemon, snapshot)),
    }
    Ok(turn.describe())
}

/// The same request again gives the same snapshot, for as long as that is kept.
pub async fn snapshot(daemon: Arc<Daemon>, spec: Box<Spec>, caller: Caller) -> Result<Snapshot> {
    let what = format!("cannot create {}", spec.name.as_ref().map_or("a snapshot", Name::as_str));
    let created = async {
        let (id, progress, is_freestyle) =
            (caller.attempt.snapshot_id(), &caller.progress, caller.is_freestyle);
        let _only_try = daemon.queues.alone(&format!("create {id}")).await;
        if let Some(made) = daemon.database.snapshot(id.as_str())? {
            return Ok(made);
        }
        let mut plan = plan(&daemon, &spec, DEBIAN_IMAGE, progress)?;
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
        plan.layers.extend(last_layer(&plan, is_freestyle, &daemon));
        let (name, afresh) = (plan.name.clone(), plan.skip_cache);
        let build = Build::prepare(&daemon, Recipe { plan, image: None, is_freestyle }, progress).await?;
        let key = specs::hash(&json!([build.stack.key(), name, build.settings, build.recipe.is_some()]));
        let same = || if afresh { Ok(None) } else { daemon.database.snapshot_by_key(&key) };
        if let Some(same) = same()? {
            build.stack.tell_cached(0..usize::MAX, progress);
            daemon.database.touch_snapshot(&same.id)?;
            return Ok(same);
        }
        if let Some(name) = &name {
            check_is_free(name, daemon.database.snapshot(name.as_str())?.map(|snapshot| snapshot.id))?;
        }
        let layer = build.stack.build(&daemon, build.root, afresh, progress).await?;
        let _alone = daemon.queues.alone(&key).await;
        if let Some(same) = same()? {
            return Ok(same);
        }
        let (settings, recipe, cache_key) = (build.settings, build.recipe, Some(key.clone()));
        keep_layer(&daemon, &layer, id, |copy| SnapshotRecord { name, settings, recipe, cache_key, ..copy })
            .await
    };
    Ok(created.await.context(what)?.into_api())
}

/// A snapshot is a copy of its last layer, so it needs one, and is ready if that is.
fn last_layer(plan: &Plan, is_freestyle: bool, daemon: &Daemon) -> Option<Layer> {
    let steps: Vec<_> = match Wait::of(plan, is_freestyle) {
        Wait::Signal(seconds) => vec![ready::step(seconds, daemon.slowness())],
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

/// Makes a snapshot of a cached layer, which then outlasts the cache.
pub(super) async fn keep_layer(
    daemon: &Daemon,
    layer: &Root,
    id: SnapshotId,
    adapt: impl FnOnce(SnapshotRecord) -> SnapshotRecord,
) -> Result<SnapshotRecord> {
    let layer = layer.snapshot().ok_or_else(|| Error::internal("its plan has no layer"))?;
    let copy = SnapshotRecord { id, is_layer: false, created_at: crate::database::now(), ..layer.clone() };
    super::snapshot::copy(daemon, layer, adapt(copy)).await
}

fn plan(daemon: &Daemon, spec: &Spec, image: &str, progress: &Progress) -> Result<Plan> {
    let mut plan = ramet_spec::plan(spec, &Defaults { image, git_base: &daemon.config.git_base })?;
    ready::check(plan.ready_signal_timeout_seconds)?;
    plan.secrets.iter().try_for_each(|name| secrets::value(daemon, name).map(drop))?;
    let has_password = plan.docker_credentials.is_some()
        || plan.layers.iter_mut().flat_map(Layer::checkouts).any(|checkout| checkout.given.is_some());
    if plan.recreate && has_password {
        progress.notice(
            "a password in the request is not stored, so a recreate may be unable to fetch what needs it",
        );
    }
    Ok(plan)
}

/// So that no build is wasted. The database has the last word.
fn check_is_free(name: &Name, holder: Option<impl std::fmt::Display>) -> Result<()> {
    holder.map_or(Ok(()), |id| {
        Err(Error::new(Code::NameTaken, format!("{id} is already named {name}; choose another name")))
    })
}
