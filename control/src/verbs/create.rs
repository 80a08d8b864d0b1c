//! Create: from an image, or from a snapshot.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::slice::from_ref;
use std::sync::Arc;

use ramet_protocol::api::{Code, CreateVm, Policy, Publish, Vm};
use ramet_protocol::limits::{MAX_DISK, MAX_VM_ENV_BYTES, check_machine};
use ramet_protocol::size::{GIB, MIB, Size};
use ramet_protocol::vmm::Boot;

use super::launch::{Source, bring_up, make_all};
use crate::database::{Settings, VmRecord};
use crate::error::{Context, Error, Result};
use crate::{Daemon, blocking, imports, ports};

const DEFAULT_IMAGE: &str = "default";
const DEFAULT_MEMORY: Size = Size(512 * MIB);
const DEFAULT_DISK: Size = Size(8 * GIB);

pub async fn create(daemon: Arc<Daemon>, request: CreateVm) -> Result<Vm> {
    let what = format!("cannot create {}", request.name.as_ref().map_or("a VM", |name| name.as_str()));
    match request.snapshot_id.clone() {
        Some(snapshot) => from_snapshot(&daemon, &snapshot, request).await,
        None => from_image(&daemon, request).await,
    }
    .context(what)
}

async fn from_image(daemon: &Arc<Daemon>, request: CreateVm) -> Result<Vm> {
    let image = request.image.unwrap_or_else(|| DEFAULT_IMAGE.to_owned());
    if image != DEFAULT_IMAGE {
        let message = format!("the image {image:?} is not supported; the only image is {DEFAULT_IMAGE:?}");
        return Err(Error::new(Code::UnsupportedOption, message));
    }
    let cpus = request.cpus.unwrap_or(1);
    let memory = request.memory.unwrap_or(DEFAULT_MEMORY);
    let disk = request.disk.unwrap_or(DEFAULT_DISK);
    check_machine(cpus, memory).map_err(Error::bad_request)?;
    check_disk(disk)?;
    check_env(&request.env)?;
    let policy = Policy::default().with(&request.network).map_err(Error::bad_request)?;
    request.kernel.as_deref().map_or(Ok(()), check_kernel)?;

    let (home, kernel) = (daemon.home.clone(), request.kernel);
    let boot = blocking(move || {
        Ok(Boot {
            disk: Some(imports::default_image(&home, disk)?),
            kernel: Some(kernel.map_or_else(|| imports::kernel(&home), Ok)?),
            initrd: Some(imports::initrd(&home)?),
            cpus: Some(cpus),
            memory: Some(memory),
            disk_size: Some(disk),
            ..Boot::default()
        })
    });
    let settings =
        Settings { cpus, memory_bytes: memory.0, disk_bytes: disk.0, image, env: request.env, policy };
    make(daemon, VmRecord::new(request.name, settings)?, Source::New(Box::new(boot.await?)), &request.publish)
        .await
}

async fn from_snapshot(daemon: &Arc<Daemon>, snapshot: &str, request: CreateVm) -> Result<Vm> {
    let (snapshot, _held) = daemon.hold_snapshot(snapshot).await?;
    let mut settings = snapshot.settings.clone();
    let differences = [
        ("cpus", request.cpus.is_some_and(|cpus| cpus != settings.cpus)),
        ("memory", request.memory.is_some_and(|memory| memory.0 != settings.memory_bytes)),
        ("disk", request.disk.is_some_and(|disk| disk.0 != settings.disk_bytes)),
        ("image", request.image.is_some_and(|image| image != settings.image)),
        ("kernel", request.kernel.is_some()),
    ];
    if let Some((option, _)) = differences.iter().find(|(_, differs)| *differs) {
        let message = format!("the snapshot {} decides {option:?}; leave that option out", snapshot.label());
        return Err(Error::bad_request(message));
    }
    settings.env.extend(request.env);
    check_env(&settings.env)?;
    settings.policy = settings.policy.with(&request.network).map_err(Error::bad_request)?;
    let vm = VmRecord { snapshot_id: Some(snapshot.id.clone()), ..VmRecord::new(request.name, settings)? };
    make(daemon, vm, Source::snapshot(daemon, &snapshot), &request.publish).await
}

async fn make(daemon: &Arc<Daemon>, mut vm: VmRecord, source: Source, publish: &[Publish]) -> Result<Vm> {
    let ports = ports::open(daemon, &vm.id, publish).await?;
    vm.ports = ports.iter().map(|port| port.published).collect();
    let turn = daemon.first_turn(vm).await;
    make_all(daemon, from_ref(&turn), bring_up(&turn, source)).await?;
    daemon.ports.keep(&turn.vm.id, ports);
    Ok(turn.describe())
}

fn check_disk(disk: Size) -> Result<()> {
    if disk > MAX_DISK {
        return Err(Error::bad_request(format!("a disk has at most {MAX_DISK}, not {disk}")));
    }
    if !disk.0.is_multiple_of(MIB) {
        return Err(Error::bad_request(format!("a disk is a whole number of MiB, which {disk} is not")));
    }
    Ok(())
}

fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    if env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_VM_ENV_BYTES {
        return Err(Error::bad_request(format!("env is over {MAX_VM_ENV_BYTES} bytes")));
    }
    match env
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => Err(Error::bad_request(format!(
            "env cannot hold {name:?}: a name is not empty and has no '=', and nothing has a zero byte"
        ))),
        None => Ok(()),
    }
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
