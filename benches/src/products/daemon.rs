//! Ramet's daemon, on a data directory of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ramet_client::Client;
use ramet_protocol::api::{ExecResult, Image, Vm, VmId};
use ramet_protocol::parts;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::Api;
use crate::process::Process;
use crate::{files, wait};

/// A running daemon with the default settings.
pub struct Daemon {
    program: PathBuf,
    api: Api,
    process: Process,
    home: TempDir,
}

impl Daemon {
    /// Runs `program` on a new data directory under `parent`.
    pub fn start(program: &Path, parent: &Path) -> Result<Self> {
        let home = files::scratch_in(parent)?;
        let api = Api::kept_alive(home.path().join("ramet.sock"));
        Ok(Self { program: program.to_owned(), api, process: serve(program, home.path())?, home })
    }

    pub fn api(&self) -> &Api {
        &self.api
    }

    pub fn client(&self) -> &Client {
        self.api.client()
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// The command line, as a client of this daemon.
    pub fn cli(&self) -> Command {
        ramet(&self.program, self.home())
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn stop(&self) -> Result<()> {
        self.process.signal(Signal::TERM);
        ensure!(self.process.ends_within(wait::timeout()), "the daemon did not end");
        Ok(())
    }

    /// After [`Daemon::stop`].
    pub fn start_again(&mut self) -> Result<()> {
        self.process = serve(&self.program, self.home())?;
        Ok(())
    }

    pub fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.api.call("GET", route, ())
    }

    pub fn create(&self, request: &Value) -> Result<VmId> {
        Ok(self.api.call::<Vm>("POST", "/v1/vms", request)?.id)
    }

    /// `verb` is the last part of a route that needs no arguments.
    pub fn apply(&self, vm: &VmId, verb: &str) -> Result<Value> {
        self.api.call("POST", &format!("/v1/vms/{vm}/{verb}"), json!({}))
    }

    /// Returns the image's file in the data directory.
    pub fn pull(&self, reference: &str) -> Result<PathBuf> {
        let image: Image = self.api.call("POST", "/v1/images/pull", json!({"reference": reference}))?;
        let digits = image.id.as_deref().and_then(|id| id.strip_prefix("sha256:"));
        Ok(self.home().join("images").join(digits.context("the image has no id")?))
    }

    /// Returns the output.
    pub fn exec(&self, vm: &VmId, command: &[&str]) -> Result<String> {
        let result: ExecResult =
            self.api.call("POST", &format!("/v1/vms/{vm}/exec-await"), json!({ "command": command }))?;
        let ExecResult { exit_code, stdout, stderr, .. } = result;
        ensure!(exit_code == 0, "{} ended with {exit_code}: {}", command.join(" "), stderr.trim());
        Ok(stdout)
    }

    pub fn delete(&self, vm: &VmId) -> Result<()> {
        self.client().delete_vm(vm.as_str(), false).map(drop)
    }
}

fn ramet(program: &Path, home: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("RAMET_HOME", home).env(parts::GUEST_DIR_VARIABLE, parts::guest_dir());
    command.env_remove("RAMET_URL").env_remove("RAMET_API_KEY");
    command
}

fn serve(program: &Path, home: &Path) -> Result<Process> {
    Process::spawn_until_ready(ramet(program, home).arg("serve"), &home.join("log"))
}

impl Drop for Daemon {
    /// VMs would outlive a daemon that is killed.
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
