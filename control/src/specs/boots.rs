//! Cached boots: a create from an image resumes a guest of that image and size that has just booted.
//!
//! The guest is a builder, so it has had no entry point, variable or secret. Nothing in it has read the boot
//! id, which Linux draws at the first reading. An image with systemd is booted each time, since systemd reads
//! that id and makes the machine's at once, and its services may make keys.

use std::sync::Arc;

use ramet_protocol::agent::{Exec, Request, SYSTEMD_MARK_FILE};
use ramet_protocol::api::Code;
use serde_json::json;

use super::layers;
use super::root::Root;
use crate::actor::Actor;
use crate::agent::link;
use crate::agent::run::Running;
use crate::database::{Settings, VmRecord};
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::life::admission;
use crate::progress::Progress;
use crate::turn::Turn;
use crate::verbs::launch::with_builder;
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
        let (Root::Image { image, kernel: None }, true) = (root, daemon.config.cache_boots) else {
            return Ok(None);
        };
        let Settings { cpus, cpu_baseline, memory_bytes, disk_bytes, .. } = *settings;
        let settings = Settings {
            cpus,
            cpu_baseline,
            memory_bytes,
            disk_bytes,
            image: settings.image.clone(),
            ..Settings::default()
        };
        let key = super::hash(&json!(["boot", root.key(&settings)?]));
        Ok(Some(Self { image: Root::Image { image: image.clone(), kernel: None }, settings, key }))
    }

    pub async fn find(&self, daemon: &Arc<Daemon>) -> Result<Option<Root>> {
        layers::find(daemon, &self.key).await
    }

    /// In the background. `vm` has just booted this image, and shows whether it has systemd.
    pub fn cache(self, vm: &Turn) {
        let (daemon, Ok(mut guest)) = (vm.daemon.clone(), vm.guest()) else { return };
        guest.let_idle();
        let memory_bytes = self.settings.memory_bytes.saturating_mul(ROOM_IN_VMS);
        let several =
            VmRecord { settings: Settings { memory_bytes, ..self.settings.clone() }, ..vm.vm.clone() };
        tokio::spawn(Actor::Ramet.does(async move {
            let Some(_alone) = daemon.queues.alone_if_free(&self.key) else { return };
            if may_have_systemd(&guest).await || !admission::has_room(&daemon, &several) {
                return;
            }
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
        if self.find(&daemon).await?.is_none() {
            let booted = self.step(&daemon, &self.image).await?;
            self.step(&daemon, &booted).await?;
        }
        Ok(())
    }

    async fn step(&self, daemon: &Arc<Daemon>, root: &Root) -> Result<Root> {
        let progress = Progress::unwatched();
        let (source, _link) = root.source(daemon, &self.settings, &progress).await?;
        with_builder(daemon, self.settings.clone(), source, async |builder: &Turn| {
            progress.unless_cancelled(daemon, run_a_command(&builder.guest()?)).await?;
            let id = layers::store(builder, self.settings.clone(), &self.key).await?;
            Root::hold(daemon, id.as_str()).await
        })
        .await
    }
}

async fn may_have_systemd(guest: &Guest) -> bool {
    let answer = link::ask(guest, Request::Stat { path: SYSTEMD_MARK_FILE.into(), user: None }).await;
    !answer.is_err_and(|error| error.code == Code::NotFound)
}

/// As a session, of which the guest keeps no record. Its status does not matter: an image may have no shell.
async fn run_a_command(guest: &Guest) -> Result<()> {
    let operation = link::request(guest, &Request::Session(Exec::argv(["sh", "-c", "true"]))).await?;
    link::in_time(guest, Running::new(guest, operation, None)?.finish(|_, _| {})).await.map(drop)
}
