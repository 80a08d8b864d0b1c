//! Cached boots: a create from an image resumes a guest of that image and size that has just booted.
//!
//! The guest is a builder, so it has had no entry point, variable, secret or network. Without systemd, nothing in
//! it has read the boot id, which Linux draws at the first reading, and one boot serves any number of VMs.
//!
//! systemd reads that id and makes the machine's at once. So a boot of `debian` serves one VM, and the next is then
//! made ahead. Other images with systemd are booted each time, since their services may want the network.

use std::sync::Arc;

use ramet_base::actor::Actor;
use ramet_base::error::{Context, Error, Result};
use ramet_base::progress::Progress;
use ramet_images::Link;
use ramet_machine::guest::{Guest, ready};
use ramet_protocol::agent::{Exec, SYSTEMD_MARK_FILE};
use ramet_protocol::api::{Code, DEBIAN_IMAGE, Policy, SnapshotId};
use ramet_protocol::limits::FIRST_COMMAND_TIME;
use ramet_protocol::net::{Base, Egress};
use ramet_store::{Settings, VmRecord};
use serde_json::json;
use tracing::warn;

use super::layers;
use super::root::{Root, hash};
use crate::launch::{Source, bring_up, expect_start, launch, settle, with_builder};
use crate::state::Core;
use crate::vm_lock::VmLock;

/// A boot is cached only while there is room for this many VMs of its size, so that it takes no VM's place.
const ROOM_IN_VMS: u64 = 4;

/// What a new VM is about to start from: its root, or a cached boot of that.
pub struct Start {
    root: Root,
    cached: Option<Root>,
    source: Source,
    _link: Option<Link>,
}

/// What makes the next create of the same kind faster.
pub struct NextStart {
    to_cache: Option<Boot>,
    snapshot: Option<SnapshotId>,
}

impl Start {
    pub async fn find(
        core: &Arc<Core>,
        root: Root,
        settings: &Settings,
        skip_cache: bool,
        progress: &Progress,
    ) -> Result<(Self, NextStart)> {
        let boot = if skip_cache { None } else { Boot::of(core, &root, settings)? };
        let cached = match &boot {
            Some(boot) => boot.take(core).await?,
            None => None,
        };
        let chosen = cached.as_ref().unwrap_or(&root);
        let next = NextStart {
            to_cache: boot.filter(|boot| cached.is_none() || boot.serves_one_vm()),
            snapshot: chosen.snapshot().map(|snapshot| snapshot.id.clone()),
        };
        let (source, _link) = chosen.source(core, settings, progress).await?;
        Ok((Self { root, cached, source, _link }, next))
    }

    /// As [`bring_up`]. If the VMM refuses the cached boot, the VM boots from its root.
    pub async fn bring_up(self, lock: &VmLock, progress: &Progress) -> Result<()> {
        let core = &lock.core;
        match (launch(core, &lock.vm, self.source).await, &self.cached) {
            (Err(error), Some(cached)) if error.code == Code::BadRequest => {
                warn!("a cached boot is discarded: {error}");
                Boot::discard(core, cached);
                let (source, _link) = self.root.source(core, &lock.vm.settings, progress).await?;
                bring_up(lock, source).await
            }
            (vmm, cached) => settle(lock, vmm?, lock.greeting().booted_if(cached.is_some())).await,
        }
    }
}

impl NextStart {
    /// Caches a boot or prepares a standby, in the background. Call it once the new VM is made.
    pub fn prepare(self, lock: &VmLock) {
        if let Some(boot) = self.to_cache {
            boot.cache(lock);
        } else if let Some(snapshot) = self.snapshot {
            expect_start(&lock.core, snapshot);
        }
    }
}

struct Boot {
    image: Root,
    settings: Settings,
    key: String,
}

impl Boot {
    /// `None` unless `root` is an image with Ramet's own kernel.
    fn of(core: &Core, root: &Root, settings: &Settings) -> Result<Option<Self>> {
        let Root::Image { image, kernel: None } = root else { return Ok(None) };
        if !core.config.start_ahead {
            return Ok(None);
        }
        let Settings { cpus, cpu_baseline, memory_bytes, disk_bytes, .. } = *settings;
        let settings = Settings {
            cpus,
            cpu_baseline,
            memory_bytes,
            disk_bytes,
            image: image.name.clone(),
            policy: Policy { egress: Egress { base: Base::None, ..Egress::default() }, ..Policy::default() },
            ..Settings::default()
        };
        let key = hash(&json!(["boot", root.key(&settings)?]));
        Ok(Some(Self { image: Root::Image { image: image.clone(), kernel: None }, settings, key }))
    }

