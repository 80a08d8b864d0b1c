//! Ramet's daemon, on a data directory of its own.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, ensure};
use ramet_protocol::api::{ExecResult, Vm, VmId};
use ramet_protocol::vmm::Status;
use rustix::process::Signal;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Api;
use crate::lab::Lab;
use crate::process::Process;
use crate::{files, wait};

/// So that a disk that is nearly full does not take the VMs away.
const CONFIG: &str = "storageBudget = \"100%\"\n";

pub struct Daemon {
    api: Api,
    process: Process,
    home: TempDir,
}

impl Daemon {
    pub fn start(lab: &Lab) -> Result<Self> {
        let home = files::scratch_in(lab.scratch())?;
        fs::write(home.path().join("config.toml"), CONFIG)?;
        Ok(Self { api: Api(home.path().join("ramet.sock")), process: serve(home.path())?, home })
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn stop(&self) -> Result<()> {
        self.process.signal(Signal::TERM);
        ensure!(self.process.ends_within(wait::patience()), "the daemon did not end");
        Ok(())
    }

    /// After [`Daemon::stop`].
    pub fn start_again(&mut self) -> Result<()> {
        self.process = serve(self.home())?;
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

    pub fn change(&self, vm: &VmId, change: &Value) -> Result<()> {
        self.api.call("PATCH", &format!("/v1/vms/{vm}"), change).map(|IgnoredAny| ())
    }

    /// Waits for the work that follows a seal. The guest must be idle.
    pub fn settle(&self, vm: &VmId) -> Result<()> {
        let instance = self.get::<Vm>(&format!("/v1/vms/{vm}"))?.vm_instance_id;
        let vmm = Api(self.home().join(format!("run/{instance}.sock")));
        wait::until("the VMM's upkeep to end", Duration::from_millis(100), || {
            let counters = vmm.call::<Status>("GET", "/vm", ())?.counters;
            let pending = ["upkeepPending", "memory.rebasing", "memory.rebasePutOff"];
            Ok(pending.iter().all(|name| counters.get(*name) == Some(&0)))
        })
    }

    pub fn copy_in(&self, from: &Path, vm: &VmId, to: &str) -> Result<()> {
        let mut copy = Command::new(env::current_exe()?);
        copy.args(["vm", "cp"]).arg(from).arg(format!("{vm}:{to}"));
        let ended = copy
            .env("RAMET_HOME", self.home())
            .env_remove("RAMET_URL")
            .env_remove("RAMET_API_KEY")
            .output()?;
        ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
        Ok(())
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
        self.api.call("DELETE", &format!("/v1/vms/{vm}"), ()).map(|IgnoredAny| ())
    }
}

fn serve(home: &Path) -> Result<Process> {
    let mut command = Command::new(env::current_exe()?);
    Process::spawn_until_ready(command.arg("serve").env("RAMET_HOME", home), &home.join("log"))
}

impl Drop for Daemon {
    /// VMs would outlive a daemon that is killed.
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
