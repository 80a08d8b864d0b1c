//! New sandboxes: from a template, or as forks.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use ramet_base::progress::Progress;
use ramet_engine::{CreateOptions, Engine, Readiness};
use ramet_protocol::api::{
    DEBIAN_IMAGE, DEFAULT_IMAGE, ForkVm, Labels, Persistence, Setup, SetupCommand, SnapshotId, Spec,
};
use ramet_protocol::limits::{MAX_FORK_COUNT, MAX_SANDBOX_METADATA_BYTES};
use ramet_protocol::size::{MIB, Size};
use ramet_store::Attempt;
use ramet_store::sandboxes::{OnTimeout, Terms};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::describe;
use super::extract::{Asked, Id, timeout};
use super::network::Rules;
use crate::e2b::fault::{Fault, Result};
use crate::e2b::sandbox::{Sandbox, Sandboxes};
use crate::idempotency::{KEY_HEADER, KeyedRequest};
use crate::state::Shared;

/// What the packages send for no template.
const BASE_TEMPLATE: &str = "base";
/// Each sandbox's VM has this label. A snapshot that inherited it has the default user already.
const LABEL: (&str, &str) = ("e2b", "sandbox");

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    metadata: BTreeMap<String, String>,
    env_vars: BTreeMap<String, String>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Rules,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

pub async fn create(
    State(server): Shared,
    headers: HeaderMap,
    asked: Asked<NewSandbox>,
) -> Result<(StatusCode, Json<Value>)> {
    let asked = asked?.0;
    let request = headers.get(KEY_HEADER).map(|key| {
        let key = key.as_bytes();
        KeyedRequest::new(&json!([key]).to_string(), &[json!([key, asked]).to_string().as_bytes()])
    });
    let (spec, terms) = asked.plan(&server.engine)?;
    let sandbox = server.sandboxes.batch(|sandboxes| make(sandboxes, spec, terms, request)).await?;
    Ok((StatusCode::CREATED, Json(describe::with_token(&server, &sandbox))))
}

async fn make(
    sandboxes: Sandboxes,
    spec: Box<Spec>,
    terms: Terms,
    request: Option<KeyedRequest>,
) -> ramet_base::error::Result<Sandbox> {
    let _key_lock = match &request {
        Some(request) => match sandboxes.claim(request).await? {
            (_, Some(made)) => return sandboxes.get(made.id.as_str()),
            (lock, None) => Some(lock),
        },
        None => None,
    };
    let attempt = Attempt::fresh()?;
    let id = attempt.vm_id(0);
    // The build goes on if its client gives up, so that the next try finds the template built.
    let progress = Progress::unwatched();
    let options =
        CreateOptions { attempt, progress, default_image: DEFAULT_IMAGE, readiness: Readiness::Signal };
    let vm = sandboxes.engine.create_vm(spec, options);
    Ok(sandboxes.make(&[id], &terms, request, vm).await?.remove(0))
}

impl NewSandbox {
    fn plan(self, engine: &Engine) -> Result<(Box<Spec>, Terms)> {
        let on_timeout = match (self.auto_pause, self.auto_pause_memory) {
            (false, _) => OnTimeout::Delete,
            (true, Some(false)) => OnTimeout::Stop,
            (true, _) => OnTimeout::Suspend,
        };
        let auto_resume = self.auto_resume.is_some_and(|asked| asked.enabled);
        if auto_resume && on_timeout != OnTimeout::Suspend {
            return Err(Fault::invalid("autoResume needs autoPause, with the memory kept"));
        }
        let metadata_bytes: usize = self.metadata.iter().map(|(name, value)| name.len() + value.len()).sum();
        if metadata_bytes > MAX_SANDBOX_METADATA_BYTES {
            return Err(Fault::invalid(format!("metadata is over {MAX_SANDBOX_METADATA_BYTES} bytes")));
        }
        let (base, template, alias) = template(engine, self.template.as_deref().unwrap_or(BASE_TEMPLATE))?;
        let is_private = self.network.allow_public_traffic == Some(false);
        // The template is a spec of its own, so that sandboxes with other variables share its layer.
        let spec = Spec {
            spec: Some(Box::new(base)),
            cpus: self.cpu_count,
            memory: self.memory_mib.map(|mib| Size(u64::from(mib) * MIB)),
            env: self.env_vars,
            network: self.network.policy(self.allow_internet_access)?,
            labels: Labels::from([(LABEL.0.into(), LABEL.1.into())]),
            // A paused sandbox is kept until it is killed.
            persistence: Some(Persistence::Persistent {}),
            idle_timeout_seconds: Some(None),
            ..Spec::default()
        };
        let metadata = self.metadata;
        let timeout_seconds = timeout(self.timeout)?;
        let terms = Terms { template, alias, metadata, timeout_seconds, on_timeout, auto_resume, is_private };
        Ok((Box::new(spec), terms))
    }
}

/// A template's spec, its id and its alias. Adding the user makes a layer, so that an image boots once
/// and later sandboxes only resume.
fn template(engine: &Engine, name: &str) -> Result<(Spec, String, Option<String>)> {
    let add_user =
        SetupCommand { run: include_str!("user.sh").into(), user: Some("root".into()), ..Default::default() };
    let spec = Spec { setup: vec![Setup::Command(add_user)], ..Spec::default() };
    if name == BASE_TEMPLATE {
        return Ok((Spec { image: Some(DEBIAN_IMAGE.into()), ..spec }, name.into(), None));
    }
    let untagged = super::snapshots::untagged(name);
    if let Some(snapshot) = engine.find_snapshot_record(untagged)? {
        let has_user = snapshot.settings.labels.contains_key(LABEL.0);
        let id = snapshot.id.to_string();
        let spec = if has_user { Spec::default() } else { spec };
        return Ok((
            Spec { snapshot_id: Some(id.clone()), ..spec },
            id,
            snapshot.name.map(|name| name.to_string()),
        ));
    }
    // What was a snapshot is not looked for in a registry. The create says what became of it.
    let was_snapshot = untagged.parse::<SnapshotId>().is_ok() || engine.was_snapshot(untagged)?;
    let (snapshot_id, image) =
        if was_snapshot { (Some(untagged.into()), None) } else { (None, Some(name.into())) };
    Ok((Spec { snapshot_id, image, ..spec }, name.into(), None))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    timeout: Option<u64>,
    count: Option<u32>,
}

pub async fn fork(State(server): Shared, id: Id, asked: Asked<Fork>) -> Result<(StatusCode, Json<Value>)> {
    let asked = asked?.0;
    let timeout_seconds = timeout(asked.timeout)?;
    let count = asked.count.unwrap_or(1);
    if !(1..=MAX_FORK_COUNT).contains(&count) {
        return Err(Fault::invalid(format!("count is 1 to {MAX_FORK_COUNT}, not {count}")));
    }
    let parent = server.sandboxes.get(&id?.0)?;
    let terms = Terms { timeout_seconds, ..parent.record.terms };
    let forks = server.sandboxes.batch(|sandboxes| async move {
        let attempt = Attempt::fresh()?;
        let ids: Vec<_> = (0..count).map(|index| attempt.vm_id(index)).collect();
        let request = ForkVm { count: Some(count), from: None };
        let vms = sandboxes.engine.fork(parent.vm.id.as_str(), request, attempt);
        sandboxes.make(&ids, &terms, None, vms).await
    });
    let result = |fork: &Sandbox| json!({ "sandbox": describe::with_token(&server, fork) });
    Ok((StatusCode::CREATED, Json(forks.await?.iter().map(result).collect())))
}
