//! From a spec's plan to something that a VM can start from.

pub mod boots;
mod host;
mod layers;
pub mod root;
mod steps;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ramet_base::error::{Error, Result};
use ramet_base::locks::SharedLock;
use ramet_base::progress::Progress;
use ramet_protocol::api::{Code, Labels, SnapshotId, check_labels};
use ramet_protocol::limits::MAX_VM_ENV_BYTES;
use ramet_spec::{Base, Layer, Plan};
use ramet_store::images::ImageRecord;
use ramet_store::{Settings, SnapshotRecord};
use serde::{Deserialize, Serialize};

use self::layers::Stack;
use self::root::Root;
use crate::state::Core;

/// A plan with its commits and its image fixed, so that it gives the same again. Stored as JSON. It
/// holds no password, and no host settings.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    pub plan: Plan,
    pub image: Option<ImageRecord>,
    #[serde(rename = "is_freestyle")]
    pub readiness: Readiness,
}

/// What it means for a new VM to be ready, if its spec asks to wait for that. Stored as a boolean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "bool", into = "bool")]
pub enum Readiness {
    /// A program in it has run `ramet-guest ready`.
    #[default]
    Signal,
    /// It has started up. This is for clients whose guests know no such command.
    StartUp,
}

impl From<bool> for Readiness {
    fn from(is_start_up: bool) -> Self {
        if is_start_up { Self::StartUp } else { Self::Signal }
    }
}

impl From<Readiness> for bool {
    fn from(readiness: Readiness) -> Self {
        readiness == Readiness::StartUp
    }
}

/// All that a VM needs is known, and its layers are yet to be found or built.
pub struct Build {
    /// The settings of the finished VM.
    pub settings: Settings,
    /// The recipe as JSON, if the plan asks to be recreated.
    pub recipe: Option<String>,
    /// The snapshot that the plan starts from.
    pub base: Option<SnapshotId>,
    pub stack: Stack,
    pub root: Root,
}

impl Recipe {
    /// Refuses options that no VM could have, and then fixes the commit of each repository.
    pub async fn resolve(&mut self, core: &Core, progress: &Progress) -> Result<()> {
        apply_options(&self.plan, &mut Settings::default())?;
        let skip_cache = self.plan.skip_cache;
        for checkout in self.plan.layers.iter_mut().flat_map(Layer::checkouts).collect::<Vec<_>>() {
            if checkout.resolved.is_none() {
                checkout.resolved = Some(core.repositories.resolve(checkout, skip_cache, progress).await?);
            }
        }
        Ok(())
    }

    pub fn read(text: Option<&str>) -> Result<Self> {
        serde_json::from_str(text.unwrap_or_default())
            .map_err(|error| Error::new(Code::Damaged, format!("its recipe cannot be read: {error}")))
    }
}

impl Build {
    /// `base` is the snapshot that the plan starts from, unless that is an image.
    pub async fn prepare(
        core: &Arc<Core>,
        mut recipe: Recipe,
        base: Option<(SnapshotRecord, SharedLock)>,
        progress: &Progress,
    ) -> Result<Self> {
        recipe.resolve(core, progress).await?;
        let Recipe { plan, image, readiness } = recipe;
        let (root, mut settings) = match (base, &plan.base) {
            (Some((record, held)), _) => Root::of_snapshot(record, held, &plan)?,
            (None, Base::Image(name)) => Root::of_image(core, name, &plan, image, progress).await?,
            (None, Base::Snapshot(_)) => return Err(Error::internal("its snapshot is not held")),
        };
        let mut layers = Vec::new();
        if plan.host_settings {
            layers
                .push(host::apply(core.host_settings.read(plan.skip_cache, progress).await?, &mut settings)?);
        }
        for change in &plan.network {
            settings.policy = settings.policy.with(change).map_err(Error::bad_request)?;
        }
        // Other VMs share these layers, so they get nothing that is this one's own.
        let shared = Settings {
            secrets: Vec::new(),
            labels: Labels::new(),
            life: core.default_life(),
            ..settings.clone()
        };
        apply_options(&plan, &mut settings)?;

        let base = root.snapshot().map(|snapshot| snapshot.id.clone());
        let recipe = plan.recreate.then(|| write_recipe(plan.clone(), &root, readiness)).transpose()?;
        layers.extend(plan.layers);
        Ok(Self { settings, recipe, base, stack: Stack::new(&root, shared, layers)?, root })
    }
}

fn write_recipe(plan: Plan, root: &Root, readiness: Readiness) -> Result<String> {
    let mut recipe = Recipe { plan, image: None, readiness };
    match root {
        Root::Image { image, .. } => recipe.image = Some(ImageRecord::clone(image)),
        Root::Snapshot { record, .. } => recipe.plan.base = Base::Snapshot(record.id.to_string()),
    }
    serde_json::to_string(&recipe).map_err(Error::internal)
}

/// Applies the plan's options that have no effect on any layer.
fn apply_options(plan: &Plan, settings: &mut Settings) -> Result<()> {
    settings.env.extend(plan.env.clone());
    if settings.env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_VM_ENV_BYTES {
        return Err(Error::bad_request(format!("env is over {MAX_VM_ENV_BYTES} bytes")));
    }
    settings.user = plan.user.clone().or(settings.user.take());
    settings.workdir = plan.workdir.clone().or(settings.workdir.take());
    if plan.entrypoint == Some(false) {
        settings.entrypoint = None;
    }
    settings.life = settings.life.with(&plan.life()).map_err(Error::bad_request)?;
    settings.labels.extend(plan.labels.clone());
    check_labels(&settings.labels).map_err(Error::bad_request)?;
    settings.add_secrets(&plan.secrets)
}
