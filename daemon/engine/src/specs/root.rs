//! What a build starts from: an image to boot, or a snapshot.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use ramet_base::blocking;
use ramet_base::error::{Context, Error, Result};
use ramet_base::locks::SharedLock;
use ramet_base::progress::Progress;
use ramet_images::Link;
use ramet_protocol::agent::{Entrypoint, Exec};
use ramet_protocol::api::{Code, DEFAULT_IMAGE, Life, Persistence};
use ramet_protocol::limits::{MAX_DISK, check_disk, check_machine};
use ramet_protocol::parts;
use ramet_protocol::size::{GIB, MIB, Size};
use ramet_protocol::vmm::Boot;
use ramet_spec::Plan;
use ramet_store::images::ImageRecord;
use ramet_store::{Settings, SnapshotRecord};
use serde_json::{Value, json};

use crate::launch::Source;
use crate::state::Core;
use crate::storage::space;

const SMALL_MEMORY: Size = Size(512 * MIB);
const DEFAULT_MEMORY: Size = Size(2 * GIB);
const DEFAULT_DISK: Size = Size(8 * GIB);
/// What a default disk has beyond an image that is large.
const DEFAULT_ROOM: Size = Size(4 * GIB);

/// Saved memory does not resume on every CPU, and a data directory can be moved.
static CPU: LazyLock<String> = LazyLock::new(|| {
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let first = text.lines().take_while(|line| !line.is_empty());
    first.filter(|line| line.starts_with("model name") || line.starts_with("flags")).collect()
});

pub enum Root {
    Image { image: Box<ImageRecord>, kernel: Option<PathBuf> },
    Snapshot { record: Box<SnapshotRecord>, _held: SharedLock },
}

impl Root {
    /// Also returns the settings that it gives a VM.
    pub fn of_snapshot(record: SnapshotRecord, _held: SharedLock, plan: &Plan) -> Result<(Self, Settings)> {
        let settings = of_snapshot(&record, plan)?;
        Ok((Self::Snapshot { record: Box::new(record), _held }, settings))
    }

    /// Also returns the settings that it gives a VM. `pinned` is the image that the plan had when it was
    /// first built.
    pub async fn of_image(
        core: &Arc<Core>,
        name: &str,
        plan: &Plan,
        pinned: Option<ImageRecord>,
        progress: &Progress,
    ) -> Result<(Self, Settings)> {
        let name = ramet_images::name::normal(name)?;
        let cpus = plan.cpus.unwrap_or(1);
        let memory = plan.memory.unwrap_or(if name == DEFAULT_IMAGE { SMALL_MEMORY } else { DEFAULT_MEMORY });
        check_machine(cpus, memory).map_err(Error::bad_request)?;
        if let Some(disk) = plan.disk {
            check_disk(disk).map_err(Error::bad_request)?;
        }
        if let Some(kernel) = &plan.kernel {
            check_kernel(kernel)?;
        }
        let image = match pinned {
            _ if name == DEFAULT_IMAGE => ramet_images::built_in(DEFAULT_IMAGE),
            // A built-in image cannot be made again as it was, so a pinned one counts only while its file
            // exists.
            Some(image)
                if !ramet_images::name::is_built_in(&name)
                    || core.images.files().metadata(&image.id).is_some() =>
            {
                image
            }
            _ => {
                core.images
                    .obtain(&name, plan.docker_credentials.as_ref(), space::for_image(core), progress)
                    .await?
            }
        };
        let settings = Settings {
            cpus,
            cpu_baseline: plan.cpu_baseline.unwrap_or(core.config.cpu_baseline),
            memory_bytes: memory.0,
            disk_bytes: disk_for(&image, plan.disk)?.0,
            life: core.default_life(),
            ..of_image(&image)
        };
        Ok((Self::Image { image: Box::new(image), kernel: plan.kernel.clone() }, settings))
    }

    pub async fn hold(core: &Arc<Core>, snapshot: &str) -> Result<Self> {
        let (record, _held) = core.use_snapshot(snapshot).await?;
        Ok(Self::Snapshot { record: Box::new(record), _held })
    }

    pub fn snapshot(&self) -> Option<&SnapshotRecord> {
        match self {
            Self::Snapshot { record, .. } => Some(record),
            Self::Image { .. } => None,
        }
    }

    /// A cache key of everything but the steps that affects what a builder with these settings makes.
    pub fn key(&self, settings: &Settings) -> Result<String> {
        let version = |path: &Path| {
            ramet_images::parts::version(path).context(format!("cannot read {}", path.display()))
        };
        let base: Value = match self {
            // Another file may bring other content under the same id.
            Self::Snapshot { record, .. } if record.is_foreign() => {
                json!([record.id, record.cache_key])
            }
            Self::Snapshot { record, .. } => json!(record.id),
            Self::Image { image, kernel } => {
                let content = match image.name.as_str() {
                    DEFAULT_IMAGE => {
                        version(&ramet_images::parts::default_image_source(Size(settings.disk_bytes))?)?
                    }
                    _ => image.id.clone(),
                };
                let booted = version(&kernel.clone().map_or_else(parts::kernel, Ok)?)?;
                json!([content, kernel, booted, version(&parts::initrd()?)?, *CPU])
            }
        };
        let Settings { cpus, cpu_baseline, memory_bytes, disk_bytes, env, policy, .. } = settings;
        // So that the layers of earlier releases keep their keys.
        let base = if cpu_baseline.is_host() { base } else { json!([base, cpu_baseline]) };
        Ok(hash(&json!([base, cpus, memory_bytes, disk_bytes, env, policy.egress])))
    }

