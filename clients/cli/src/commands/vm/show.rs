//! VMs as text.

use ramet_protocol::api::{Checkpoints, Vm, VmProgress};
use ramet_protocol::size::Size;

use crate::output::{describe_labels, field_rows, network, or_dash, table};

pub fn warn(vm: &Vm) {
    vm.notices.iter().for_each(crate::output::notice);
    network::warn(vm.name.as_ref().map_or(vm.id.as_str(), |name| name.as_str()), &vm.ports);
}

pub fn list(vms: &[Vm]) -> String {
    let head = ["ID", "NAME", "STATE", "CPUS", "MEMORY", "DISK", "CREATED", "PORTS"].map(String::from);
    let rows = vms.iter().map(|vm| {
        [
            vm.id.to_string(),
            or_dash(vm.name.as_ref()),
            vm.state.to_string(),
            vm.cpus.to_string(),
            Size(vm.memory_bytes).to_string(),
            Size(vm.disk_bytes).to_string(),
            vm.created_at.clone(),
            or_dash(network::summary(&vm.ports)),
        ]
    });
    table([head].into_iter().chain(rows))
}

pub fn describe(vm: &Vm) -> String {
    let env: Vec<_> = vm.env.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
    let last_exit = vm.last_exit.as_ref().map(|exit| match &exit.message {
        Some(message) => format!("{}: {message}", exit.reason),
        None => exit.reason.to_string(),
    });
    let fields = field_rows([
        ("id", Some(vm.id.to_string())),
        ("name", vm.name.as_ref().map(ToString::to_string)),
        ("state", Some(vm.state.to_string())),
        ("last exit", last_exit),
        ("progress", vm.progress.as_ref().map(progress)),
        ("waiting for", (!vm.waiting_for.is_empty()).then(|| vm.waiting_for.join(" "))),
        ("pid", vm.pid.map(|pid| pid.to_string())),
        ("cpus", Some(vm.cpus.to_string())),
        ("cpu baseline", Some(vm.cpu_baseline.to_string())),
        ("memory", Some(Size(vm.memory_bytes).to_string())),
        ("disk", Some(Size(vm.disk_bytes).to_string())),
        ("image", Some(vm.image.clone())),
        ("env", (!env.is_empty()).then(|| env.join(" "))),
        ("secrets", (!vm.secrets.is_empty()).then(|| vm.secrets.join(" "))),
        ("user", vm.user.clone()),
        ("workdir", vm.workdir.clone()),
        ("fork of", vm.parent_id.as_ref().map(ToString::to_string)),
        ("snapshot", vm.snapshot_id.as_ref().map(ToString::to_string)),
        ("created", Some(vm.created_at.clone())),
    ]);
    let ports = vm.ports.iter().map(network::port_row);
    table(
        fields
            .chain(field_rows(lifecycle_fields(vm)))
            .chain(vm.budget.iter().flat_map(super::budget::rows))
            .chain(ports)
            .chain(network::policy_rows(&vm.network))
            .chain(network::traffic_rows(&vm.traffic)),
    )
}

fn lifecycle_fields(vm: &Vm) -> [(&'static str, Option<String>); 6] {
    [
        ("persistence", Some(vm.life.persistence.to_string())),
        ("idle timeout", Some(vm.life.idle_timeout_seconds.map_or("never".to_owned(), |n| format!("{n} s")))),
        (
            "checkpoints",
            (vm.life.checkpoints != Checkpoints::default()).then(|| vm.life.checkpoints.to_string()),
        ),
        ("wakes at", vm.wake_at.clone()),
        ("recreate", vm.recreate.then(|| "yes".to_owned())),
        ("labels", describe_labels(&vm.labels)),
    ]
}

fn progress(VmProgress { percent, message, time }: &VmProgress) -> String {
    let parts = [percent.map(|percent| format!("{percent}%")), message.clone(), Some(format!("({time})"))];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
