//! The fields of a spec that make no build step.

use ramet_protocol::api::{ChangePolicy, ExposedPort, Publish, ResizeVm, Spec};
use ramet_protocol::limits::MAX_SPEC_ENTRIES;
use ramet_protocol::size::{MIB, Size};

use crate::{Error, Plan, Result};

/// Lays a spec's options over those of the specs inside it.
pub fn apply(spec: &Spec, plan: &mut Plan) -> Result<()> {
    check_lengths(spec)?;
    if !spec.domains.is_empty() {
        return Err(Error::unsupported("domains is not supported; use publish, or the gateway"));
    }
    let &Spec { cpus, memory, disk, vcpu_count, mem_size_gb, rootfs_size_gb, .. } = spec;
    let (cpus, memory, disk) =
        sizes(&ResizeVm { cpus, memory, disk, vcpu_count, mem_size_gb, rootfs_size_gb })?;
    replace(&mut plan.cpus, &cpus);
    replace(&mut plan.cpu_baseline, &spec.cpu_baseline);
    replace(&mut plan.memory, &memory);
    replace(&mut plan.disk, &disk);
    replace(&mut plan.docker_credentials, &spec.docker_credentials);
    replace(&mut plan.kernel, &spec.kernel);
    replace(&mut plan.entrypoint, &spec.entrypoint);
    replace(&mut plan.name, &spec.name);
    replace(&mut plan.persistence, &spec.persistence);
    replace(&mut plan.idle_timeout_seconds, &spec.idle_timeout_seconds);
    replace(&mut plan.activity_threshold_bytes, &spec.activity_threshold_bytes);
    replace(&mut plan.ready_signal_timeout_seconds, &spec.ready_signal_timeout_seconds);
    plan.checkpoints = spec.checkpoints.over(plan.checkpoints);
    plan.host_settings = spec.host_settings.unwrap_or(plan.host_settings);
    plan.recreate = spec.recreate.unwrap_or(plan.recreate);
    plan.wait_for_ready_signal = spec.wait_for_ready_signal.unwrap_or(plan.wait_for_ready_signal);
    plan.budget = plan.budget.then(spec.budget.unwrap_or_default());
    plan.budget.check().map_err(Error::bad)?;
    plan.skip_cache |= spec.skip_cache;
    plan.labels.extend(spec.labels.clone());
    plan.secrets.extend(spec.secrets.iter().cloned());
    plan.secrets.sort();
    plan.secrets.dedup();
    if spec.network != ChangePolicy::default() {
        plan.network.push(spec.network.clone());
    }

    plan.publish.retain(|old| spec.publish.iter().all(|new| new.port != old.port));
    plan.publish.extend(&spec.publish);
    for port in &spec.ports {
        let port = published(port)?;
        if plan.publish.iter().all(|old| old.port != port.port) {
            plan.publish.push(port);
        }
    }
    Ok(())
}

fn replace<T: Clone>(old: &mut Option<T>, new: &Option<T>) {
    if new.is_some() {
        old.clone_from(new);
    }
}

/// The vCPUs, memory and disk, each under our name or Freestyle's.
pub fn sizes(given: &ResizeVm) -> Result<(Option<u32>, Option<Size>, Option<Size>)> {
    Ok((
        either(("cpus", given.cpus), ("vcpuCount", given.vcpu_count))?,
        either(("memory", given.memory), ("memSizeGb", gibibytes("memSizeGb", given.mem_size_gb)?))?,
        either(("disk", given.disk), ("rootfsSizeGb", gibibytes("rootfsSizeGb", given.rootfs_size_gb)?))?,
    ))
}

fn either<T: PartialEq>(ours: (&str, Option<T>), theirs: (&str, Option<T>)) -> Result<Option<T>> {
    match (ours.1, theirs.1) {
        (Some(one), Some(other)) if one != other => {
            Err(Error::bad(format!("{} and {} disagree; give one of them", ours.0, theirs.0)))
        }
        (one, other) => Ok(one.or(other)),
    }
}

fn gibibytes(field: &str, count: Option<f64>) -> Result<Option<Size>> {
    match count {
        None => Ok(None),
        Some(count) if count > 0.0 => Ok(Some(Size(((count * 1024.0).round() as u64).saturating_mul(MIB)))),
        Some(count) => Err(Error::bad(format!("{field} must be above 0, not {count}"))),
    }
}

fn published(port: &ExposedPort) -> Result<Publish> {
    if let Some(protocol) = port.protocol.as_ref().filter(|protocol| *protocol != "tcp") {
        return Err(Error::unsupported(format!("ports: the protocol {protocol:?} is not supported")));
    }
    if ![443, 8081].contains(&port.port) {
        return Err(Error::unsupported(format!(
            "ports: port is 443 or 8081, not {}; to choose a port of the host, use publish",
            port.port
        )));
    }
    Ok(Publish { port: port.target_port, host_port: None, host_address: None })
}

fn check_lengths(spec: &Spec) -> Result<()> {
    let git = spec.git.as_ref().map_or(0, |git| git.repos.len());
    let systemd = spec.systemd.as_ref().map_or(0, |all| all.services.len() + all.patched_services.len());
    let lengths = [
        ("packages", spec.apt.len() + spec.apt_deps.len()),
        ("groups", spec.groups.len()),
        ("users", spec.users.len()),
        ("repositories", spec.repos.len() + spec.git_repos.len() + git),
        ("files", spec.files.len() + spec.additional_files.len()),
        ("set-up commands", spec.setup.len()),
        ("services", spec.services.len() + systemd),
        ("secrets", spec.secrets.len()),
        ("ports", spec.publish.len() + spec.ports.len()),
    ];
    match lengths.iter().find(|(_, length)| *length > MAX_SPEC_ENTRIES) {
        Some((what, _)) => Err(Error::bad(format!("a spec can have at most {MAX_SPEC_ENTRIES} {what}"))),
        None => Ok(()),
    }
}