    /// What a process starts from. Keep the returned link, and this root, until the VM has started.
    pub async fn source(
        &self,
        core: &Core,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<(Source, Option<Link>)> {
        let (image, kernel) = match self {
            Self::Snapshot { record, .. } => return Ok((Source::snapshot(core, record), None)),
            Self::Image { image, kernel } => (image, kernel.clone()),
        };
        let link = if image.name == DEFAULT_IMAGE { None } else { Some(open(core, image, progress).await?) };
        let home = core.home.clone();
        let path = link.as_ref().map(|link| link.path().to_owned());
        let cpus = settings.cpus;
        let memory = Size(settings.memory_bytes);
        let disk = Size(settings.disk_bytes);
        let cpu_baseline = Some(settings.cpu_baseline);
        let boot = blocking(move || {
            Ok(Boot {
                disk: Some(path.map_or_else(|| ramet_images::parts::default_image(&home, disk), Ok)?),
                kernel: Some(kernel.map_or_else(|| ramet_images::parts::kernel(&home), Ok)?),
                initrd: Some(ramet_images::parts::initrd(&home)?),
                cpus: Some(cpus),
                cpu_baseline,
                memory: Some(memory),
                disk_size: Some(disk),
                ..Boot::default()
            })
        });
        Ok((Source::New(Box::new(boot.await?)), link))
    }
}

async fn open(core: &Core, image: &ImageRecord, progress: &Progress) -> Result<Link> {
    if let Some(link) = core.images.files().link(&image.id)? {
        return Ok(link);
    }
    core.images.restore(image, space::for_image(core), progress).await?;
    core.images.files().link(&image.id)?.ok_or_else(|| {
        Error::new(Code::FetchFailed, format!("the image {} has just changed; try again", image.name))
    })
}

fn of_image(image: &ImageRecord) -> Settings {
    let config = image.details.config.clone();
    let exec =
        Exec { user: config.user.clone(), workdir: config.workdir.clone(), ..Exec::argv(&config.entrypoint) };
    Settings {
        image: image.name.clone(),
        env: config.env,
        user: config.user,
        workdir: config.workdir,
        entrypoint: (!config.entrypoint.is_empty())
            .then_some(Entrypoint { exec, stop_signal: config.stop_signal }),
        ..Settings::default()
    }
}

/// A snapshot's persistence is its own, and does not pass to its VMs.
fn of_snapshot(snapshot: &SnapshotRecord, plan: &Plan) -> Result<Settings> {
    let settings = snapshot.settings.clone();
    let differences = [
        ("cpus", plan.cpus.is_some_and(|cpus| cpus != settings.cpus)),
        ("cpuBaseline", plan.cpu_baseline.is_some_and(|baseline| baseline != settings.cpu_baseline)),
        ("memory", plan.memory.is_some_and(|memory| memory.0 != settings.memory_bytes)),
        ("disk", plan.disk.is_some_and(|disk| disk.0 != settings.disk_bytes)),
        ("kernel", plan.kernel.is_some()),
    ];
    if let Some((option, _)) = differences.iter().find(|(_, differs)| *differs) {
        let message = format!("the snapshot {} decides {option:?}; leave that option out", snapshot.label());
        return Err(Error::bad_request(message));
    }
    Ok(Settings { life: Life { persistence: Persistence::default(), ..settings.life }, ..settings })
}

fn disk_for(image: &ImageRecord, asked: Option<Size>) -> Result<Size> {
    let least = Size(image.size_bytes.next_multiple_of(MIB));
    let roomy = Size((least.0 + DEFAULT_ROOM.0).next_multiple_of(GIB));
    let disk = asked.unwrap_or(roomy.clamp(DEFAULT_DISK, MAX_DISK));
    if disk < least {
        return Err(Error::bad_request(format!(
            "the image {} needs a disk of at least {least}, not {disk}",
            image.name
        )));
    }
    Ok(disk)
}

/// Whether it is a kernel is for the VMM to say.
fn check_kernel(path: &Path) -> Result<()> {
    let fault = match fs::metadata(path) {
        _ if !path.is_absolute() => "its path must be absolute".to_owned(),
        Ok(file) if file.is_file() => return Ok(()),
        Ok(_) => "it is not a regular file".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::bad_request(format!("cannot use the kernel {}: {fault}", path.display())))
}

/// A cache key.
pub fn hash(inputs: &Value) -> String {
    blake3::hash(inputs.to_string().as_bytes()).to_hex().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_holds_its_image_and_by_default_has_room() {
        let disk = |bytes, asked| {
            disk_for(&ImageRecord { size_bytes: bytes, ..ramet_images::built_in("big") }, asked)
        };
        assert_eq!(disk(GIB, None).unwrap(), DEFAULT_DISK);
        assert_eq!(disk(10 * GIB + MIB, None).unwrap(), Size(15 * GIB));
        assert_eq!(disk(GIB, Some(Size(GIB))).unwrap(), Size(GIB));
        let refusal = disk(GIB, Some(Size(512 * MIB))).unwrap_err();
        assert_eq!(refusal.message, "the image big needs a disk of at least 1 GiB, not 512 MiB");
    }
}
