//! Ramet's daemon, on a data directory of its own.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};
use ramet_protocol::api::{CreateVm, ExecResult, Vm, VmId};
use rustix::process::Signal;
use serde::de::IgnoredAny;
use serde_json::json;
use tempfile::TempDir;

use super::Api;
use crate::lab::Lab;
use crate::process::Process;
use crate::{files, wait};

pub struct Daemon {
    api: Api,
    process: Process,
    _home: TempDir,
}

impl Daemon {
    pub fn start(lab: &Lab) -> Result<Self> {
        let home = files::scratch_in(lab.scratch())?;
        let mut command = Command::new(env::current_exe()?);
        command.arg("serve").env("RAMET_HOME", home.path());
        let process = Process::spawn_until_ready(&mut command, &home.path().join("log"))?;
        Ok(Self { api: Api(home.path().join("ramet.sock")), process, _home: home })
    }

    pub fn create(&self) -> Result<VmId> {
        Ok(self.api.call::<Vm>("POST", "/v1/vms", CreateVm::default())?.id)
    }

    /// `verb` is the last part of a route that needs no arguments.
    pub fn apply(&self, vm: &VmId, verb: &str) -> Result<()> {
        self.api.call("POST", &format!("/v1/vms/{vm}/{verb}"), json!({})).map(|IgnoredAny| ())
    }

    pub fn exec(&self, vm: &VmId, program: &str) -> Result<()> {
        let result: ExecResult =
            self.api.call("POST", &format!("/v1/vms/{vm}/exec-await"), json!({"command": [program]}))?;
        ensure!(result.exit_code == 0, "{program} ended with {}: {}", result.exit_code, result.stderr.trim());
        Ok(())
    }

    pub fn delete(&self, vm: &VmId) -> Result<()> {
        self.api.call("DELETE", &format!("/v1/vms/{vm}"), ()).map(|IgnoredAny| ())
    }
}

impl Drop for Daemon {
    /// VMs would outlive a daemon that is killed.
    fn drop(&mut self) {
        self.process.signal(Signal::TERM);
        self.process.ends_within(wait::patience());
    }
}
