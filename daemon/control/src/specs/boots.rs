//! Cached boots: a create from an image resumes a guest of that image and size that has just booted.
//!
//! The guest is a builder, so it has had no entry point, variable, secret or network. Without systemd, nothing in
//! it has read the boot id, which Linux draws at the first reading, and one boot serves any number of VMs.
//!
//! systemd reads that id and makes the machine's at once. So a boot of `debian` serves one VM, and the next is then
//! made ahead. Other images with systemd are booted each time, since their services may want the network.

use std::sync::Arc;

use ramet_protocol::agent::{Exec, Request, SYSTEMD_MARK_FILE};
use ramet_protocol::api::{Code, DEBIAN_IMAGE, Policy};
use ramet_protocol::limits::FIRST_COMMAND_TIME;
use ramet_protocol::net::{Base, Egress};
use serde_json::json;

use super::root::Root;
use super::{layers, ready};
use crate::actor::Actor;
use crate::agent::link;
use crate::agent::run::Running;
use crate::database::{Settings, VmRecord};
use crate::error::{Context, Error, Result};
use crate::guest::Guest;
use crate::life::admission;
use crate::progress::Progress;
use crate::turn::Turn;
use crate::verbs::launch::with_builder;
use crate::vmm::Standbys;
use crate::{Daemon, log};

/// A boot is cached only while there is room for this many VMs of its size, so that it takes no VM's place.
const ROOM_IN_VMS: u64 = 4;

pub struct Boot {
    image: Root,
    settings: Settings,
    key: String,
}

impl Boot {
    /// Nothing unless `root` is an image with Ramet's own kernel.
    pub fn of(daemon: &Daemon, root: &Root, settings: &Settings) -> Result<Option<Self>> {
        let (Root::Image { image, kernel: None }, true) = (root, daemon.config.start_ahead) else {
            return Ok(None);
        };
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
        let key = super::hash(&json!(["boot", root.key(&settings)?]));
        Ok(Some(Self { image: Root::Image { image: image.clone(), kernel: None }, settings, key }))
    }

    pub fn serves_one_vm(&self) -> bool {
        self.settings.image == DEBIAN_IMAGE
    }

    /// One that serves one VM is out of the cache from here on. Sync the database before its guest runs.
    pub async fn take(&self, daemon: &Arc<Daemon>) -> Result<Option<Root>> {
        let Some(cached) = layers::find(daemon, &self.key).await? else { return Ok(None) };
        let Some(layer) = cached.snapshot().filter(|_| self.serves_one_vm()) else { return Ok(Some(cached)) };
        if !daemon.database.take_cache_key(&layer.id)? {
            return Ok(None);
        }
        Self::discard(daemon, &cached);
        Ok(Some(cached))
    }

    /// Removes it once nobody holds it.
    pub fn discard(daemon: &Arc<Daemon>, cached: &Root) {
        cached.snapshot().into_iter().for_each(|layer| layers::discard(daemon, layer.id.clone()));
    }

    /// In the background. `vm` has just started from this image, and spares a builder's boot if it has systemd.
    pub fn cache(self, vm: &Turn) {
        let (daemon, Ok(mut guest)) = (vm.daemon.clone(), vm.guest()) else { return };
        guest.let_idle();
        let memory_bytes = self.settings.memory_bytes.saturating_mul(ROOM_IN_VMS);
        let several =
            VmRecord { settings: Settings { memory_bytes, ..self.settings.clone() }, ..vm.vm.clone() };
        tokio::spawn(Actor::Ramet.does(async move {
            if !self.suits(&guest).await {
                return;
            }
            tokio::time::sleep(FIRST_COMMAND_TIME).await;
            let alone = daemon.queues.alone_if_free(&self.key);
            let Some(_alone) = alone.filter(|_| admission::has_room(&daemon, &several)) else { return };
            let what = format!("cannot cache a boot of {}", self.settings.image);
            match daemon.carry_out(|daemon| self.build(daemon)).await.context(what) {
                Err(error) if !matches!(error.code, Code::ShuttingDown | Code::NoSpace | Code::NoMemory) => {
                    log(error)
                }
                _ => {}
            }
        }));
    }

    /// In two steps. The second resumes the first, and so learns which pages a first command reads and writes.
    async fn build(self, daemon: Arc<Daemon>) -> Result<()> {
        if daemon.database.snapshot_by_key(&self.key)?.is_some() {
            return Ok(());
        }
        let booted = self.step(&daemon, &self.image, &super::hash(&json!(["first step", self.key]))).await?;
        Self::discard(&daemon, &booted);
        let cached = self.step(&daemon, &booted, &self.key).await?;
        cached.snapshot().into_iter().for_each(|layer| Standbys::expect_start(&daemon, layer.id.clone()));
        Ok(())
    }

    async fn step(&self, daemon: &Arc<Daemon>, root: &Root, key: &str) -> Result<Root> {
        let progress = Progress::unwatched();
        let (source, _link) = root.source(daemon, &self.settings, &progress).await?;
        with_builder(daemon, self.settings.clone(), source, async |builder: &Turn| {
            let guest = builder.guest()?;
            let prepared = async {
                // A user's guest can say what it likes.
                if !self.suits(&guest).await {
                    return Err(Error::new(Code::GuestFailed, "it may have systemd"));
                }
                if root.snapshot().is_some() {
                    return run(&guest, Exec::argv(["sh", "-c", "true"])).await;
                }
                if self.serves_one_vm() {
                    run(&guest, ready::until_started_up(guest.slowness)).await?;
                }
                // So that finding a program takes no read of the disk.
                run(&guest, Exec::argv(["sh", "-c", "ls -l /bin/ /usr/bin/ >/dev/null"])).await
            };
            progress.unless_cancelled(daemon, prepared).await?;
            let id = layers::store(builder, self.settings.clone(), key).await?;
            Root::hold(daemon, id.as_str()).await
        })
        .await
    }

    async fn suits(&self, guest: &Guest) -> bool {
        let mark = Request::Stat { path: SYSTEMD_MARK_FILE.into(), user: None };
        self.serves_one_vm() || link::ask(guest, mark).await.is_err_and(|error| error.code == Code::NotFound)
    }
}

/// As a session, of which the guest keeps no record. Its status does not matter: an image may have no shell.
async fn run(guest: &Guest, exec: Exec) -> Result<()> {
    let operation = link::request(guest, &Request::Session(exec)).await?;
    link::in_time(guest, Running::new(guest, operation, None)?.finish(|_, _| {})).await.map(drop)
}
