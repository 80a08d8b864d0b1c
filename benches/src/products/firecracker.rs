//! Firecracker. Each process works in its own directory, and its snapshots name the disk and the
//! vsock socket by relative paths, so that a child has its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ramet_protocol::size::{MIB, Size};
use serde::de::IgnoredAny;
use serde_json::json;
use tempfile::TempDir;

use super::agent::connect_vsock;
use super::http::Api;
use super::product::{FirecrackerMode, Product};
use super::vm::{Commands, Fork, NetBackend, TMPFS, Vm, copy_disk};
use crate::files;
use crate::lab::Lab;
use crate::namespace::TAP;
use crate::process::Process;
use crate::wait::{self, NewFiles};

pub struct Firecracker<'a> {
    lab: &'a Lab,
    mode: FirecrackerMode,
    api: Api,
    process: Option<Process>,
    dir: TempDir,
    new_files: NewFiles,
    /// The directory of the snapshot that it resumes from.
    saved: PathBuf,
    /// The child and the snapshot's directory.
    next_fork: Option<(Box<Self>, TempDir)>,
    /// The snapshot of the last fork that this VM took part in.
    last_fork: Option<Arc<TempDir>>,
}

impl<'a> Firecracker<'a> {
    pub fn prepare(lab: &'a Lab, memory: Size, parent: &Path, mode: FirecrackerMode) -> Result<Self> {
        Self::with_image(lab, memory, parent, mode, &lab.image)
    }

    pub fn with_image(
        lab: &'a Lab,
        memory: Size,
        parent: &Path,
        mode: FirecrackerMode,
        image: &Path,
    ) -> Result<Self> {
        let vm = Self::with_disk(lab, parent, mode, image)?;
        let config = json!({
            "boot-source": {"kernel_image_path": lab.kernel, "initrd_path": lab.initrd, "boot_args": crate::host::kernel_args()},
            "machine-config": {
                "vcpu_count": 1,
                "mem_size_mib": memory.0 / MIB,
                "track_dirty_pages": mode == FirecrackerMode::Tracking,
            },
            "drives": [
                {"drive_id": "disk", "path_on_host": "disk", "is_root_device": true, "is_read_only": false,
                 "cache_type": "Writeback", "io_engine": if mode == FirecrackerMode::AsyncDisk { "Async" } else { "Sync" }},
            ],
            "vsock": {"guest_cid": 3, "uds_path": "vsock"},
        });
        fs::write(vm.dir().join("config"), config.to_string())?;
        Ok(vm)
    }

    fn with_disk(lab: &'a Lab, parent: &Path, mode: FirecrackerMode, disk: &Path) -> Result<Self> {
        let dir = files::scratch_in(parent)?;
        copy_disk(disk, dir.path())?;
        Ok(Self {
            lab,
            mode,
            api: Api::kept_alive(dir.path().join("api")),
            process: None,
            new_files: NewFiles::watch(dir.path()),
            saved: dir.path().to_owned(),
            dir,
            next_fork: None,
            last_fork: None,
        })
    }

    /// A VM with a copy of this one's disk, which resumes from this one's snapshot.
    pub fn copy(&self) -> Result<Self> {
        let vm =
            Self::with_disk(self.lab, self.lab.scratch(), FirecrackerMode::Plain, &self.dir().join("disk"))?;
        Ok(Self { saved: self.saved.clone(), ..vm })
    }

    /// Before the boot, in which the guest grows its file system.
    pub fn grow_disk(&self, size: Size) -> Result<()> {
        Ok(File::options().write(true).open(self.dir().join("disk"))?.set_len(size.0)?)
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
        wait::until("Firecracker to listen", Duration::ZERO, || {
            if self.api.client().connect().is_ok() {
                return Ok(true);
            }
            ensure!(process.is_alive(), "Firecracker ended: {}", process.last_words());
            if self.api.socket().exists() {
                // It has bound the socket, and is about to listen.
                thread::yield_now();
            } else {
                self.new_files.wait();
            }
            Ok(false)
        })
    }

    fn set_state(&self, state: &str) -> Result<()> {
        self.api.call("PATCH", "/vm", json!({"state": state}))
    }

    fn save(&self, directory: &Path) -> Result<()> {
        let request = json!({
            "snapshot_type": "Diff",
            "snapshot_path": directory.join("state"),
            "mem_file_path": directory.join("memory"),
        });
        self.api.call("PUT", "/snapshot/create", request)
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
}

impl<'a> Vm<'a> for Firecracker<'a> {
    fn name(&self) -> &'static str {
        Product::Firecracker(self.mode).name()
    }

    fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn plug(&mut self, backend: NetBackend) -> Result<()> {
        ensure!(backend == NetBackend::Tap, "Firecracker needs a TAP device");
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
            self.save(self.dir())?;
        }
        self.process = None;
        ["api", "vsock"].iter().try_for_each(|socket| Ok(fs::remove_file(self.dir().join(socket))?))
    }

    fn resume(&mut self) -> Result<()> {
        self.spawn(&[])?;
        self.restore(&self.saved)
    }

    fn prepare_fork(&mut self) -> Result<()> {
        let snapshot = files::scratch_in(TMPFS.as_ref())?;
        if let (FirecrackerMode::Tracking, Some(last)) = (self.mode, &self.last_fork) {
            files::copy_sparse(&last.path().join("memory"), &snapshot.path().join("memory"))?;
        }
        self.next_fork = Some((Box::new(self.copy()?), snapshot));
        Ok(())
    }

    fn fork(&mut self) -> Result<Fork<'a>> {
        let (mut child, snapshot) = self.next_fork.take().context("the fork was not prepared")?;
        // The child's process gets ready meanwhile, as Ramet's does.
        child.spawn(&[])?;
        let start = Instant::now();
        self.set_state("Paused")?;
        self.save(snapshot.path())?;
        self.set_state("Resumed")?;
        let pause = start.elapsed();

        child.restore(snapshot.path())?;
        child.last_fork = Some(Arc::new(snapshot));
        // The last child holds the earlier snapshot, so that it is not freed on the clock.
        self.last_fork = child.last_fork.clone();
        Ok(Fork { child, pause: Some(pause) })
    }

    fn connect(&self) -> Result<Box<dyn Commands + '_>> {
        connect_vsock(&self.dir().join("vsock"), self.process.as_ref())
    }

    fn pids(&self) -> Result<Vec<u32>> {
        Ok(self.process.iter().map(Process::pid).collect())
    }
}
