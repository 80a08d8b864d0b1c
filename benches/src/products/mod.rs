//! Each VMM, driven through its own socket, behind one trait.

pub mod daemon;
pub mod firecracker;
pub mod qemu;
mod qmp;
pub mod ramet;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ramet_protocol::agent::Exec;
use ramet_protocol::agent::client::Client;
use ramet_protocol::size::Size;
use ramet_protocol::vmm::client::exchange;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lab::Lab;
use crate::process::Process;
use crate::{files, wait};

/// Where a peer's snapshot goes when it stands in for a fork.
const TMPFS: &str = "/dev/shm";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    Ramet,
    Firecracker(firecracker::Snapshots),
    Qemu(qemu::Ram),
}

impl Product {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ramet => "Ramet",
            Self::Firecracker(_) => "Firecracker",
            Self::Qemu(qemu::Ram::Migrated) => "QEMU",
            Self::Qemu(qemu::Ram::Mapped) => "QEMU, RAM mapped",
        }
    }

    /// Makes a VM's files in a new directory under `parent`, and starts nothing.
    pub fn prepare<'a>(self, lab: &'a Lab, memory: Size, parent: &Path) -> Result<AnyVm<'a>> {
        Ok(match self {
            Self::Ramet => Box::new(ramet::Ramet::prepare(lab, memory, parent)?),
            Self::Firecracker(snapshots) => {
                Box::new(firecracker::Firecracker::prepare(lab, memory, parent, snapshots)?)
            }
            Self::Qemu(ram) => Box::new(qemu::Qemu::prepare(lab, memory, parent, ram)?),
        })
    }
}

/// What is behind a guest's network device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    /// The VMM's own, with the host's loopback in reach.
    Nat,
    Passt,
    /// [`crate::namespace::TAP`].
    Tap,
}

pub type AnyVm<'a> = Box<dyn Vm<'a> + 'a>;

/// A VM with one vCPU. Dropping it ends its processes and removes its files.
///
/// `boot`, `resume` and `fork` start a process, and return when the VMM says that the guest runs.
pub trait Vm<'a> {
    fn name(&self) -> &'static str;
    fn dir(&self) -> &Path;
    /// Before the boot. Without it Ramet has its default network, and a peer has none.
    fn plug(&mut self, wire: Wire) -> Result<()>;
    fn boot(&mut self) -> Result<()>;
    /// Ends the process. A peer saves only the first time, and so always resumes from one
    /// untouched snapshot.
    fn suspend(&mut self) -> Result<()>;
    fn resume(&mut self) -> Result<()>;
    /// Does what a fork is not charged for. A peer copies its disk here, as if by reflink.
    fn prepare_fork(&mut self) -> Result<()>;
    fn fork(&mut self) -> Result<Fork<'a>>;
    fn agent(&self) -> Result<Client>;

    /// Waits for the VMM's background work.
    fn settle(&self) -> Result<()> {
        Ok(())
    }

    /// What the VMM says of its own work.
    fn details(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Gives an order to `ramet-guest load`, and returns what it printed.
    fn load(&self, order: &str) -> Result<String> {
        run(&mut self.agent()?, Exec::argv(["ramet-guest", "load", order]))
    }
}

pub struct Fork<'a> {
    pub child: AnyVm<'a>,
    /// How long the parent stood still.
    pub pause: Duration,
    /// The part of the fork that went into copying an earlier memory file.
    pub copying: Duration,
}

pub fn run(agent: &mut Client, exec: Exec) -> Result<String> {
    let output = agent.exec(exec)?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    let status = output.exit.exit_code;
    ensure!(status == 0, "a command in the guest ended with {status}: {}", text(&output.stderr));
    Ok(text(&output.stdout))
}

fn connect_vsock(socket: &Path, process: Option<&Process>) -> Result<Client> {
    let process = process.context("the VM does not run")?;
    let is_alive = || process.is_alive() && wait::check_interrupt().is_ok();
    match Client::connect_while(socket, wait::patience(), is_alive) {
        Err(_) if !process.is_alive() => bail!("the VMM ended: {}", process.last_words()),
        result => Ok(result?),
    }
}

/// A peer's own raw disk.
fn copy_disk(from: &Path, directory: &Path) -> Result<()> {
    let disk = directory.join("disk");
    files::copy_sparse(from, &disk)?;
    // Writing it back must not fall into a measured flush.
    Ok(File::open(disk)?.sync_all()?)
}

/// A socket that speaks HTTP with JSON. A body of `()` is none.
struct Api(PathBuf);

impl Api {
    fn call<T: DeserializeOwned>(
        &self,
        method: &'static str,
        route: &str,
        body: impl Serialize,
    ) -> Result<T> {
        self.call_within(wait::patience(), method, route, body)
    }

    fn call_within<T: DeserializeOwned>(
        &self,
        limit: Duration,
        method: &'static str,
        route: &str,
        body: impl Serialize,
    ) -> Result<T> {
        let body = Some(serde_json::to_vec(&body)?).filter(|body| body != b"null").unwrap_or_default();
        let (socket, path) = (self.0.clone(), route.to_owned());
        let call = || {
            let (status, reply) = wait::at_most(limit, move || exchange(&socket, method, &path, &body))??;
            ensure!(status < 300, "{}", String::from_utf8_lossy(&reply).trim());
            Ok(serde_json::from_slice(if reply.is_empty() { b"null" } else { &reply })?)
        };
        call().with_context(|| format!("{method} {route}"))
    }
}
