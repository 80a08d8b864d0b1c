//! Firecracker. Each process works in its own directory, and its snapshots name the disk and the
//! vsock socket by relative paths, so that a child has its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ramet_protocol::agent::client::Client;
use ramet_protocol::size::{MIB, Size};
use ramet_protocol::unix;
use serde::de::IgnoredAny;
use serde_json::json;
use tempfile::TempDir;

use super::{Api, Fork, TMPFS, Vm, Wire, connect_vsock, copy_disk};
use crate::lab::Lab;
use crate::namespace::TAP;
use crate::process::Process;
use crate::{files, wait};

const LISTEN_POLL: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Snapshots {
    /// Dirty pages are not tracked, so the guest pays nothing. A diff then holds all resident pages.
    Untracked,
    /// A later fork copies the last one's memory file, which a child still maps, and writes a diff
    /// onto the copy.
    Diff,
    Full,
}

pub struct Firecracker<'a> {
    lab: &'a Lab,
    memory: Size,
    snapshots: Snapshots,
    api: Api,
    process: Option<Process>,
    dir: TempDir,
    next_child: Option<Box<Self>>,
    /// The snapshot of the last fork that this VM took part in.
    last_fork: Option<Rc<TempDir>>,
}

impl<'a> Firecracker<'a> {
    pub fn prepare(lab: &'a Lab, memory: Size, parent: &Path, snapshots: Snapshots) -> Result<Self> {
        let vm = Self::with_disk(lab, memory, parent, snapshots, &lab.image)?;
        let config = json!({
            "boot-source": {"kernel_image_path": lab.kernel, "initrd_path": lab.initrd, "boot_args": crate::host::kernel_args()},
            "machine-config": {
                "vcpu_count": 1,
                "mem_size_mib": memory.0 / MIB,
                "track_dirty_pages": snapshots == Snapshots::Diff,
            },
            "drives": [
                {"drive_id": "disk", "path_on_host": "disk", "is_root_device": true, "is_read_only": false,
                 "cache_type": "Writeback"},
            ],
            "vsock": {"guest_cid": 3, "uds_path": "vsock"},
        });
        fs::write(vm.dir().join("config"), config.to_string())?;
        Ok(vm)
    }

    fn with_disk(
        lab: &'a Lab,
        memory: Size,
        parent: &Path,
        snapshots: Snapshots,
        disk: &Path,
    ) -> Result<Self> {
        let dir = files::scratch_in(parent)?;
        copy_disk(disk, dir.path())?;
        let api = Api(dir.path().join("api"));
        Ok(Self { lab, memory, snapshots, api, process: None, dir, next_child: None, last_fork: None })
    }

    fn spawn(&mut self, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(self.lab.firecracker.as_ref().context("there is no Firecracker")?);
        command.current_dir(self.dir()).args(["--api-sock", "api", "--level", "Error"]).args(arguments);
        command.stdin(Stdio::null()).stdout(File::create(self.dir().join("console"))?);
        self.process = Some(Process::spawn(&mut command, &self.dir().join("log"))?);
        Ok(())
    }

    fn await_socket(&self) -> Result<()> {
        let process = self.process.as_ref().context("the VM does not run")?;
        wait::until("Firecracker to listen", LISTEN_POLL, || {
            ensure!(process.is_alive(), "Firecracker ended: {}", process.last_words());
            Ok(unix::connect(&self.api.0).is_ok())
        })
    }

    fn set_state(&self, state: &str) -> Result<()> {
        self.api.call("PATCH", "/vm", json!({"state": state}))
    }

    fn save(&self, snapshots: Snapshots, directory: &Path, limit: Duration) -> Result<()> {
        let request = json!({
            "snapshot_type": if snapshots == Snapshots::Full { "Full" } else { "Diff" },
            "snapshot_path": directory.join("state"),
            "mem_file_path": directory.join("memory"),
        });
        self.api.call_within(limit, "PUT", "/snapshot/create", request)
    }

    fn restore(&self, directory: &Path) -> Result<()> {
        self.await_socket()?;
        let request = json!({
            "snapshot_path": directory.join("state"),
            "mem_backend": {"backend_type": "File", "backend_path": directory.join("memory")},
            "resume_vm": true,
        });
        self.api.call("PUT", "/snapshot/load", request)
    }

    /// Whether a full snapshot on tmpfs takes less than `limit`. It is given up at that point.
    pub fn writes_full_snapshot_within(mut self, limit: Duration) -> Result<bool> {
        let snapshot = files::scratch_in(TMPFS.as_ref())?;
        self.set_state("Paused")?;
        let saved = self.save(Snapshots::Full, snapshot.path(), limit);
        self.process = None;
        match saved {
            Err(error) if error.is::<wait::TimedOut>() => Ok(false),
            saved => saved.map(|()| true),
        }
    }
}

impl<'a> Vm<'a> for Firecracker<'a> {
    fn name(&self) -> &'static str {
        "Firecracker"
    }

    fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn plug(&mut self, wire: Wire) -> Result<()> {
        ensure!(wire == Wire::Tap, "Firecracker needs a TAP device");
        let path = self.dir().join("config");
        let mut config: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
        config["network-interfaces"] = json!([{"iface_id": "eth0", "host_dev_name": TAP}]);
        Ok(fs::write(path, config.to_string())?)
    }

    fn boot(&mut self) -> Result<()> {
        self.spawn(&["--config-file", "config"])?;
        self.await_socket()?;
        self.api.call("GET", "/", ()).map(|IgnoredAny| ())
    }

    fn suspend(&mut self) -> Result<()> {
        if !self.dir().join("state").exists() {
            self.set_state("Paused")?;
            self.save(self.snapshots, self.dir(), wait::patience())?;
        }
        self.process = None;
        ["api", "vsock"].iter().try_for_each(|socket| Ok(fs::remove_file(self.dir().join(socket))?))
    }

    fn resume(&mut self) -> Result<()> {
        self.spawn(&[])?;
        self.restore(self.dir())
    }

    fn prepare_fork(&mut self) -> Result<()> {
        let disk = self.dir().join("disk");
        let child = Self::with_disk(self.lab, self.memory, self.lab.scratch(), Snapshots::Untracked, &disk)?;
        self.next_child = Some(Box::new(child));
        Ok(())
    }

    fn fork(&mut self) -> Result<Fork<'a>> {
        let mut child = self.next_child.take().context("the fork was not prepared")?;
        let snapshot = Rc::new(files::scratch_in(TMPFS.as_ref())?);
        let start = Instant::now();
        if let (Snapshots::Diff, Some(last)) = (self.snapshots, &self.last_fork) {
            files::copy_sparse(&last.path().join("memory"), &snapshot.path().join("memory"))?;
        }
        let copying = start.elapsed();

        // The child's process gets ready meanwhile, as Ramet's does.
        child.spawn(&[])?;
        let start = Instant::now();
        self.set_state("Paused")?;
        self.save(self.snapshots, snapshot.path(), wait::patience())?;
        self.set_state("Resumed")?;
        let pause = start.elapsed();

        child.restore(snapshot.path())?;
        child.last_fork = Some(snapshot.clone());
        self.last_fork = Some(snapshot);
        Ok(Fork { child, pause, copying })
    }

    fn agent(&self) -> Result<Client> {
        connect_vsock(&self.dir().join("vsock"), self.process.as_ref())
    }
}
