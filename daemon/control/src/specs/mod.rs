//! From a spec's plan to something that a VM can start from.

pub mod boots;
mod host;
mod layers;
mod output;
pub mod ready;
mod repos;
pub mod root;
mod steps;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ramet_protocol::api::{Code, Labels, SnapshotId, check_labels};
use ramet_protocol::limits::MAX_VM_ENV_BYTES;
use ramet_spec::{Base, Layer, Plan};
use serde::{Deserialize, Serialize};

use crate::database::Settings;
use crate::database::images::ImageRecord;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::{Daemon, secrets};
use layers::Stack;
use root::Root;

/// A plan with its commits and its image fixed, so that it gives the same again. Stored as JSON. It
/// holds no password, and no host settings.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipe {
    pub plan: Plan,
    pub image: Option<ImageRecord>,
    /// Whether it came from a Freestyle client.
    pub is_freestyle: bool,
}

/// All that a VM needs is known, and its layers are yet to be found or built.
pub struct Build {
    /// Of the finished VM.
    pub settings: Settings,
    /// If the plan asks to be recreated.
    pub recipe: Option<String>,
    /// The snapshot that the plan starts from.
    pub base: Option<SnapshotId>,
    pub stack: Stack,
    pub root: Root,
}

impl From<ramet_spec::Error> for Error {
    fn from(error: ramet_spec::Error) -> Self {
        Self::new(error.code, error.message)
    }
}

impl Recipe {
    pub fn read(text: Option<&str>) -> Result<Self> {
        serde_json::from_str(text.unwrap_or_default())
            .map_err(|error| Error::new(Code::Damaged, format!("its recipe cannot be read: {error}")))
    }
}

impl Build {
    pub async fn prepare(daemon: &Arc<Daemon>, recipe: Recipe, progress: &Progress) -> Result<Self> {
        let Recipe { mut plan, image, is_freestyle } = recipe;
        let afresh = plan.skip_cache;
        // Before anything that takes long.
        lay_over(&plan, &mut Settings::default())?;
        for checkout in plan.layers.iter_mut().flat_map(Layer::checkouts).collect::<Vec<_>>() {
            if checkout.resolved.is_none() {
                checkout.resolved = Some(repos::resolve(daemon, checkout, afresh, progress).await?);
            }
        }
        let (root, mut settings) = Root::find(daemon, &plan, image, progress).await?;
        let mut layers = Vec::new();
        if plan.host_settings {
            layers.push(host::apply(host::read(daemon, afresh, progress).await?, &mut settings)?);
        }
        for change in &plan.network {
            settings.policy = settings.policy.with(change).map_err(Error::bad_request)?;
        }
        // Other VMs share these layers, so they get nothing that is this one's own.
        let shared = Settings {
            secrets: Vec::new(),
            labels: Labels::new(),
            life: daemon.default_life(),
            ..settings.clone()
        };
        lay_over(&plan, &mut settings)?;

        let base = root.snapshot().map(|snapshot| snapshot.id.clone());
        let recipe = plan.recreate.then(|| write_recipe(plan.clone(), &root, is_freestyle)).transpose()?;
        layers.extend(plan.layers);
        Ok(Self { settings, recipe, base, stack: Stack::new(&root, shared, layers)?, root })
    }
}

fn write_recipe(plan: Plan, root: &Root, is_freestyle: bool) -> Result<String> {
    let mut recipe = Recipe { plan, image: None, is_freestyle };
    match root {
        Root::Image { image, .. } => recipe.image = Some(ImageRecord::clone(image)),
        Root::Snapshot { record, .. } => recipe.plan.base = Base::Snapshot(record.id.to_string()),
    }
    serde_json::to_string(&recipe).map_err(Error::internal)
}

/// The options that shape no layer.
fn lay_over(plan: &Plan, settings: &mut Settings) -> Result<()> {
    settings.env.extend(plan.env.clone());
    if settings.env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_VM_ENV_BYTES {
        return Err(Error::bad_request(format!("env is over {MAX_VM_ENV_BYTES} bytes")));
    }
    settings.user = plan.user.clone().or(settings.user.take());
    settings.workdir = plan.workdir.clone().or(settings.workdir.take());
    settings.entrypoint.take_if(|_| plan.entrypoint == Some(false));
    settings.life = settings.life.with(&plan.life()).map_err(Error::bad_request)?;
    settings.labels.extend(plan.labels.clone());
    check_labels(&settings.labels).map_err(Error::bad_request)?;
    secrets::add(&mut settings.secrets, &plan.secrets)
}

pub fn hash(inputs: &serde_json::Value) -> String {
    blake3::hash(inputs.to_string().as_bytes()).to_hex().to_string()
}
