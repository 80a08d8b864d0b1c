//! From a spec, however nested and spelled, to one base, one set of options and a list of build steps.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ramet_protocol::api::{
    ChangeCheckpoints, ChangeLife, ChangePolicy, DockerCredentials, Labels, Name, Persistence, Publish, Spec,
    nullable,
};
use ramet_protocol::cpu::CpuBaseline;
use ramet_protocol::limits::{MAX_SPEC_DEPTH, MAX_SPEC_LAYERS};
use ramet_protocol::size::Size;
use serde::{Deserialize, Serialize};

use crate::levels::{self, Scope};
use crate::{Error, Layer, Result, Step, dockerfile, options};

pub const DEBIAN_IMAGE: &str = "debian";

#[derive(Clone, Copy, Debug)]
pub struct Defaults<'a> {
    /// For a request that names no image, nests no spec and builds nothing. Others get `debian`.
    pub image: &'a str,
    /// The URL that `owner/name` is found under.
    pub git_base: &'a str,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Base {
    Image(String),
    /// An id or a name.
    Snapshot(String),
}

impl Default for Base {
    fn default() -> Self {
        Self::Image(DEBIAN_IMAGE.into())
    }
}

/// Stored as JSON to recreate from, so a new field needs a default. No password is stored with it.
/// An option is `None` where no spec named it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Plan {
    pub base: Base,
    #[serde(skip)]
    pub docker_credentials: Option<DockerCredentials>,
    pub kernel: Option<PathBuf>,
    pub cpus: Option<u32>,
    pub cpu_baseline: Option<CpuBaseline>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    pub entrypoint: Option<bool>,
    pub host_settings: bool,
    pub layers: Vec<Layer>,
    /// It holds for one build, and not for a later recreate.
    #[serde(skip)]
    pub skip_cache: bool,

    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub secrets: Vec<String>,
    pub name: Option<Name>,
    pub labels: Labels,
    pub publish: Vec<Publish>,
    /// To be applied in order.
    pub network: Vec<ChangePolicy>,
    /// A VM that is recreated keeps the budget that it had.
    #[serde(skip)]
    pub budget: ramet_protocol::api::ChangeBudget,
    pub persistence: Option<Persistence>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    pub idle_timeout_seconds: Option<Option<u64>>,
    pub activity_threshold_bytes: Option<u64>,
    pub checkpoints: ChangeCheckpoints,
    pub recreate: bool,
    pub wait_for_ready_signal: bool,
    pub ready_signal_timeout_seconds: Option<u64>,
}

impl Plan {
    pub fn life(&self) -> ChangeLife {
        let Self { idle_timeout_seconds, activity_threshold_bytes, persistence, checkpoints, .. } = *self;
        ChangeLife { idle_timeout_seconds, activity_threshold_bytes, persistence, checkpoints }
    }
}

pub fn plan(spec: &Spec, defaults: &Defaults) -> Result<Plan> {
    let specs = innermost_first(spec)?;
    let mut plan = Plan::default();
    let mut scope = Scope::default();
    let mut bases = Vec::new();
    let mut dockerfiles = Vec::new();
    for spec in &specs {
        bases.extend(spec.image.clone().map(Base::Image));
        bases.extend(spec.snapshot_id.clone().map(Base::Snapshot));
        dockerfiles.extend(spec.base_image.iter().map(|image| image.dockerfile_content.as_str()));
    }
    dockerfiles.dedup();
    match dockerfiles[..] {
        [] => {}
        [text] => {
            let image = dockerfile::read(text)?;
            bases.push(Base::Image(image.from));
            // Its user is for commands only: set-up and services stay with root.
            plan.layers = image.layers;
            plan.user = image.scope.user;
            scope = Scope { user: None, ..image.scope };
        }
        _ => return Err(Error::bad("nested specs can have only one baseImage")),
    }

    for spec in &specs {
        options::apply(spec, &mut plan)?;
        levels::add(spec, defaults, &mut scope, &mut plan.layers)?;
        if plan.layers.len() > MAX_SPEC_LAYERS {
            return Err(Error::bad(format!(
                "the spec comes to over {MAX_SPEC_LAYERS} layers; join some of its set-up commands"
            )));
        }
    }
    plan.env = scope.env;
    plan.user = scope.user.or(plan.user);
    plan.workdir = scope.workdir;
    plan.layers.iter().flat_map(|layer| &layer.steps).try_for_each(Step::check)?;

    bases.dedup();
    plan.base = match &bases[..] {
        [] if specs.len() == 1 && plan.layers.is_empty() => Base::Image(defaults.image.into()),
        [] => Base::default(),
        [base] => base.clone(),
        [Base::Image(one) | Base::Snapshot(one), Base::Image(other) | Base::Snapshot(other), ..] => {
            return Err(Error::bad(format!(
                "a VM starts from one image, snapshotId or baseImage, not from both {one:?} and {other:?}"
            )));
        }
    };
    Ok(plan)
}

fn innermost_first(outermost: &Spec) -> Result<Vec<&Spec>> {
    let mut specs = vec![outermost];
    while specs.len() <= MAX_SPEC_DEPTH {
        let Spec { spec, snapshot, template, .. } = specs[0];
        match [spec, snapshot, template].into_iter().flatten().collect::<Vec<_>>()[..] {
            [] => return Ok(specs),
            [inner] => specs.insert(0, inner),
            _ => return Err(Error::bad("a spec is built on one of spec, snapshot and template, not on two")),
        }
    }
    Err(Error::bad(format!("specs can be nested at most {MAX_SPEC_DEPTH} deep")))
}
