//! `ramet-vmm`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ramet_protocol::net::{Backend, Egress, HOST_NAME, Network};
use ramet_protocol::size::Size;
use ramet_protocol::vmm::{self, Boot, Child, Forked, Restore, Saved, Snapshot, Status};
use serde::de::IgnoredAny;
use tempfile::TempDir;

use super::agent::connect_vsock;
use super::http::Api;
use super::product::Product;
use super::vm::{Commands, Fork, NetBackend, Vm};
use crate::lab::Lab;
use crate::namespace::TAP;
use crate::process::Process;
use crate::{files, wait};

const SETTLE_POLL: Duration = Duration::from_millis(250);
/// A little over the time between two of a guest's reports of free pages.
const REPORTING_PASS: Duration = Duration::from_secs(3);

pub struct Ramet<'a> {
    lab: &'a Lab,
    memory: Size,
    network: Network,
    api: Api,
    process: Option<Process>,
    /// The guest has yet to report the memory that it has not used.
    is_newly_booted: bool,
    dir: TempDir,
    /// Holds the pool and the directories of a VM and its forks, as a data directory would.
    family: Arc<TempDir>,
}

impl<'a> Ramet<'a> {
    pub fn prepare(lab: &'a Lab, memory: Size, parent: &Path) -> Result<Self> {
        Self::in_family(lab, memory, Arc::new(files::scratch_in(parent)?))
    }

    fn in_family(lab: &'a Lab, memory: Size, family: Arc<TempDir>) -> Result<Self> {
        let dir = files::scratch_in(family.path())?;
        Ok(Self {
            lab,
            memory,
            network: Network::default(),
            api: Api::one_shot(dir.path().join("api")),
            process: None,
            is_newly_booted: false,
            dir,
            family,
        })
    }

    fn folder(&self) -> PathBuf {
        self.dir.path().join("vm")
    }

    fn spawn(&mut self) -> Result<()> {
        let mut command = Command::new(&self.lab.vmm);
        command.arg("--socket").arg(self.api.socket()).arg("--dir").arg(self.folder());
        command.arg("--pool").arg(self.family.path().join("pool"));
        self.process = Some(Process::spawn_until_ready(&mut command, &self.dir.path().join("log"))?);
        Ok(())
    }

    pub fn vmm_status(&self) -> Result<Status> {
        self.api.call("GET", "/vm", ())
    }

    /// Returns the children and the parent's pause.
    pub fn fork_many(&self, count: usize) -> Result<(Vec<Self>, Duration)> {
        let children = (0..count).map(|_| Self::in_family(self.lab, self.memory, self.family.clone()));
        let mut children = children.collect::<Result<Vec<_>>>()?;
        let places = children.iter().map(|child| Child {
            socket: child.api.socket().to_owned(),
            dir: Some(child.folder()),
            ..Child::default()
        });
        let forked: Forked =
            self.api.call("POST", "/fork", vmm::Fork { children: places.collect(), to_disk: false })?;
        for (child, pid) in children.iter_mut().zip(forked.pids) {
            child.process = Some(Process::adopt(pid)?);
        }
        self.lab.log(format_args!("{:?}", forked.seal));
        Ok((children, Duration::from_micros(forked.seal.pause_micros)))
    }

    /// The snapshot is under the directory that is returned.
    pub fn snapshot(&self) -> Result<TempDir> {
        let holder = files::scratch_in(self.family.path())?;
        let saved: Saved =
            self.api.call("POST", "/snapshot", Snapshot { path: holder.path().join("snapshot") })?;
        self.lab.log(format_args!("{saved:?}"));
        Ok(holder)
    }

    /// For after a request that makes the process exit.
    fn await_exit(&mut self) {
        if let Some(process) = self.process.take() {
            process.ends_within(wait::timeout());
        }
    }
}

impl<'a> Vm<'a> for Ramet<'a> {
    fn name(&self) -> &'static str {
        Product::Ramet.name()
    }

    fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn plug(&mut self, backend: NetBackend) -> Result<()> {
        match backend {
            NetBackend::Nat => {
                self.network.egress = Some(Egress { allow: vec![HOST_NAME.parse()?], ..Egress::default() })
            }
            NetBackend::Tap => self.network.backend = Some(Backend::Tap(TAP.to_owned())),
            NetBackend::Passt => bail!("Ramet does not use passt"),
        }
        Ok(())
    }

    fn boot(&mut self) -> Result<()> {
        self.spawn()?;
        self.is_newly_booted = true;
        let boot = Boot {
            kernel: Some(self.lab.kernel.clone()),
            initrd: Some(self.lab.initrd.clone()),
            disk: Some(self.lab.image.clone()),
            memory: Some(self.memory),
            network: self.network.clone(),
            ..Boot::default()
        };
        self.api.call("POST", "/boot", boot).map(|IgnoredAny| ())
    }

    fn suspend(&mut self) -> Result<()> {
        let saved: Saved = self.api.call("POST", "/suspend", ())?;
        self.lab.log(format_args!("{saved:?}"));
        self.await_exit();
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        self.spawn()?;
        self.api.call("POST", "/restore", Restore::default()).map(|IgnoredAny| ())
    }

    fn fork(&mut self) -> Result<Fork<'a>> {
        let (mut children, pause) = self.fork_many(1)?;
        Ok(Fork { child: Box::new(children.pop().context("the fork has no child")?), pause: Some(pause) })
    }

    fn connect(&self) -> Result<Box<dyn Commands + '_>> {
        connect_vsock(&vmm::vsock_path(self.api.socket()), self.process.as_ref())
    }

    fn settle(&mut self) -> Result<()> {
        let is_newly_booted = std::mem::take(&mut self.is_newly_booted);
        await_upkeep(is_newly_booted, || self.vmm_status())
    }

    fn status(&self) -> Result<Option<Status>> {
        self.vmm_status().map(Some)
    }

    fn pids(&self) -> Result<Vec<u32>> {
        Ok(pids(&self.vmm_status()?))
    }
}

/// The launcher and the runner.
pub(super) fn pids(status: &Status) -> Vec<u32> {
    [status.pid].into_iter().chain(status.runner_pid).collect()
}

/// Does not wait for a rebase that the VMM has put off, which it may do for as long as it likes.
pub(super) fn await_upkeep(is_newly_booted: bool, status: impl Fn() -> Result<Status>) -> Result<()> {
    let quiet = if is_newly_booted { REPORTING_PASS } else { Duration::ZERO };
    let mut released = 0;
    let mut since = Instant::now();
    wait::until("the VMM's upkeep to end", SETTLE_POLL, || {
        let counters = status()?.counters;
        let count = |name| counters.get(name).copied().unwrap_or_default();
        if count("balloon.releasedBytes") != released {
            (released, since) = (count("balloon.releasedBytes"), Instant::now());
        }
        Ok(since.elapsed() >= quiet && count("upkeepPending") == 0 && count("memory.rebasing") == 0)
    })
}

impl Drop for Ramet<'_> {
    /// Asks first, since a launcher that is killed does not wait for its runner.
    fn drop(&mut self) {
        if self.process.is_some() && self.api.call::<IgnoredAny>("POST", "/kill", ()).is_ok() {
            self.await_exit();
        }
    }
}
