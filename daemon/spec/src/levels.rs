//! The build steps of one spec, from slow and stable to quick and changing.

use std::collections::BTreeMap;

use ramet_protocol::agent::Exec;
use ramet_protocol::api::{Setup, SetupCommand, Spec};

use crate::{Defaults, Error, Layer, Result, Step, accounts, files, packages, repos, services, size, text};

const MAKE_DIRECTORY: &str = r#"[ -d "$1" ] || { mkdir -p "$1"; [ -z "$2" ] || chown "$2" "$1"; }"#;

/// What a spec's commands start with, and hand on to the specs around it.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

impl Scope {
    /// This scope under what a spec, a command or a service says.
    pub fn with(
        &self,
        env: &BTreeMap<String, String>,
        user: Option<&str>,
        workdir: Option<&str>,
    ) -> Result<Self> {
        let mut scope = self.clone();
        scope.env.extend(env.clone());
        text::check_env(&scope.env)?;
        if let Some(user) = user {
            text::owner(user).map_err(|error| error.within("user"))?;
            scope.user = Some(user.to_owned());
        }
        if let Some(workdir) = workdir {
            let path = text::path(workdir, self.workdir.as_deref());
            scope.workdir = Some(path.map_err(|error| error.within("workdir"))?);
        }
        Ok(scope)
    }

    pub fn path(&self, path: &str) -> Result<String> {
        text::path(path, self.workdir.as_deref())
    }

    pub fn around(self, exec: Exec) -> Exec {
        Exec { env: self.env, user: self.user, workdir: self.workdir, ..exec }
    }

    /// The step that makes the working directory, for the user, if it is missing.
    pub fn make_workdir(&self) -> Result<Option<Step>> {
        let Some(path) = self.workdir.as_deref().filter(|path| *path != "/") else { return Ok(None) };
        let owner = self.user.as_deref().map(text::for_chown).transpose()?.unwrap_or_default();
        Ok(Some(Step::script(format!("mkdir -p {path}"), MAKE_DIRECTORY, [path, &owner])))
    }
}

pub fn add(spec: &Spec, defaults: &Defaults, scope: &mut Scope, all: &mut Vec<Layer>) -> Result<()> {
    *scope = scope.with(&spec.env, spec.user.as_deref(), spec.workdir.as_deref())?;
    let mut layers = vec![packages::runtimes(spec), packages::layer(spec)?, accounts::layer(spec)?];
    let mut later = vec![repos::layer(spec, defaults, scope)?, files::layer(spec, scope)?];
    for (index, command) in spec.setup.iter().enumerate() {
        later.push(setup(command, scope).map_err(|error| error.within(format!("setup[{index}]")))?);
        size::check_layers(&later)?;
    }
    later.push(services::layer(spec, scope, all.len())?);

    // Once its owner exists, and before anything is put in it.
    if let Some(step) = scope.make_workdir()?.filter(|_| spec.workdir.is_some()) {
        match later.iter_mut().find(|layer| !layer.steps.is_empty()) {
            Some(layer) => layer.steps.insert(0, step),
            None => later.push(Layer::new("working directory", vec![step])),
        }
    }
    layers.extend(later);
    layers.retain(|layer| !layer.steps.is_empty());
    if spec.discriminator.is_some() {
        if layers.is_empty() {
            layers.push(Layer::new("discriminator", Vec::new()));
        }
        layers[0].discriminator.clone_from(&spec.discriminator);
    }
    all.extend(layers);
    size::check_layers(all)
}

fn setup(setup: &Setup, scope: &Scope) -> Result<Layer> {
    let command = match setup {
        Setup::Text(run) => &SetupCommand { run: run.clone(), ..SetupCommand::default() },
        Setup::Command(command) => command,
    };
    if command.run.trim().is_empty() {
        return Err(Error::bad("the command is empty"));
    }
    if command.timeout_seconds == Some(0) {
        return Err(Error::bad("timeoutSeconds must be above 0"));
    }
    let scope = scope.with(&command.env, command.user.as_deref(), command.workdir.as_deref())?;
    let timeout_ms = command.timeout_seconds.map(|seconds| u64::from(seconds) * 1000);
    let exec = scope.around(Exec { timeout_ms, ..Exec::shell(format!("set -e; {}", command.run)) });
    Ok(Layer::new(&format!("setup {}", command.run.trim()), vec![Step::run(command.run.trim(), exec)]))
}