    fn serves_one_vm(&self) -> bool {
        self.settings.image == DEBIAN_IMAGE
    }

    /// Finds the cached boot. If it serves one VM, it leaves the cache: sync the database before its guest
    /// runs.
    async fn take(&self, core: &Arc<Core>) -> Result<Option<Root>> {
        let Some(cached) = layers::find(core, &self.key).await? else { return Ok(None) };
        let Some(layer) = cached.snapshot().filter(|_| self.serves_one_vm()) else { return Ok(Some(cached)) };
        if !core.database.take_cache_key(&layer.id)? {
            return Ok(None);
        }
        Self::discard(core, &cached);
        Ok(Some(cached))
    }

    /// Removes it once nobody holds it.
    fn discard(core: &Arc<Core>, cached: &Root) {
        if let Some(layer) = cached.snapshot() {
            layers::discard(core, layer.id.clone());
        }
    }

    /// Caches this boot in the background. `vm` has just started from the image, so asking it whether it has
    /// systemd can spare a builder's boot.
    fn cache(self, vm: &VmLock) {
        let Ok(mut guest) = vm.guest() else { return };
        let core = vm.core.clone();
        guest.let_idle();
        let memory_bytes = self.settings.memory_bytes.saturating_mul(ROOM_IN_VMS);
        let several =
            VmRecord { settings: Settings { memory_bytes, ..self.settings.clone() }, ..vm.vm.clone() };
        tokio::spawn(Actor::Ramet.scope(async move {
            if !self.suits(&guest).await {
                return;
            }
            tokio::time::sleep(FIRST_COMMAND_TIME).await;
            let free = core.locks.cache_keys.try_exclusive(&self.key);
            let Some(_lock) = free.filter(|_| core.has_room(&several)) else { return };
            let what = format!("cannot cache a boot of {}", self.settings.image);
            match core.spawn(|core| self.build(core)).await.context(what) {
                Err(error) if !matches!(error.code, Code::ShuttingDown | Code::NoSpace | Code::NoMemory) => {
                    warn!("{error}")
                }
                _ => {}
            }
        }));
    }

    /// Builds the boot in two steps. The second resumes the first, and so learns which pages a first command
    /// reads and writes.
    async fn build(self, core: Arc<Core>) -> Result<()> {
        if core.database.snapshot_by_key(&self.key)?.is_some() {
            return Ok(());
        }
        let booted = self.step(&core, &self.image, &hash(&json!(["first step", self.key]))).await?;
        Self::discard(&core, &booted);
        let cached = self.step(&core, &booted, &self.key).await?;
        if let Some(layer) = cached.snapshot() {
            expect_start(&core, layer.id.clone());
        }
        Ok(())
    }

    async fn step(&self, core: &Arc<Core>, root: &Root, key: &str) -> Result<Root> {
        let progress = Progress::unwatched();
        let (source, _link) = root.source(core, &self.settings, &progress).await?;
        with_builder(core, self.settings.clone(), source, async |builder: &VmLock| {
            let guest = builder.guest()?;
            let prepared = async {
                // The user's VM was asked already, but it may have lied.
                if !self.suits(&guest).await {
                    return Err(Error::new(Code::GuestFailed, "it may have systemd"));
                }
                if root.snapshot().is_some() {
                    return run(&guest, Exec::argv(["sh", "-c", "true"])).await;
                }
                if self.serves_one_vm() {
                    run(&guest, ready::until_started_up(guest.scale)).await?;
                }
                // So that finding a program takes no read of the disk.
                run(&guest, Exec::argv(["sh", "-c", "ls -l /bin/ /usr/bin/ >/dev/null"])).await
            };
            progress.unless_cancelled(&core.gate.closing, prepared).await?;
            let id = layers::store(builder, self.settings.clone(), key).await?;
            Root::hold(core, id.as_str()).await
        })
        .await
    }

    /// Whether a boot of this guest's image can be cached.
    async fn suits(&self, guest: &Guest) -> bool {
        self.serves_one_vm() || matches!(guest.exists(SYSTEMD_MARK_FILE).await, Ok(false))
    }
}

/// Runs a command of which the guest keeps no record. Its status does not matter: an image may have no shell.
async fn run(guest: &Guest, exec: Exec) -> Result<()> {
    let mut process = guest.exec_attached(exec).await?;
    guest.in_time(process.output.finish(|_, _| {})).await.map(drop)
}
