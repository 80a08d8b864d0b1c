//! A VM of Ramet's daemon, driven as its users drive it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use ramet_protocol::api::{Forks, VmId};
use ramet_protocol::net::HOST_NAME;
use ramet_protocol::vmm::Status;
use serde_json::{Value, json};

use super::daemon::Daemon;
use super::http::Api;
use super::product::{Interface, Product};
use super::ramet;
use super::vm::{Commands, Fork, NetBackend, Vm};
use crate::process;

pub struct DaemonVm<'a> {
    daemon: &'a Daemon,
    interface: Interface,
    /// The body of the create.
    request: Value,
    id: Option<VmId>,
    is_newly_booted: bool,
}

impl<'a> DaemonVm<'a> {
    /// [`Vm::boot`] creates it.
    pub fn new(daemon: &'a Daemon, request: Value) -> Self {
        Self { daemon, interface: Interface::Http, request, id: None, is_newly_booted: false }
    }

    /// It has no idle timeout, since it may wait long for another product's turn to end.
    pub fn kept_awake(daemon: &'a Daemon, request: Value, interface: Interface) -> Self {
        let mut vm = Self::new(daemon, request);
        vm.request["idleTimeoutSeconds"] = Value::Null;
        vm.interface = interface;
        vm
    }

    pub fn daemon(&self) -> &'a Daemon {
        self.daemon
    }

    pub fn id(&self) -> Result<&VmId> {
        self.id.as_ref().context("the VM was not created")
    }

    /// `verb` is the last part of a route.
    pub fn post(&self, verb: &str, body: Value) -> Result<Value> {
        self.daemon.api().call("POST", &format!("/v1/vms/{}/{verb}", self.id()?), body)
    }

    /// Returns the body of a create from the snapshot, which is also that of a rollback to it.
    pub fn snapshot(&self) -> Result<Value> {
        Ok(json!({"snapshotId": self.post("snapshot", json!({}))?["id"]}))
    }

    /// Returns the children and the parent's pause, which the command line does not print.
    pub fn fork_many(&self, count: usize) -> Result<(Vec<Self>, Option<Duration>)> {
        let (ids, pause): (Vec<VmId>, _) = match self.interface {
            Interface::Http => {
                let reply: Forks = serde_json::from_value(self.post("fork", json!({"count": count}))?)?;
                (reply.forks.into_iter().map(|vm| vm.id).collect(), reply.pause_micros)
            }
            Interface::Cli => {
                let printed =
                    self.cli(&["vm", "fork", self.id()?.as_str(), "--count", &count.to_string()])?;
                (printed.lines().map(str::parse).collect::<Result<_, _>>().map_err(Error::msg)?, None)
            }
        };
        let child = |id| Self { id: Some(id), request: Value::Null, is_newly_booted: false, ..*self };
        Ok((ids.into_iter().map(child).collect(), pause.map(Duration::from_micros)))
    }

    fn cli(&self, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8(process::output(self.daemon.cli().args(arguments))?)?)
    }

    /// Asks the VMM itself, since the daemon does not pass on its phases and counters.
    fn vmm_status(&self) -> Result<Status> {
        let instance = self.daemon.client().get_vm(self.id()?.as_str())?.vm_instance_id;
        Api::one_shot(self.daemon.home().join(format!("run/{instance}.sock"))).call("GET", "/vm", ())
    }
}

impl<'a> Vm<'a> for DaemonVm<'a> {
    fn name(&self) -> &'static str {
        Product::Daemon(self.interface).name()
    }

    fn dir(&self) -> &Path {
        self.daemon.home()
    }

    fn plug(&mut self, backend: NetBackend) -> Result<()> {
        ensure!(backend == NetBackend::Nat, "the daemon's VMs are behind its NAT");
        self.request["network"] = json!({"allow": [HOST_NAME]});
        Ok(())
    }

    fn boot(&mut self) -> Result<()> {
        self.id = Some(self.daemon.create(&self.request)?);
        self.is_newly_booted = self.request.get("snapshotId").is_none();
        Ok(())
    }

    fn suspend(&mut self) -> Result<()> {
        self.daemon.apply(self.id()?, "suspend").map(drop)
    }

    fn resume(&mut self) -> Result<()> {
        match self.interface {
            Interface::Http => self.daemon.apply(self.id()?, "start").map(drop),
            Interface::Cli => self.cli(&["vm", "start", self.id()?.as_str()]).map(drop),
        }
    }

    fn fork(&mut self) -> Result<Fork<'a>> {
        let (mut children, pause) = self.fork_many(1)?;
        Ok(Fork { child: Box::new(children.pop().context("the fork has no child")?), pause })
    }

    fn connect(&self) -> Result<Box<dyn Commands + '_>> {
        Ok(Box::new(self))
    }

    fn settle(&mut self) -> Result<()> {
        let is_newly_booted = std::mem::take(&mut self.is_newly_booted);
        ramet::await_upkeep(is_newly_booted, || self.vmm_status())
    }

    fn status(&self) -> Result<Option<Status>> {
        self.vmm_status().map(Some)
    }

    fn pids(&self) -> Result<Vec<u32>> {
        Ok(ramet::pids(&self.vmm_status()?))
    }
}

impl Commands for &DaemonVm<'_> {
    fn greet(&mut self) -> Result<bool> {
        Ok(false)
    }

    fn run(&mut self, command: &[&str]) -> Result<String> {
        let printed = match self.interface {
            Interface::Http => self.daemon.exec(self.id()?, command)?,
            Interface::Cli => self.cli(&[&["vm", "exec", self.id()?.as_str(), "--"], command].concat())?,
        };
        Ok(printed.trim().to_owned())
    }

    fn copy_in(&mut self, from: &Path, to: &str) -> Result<()> {
        let to = format!("{}:{to}", self.id()?);
        process::output(self.daemon.cli().args(["vm", "cp"]).arg(from).arg(to)).map(drop)
    }
}

impl Drop for DaemonVm<'_> {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            // What is left goes with the daemon's data directory.
            let _ = self.daemon.delete(id);
        }
    }
}
