//! The metrics that are read at a scrape. Their cost does not grow with the number of sleeping VMs or
//! snapshots.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use futures_util::{StreamExt, stream};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use ramet_base::error::{Context, Result};
use ramet_journal::metrics::{Counter, Family, Gauge, Labels};
use ramet_protocol::api::{VmId, Webhook};

use crate::state::Core;
use crate::state::running::RunningVm;

const VMS_AT_ONCE: usize = 32;

struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(value as f64));
    }

    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels<1>, u64)>) {
        let family = Family::<_, Gauge<u64, AtomicU64>>::default();
        series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        self.0.register(name, help, family);
    }

    fn counters(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels<1>, f64)>) {
        let family = Family::<_, Counter<f64>>::default();
        series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }
}

pub async fn read(core: &Core) -> Result<Registry> {
    let mut page = Page(Registry::with_prefix("ramet"));
    let version = [("version", env!("CARGO_PKG_VERSION").to_owned())];
    page.gauges("build_info", "The daemon's version", [(version, 1)]);
    page.gauge("emulated", "1 if the VMs run in an emulated host", core.host.is_emulated().into());
    let vms = core.database.vm_counts()?;
    let states = [
        ("starting", vms.starting_count),
        ("running", vms.running_count),
        ("suspended", vms.suspended_count),
        ("stopped", vms.stopped_count),
    ];
    page.gauges("vms", "VMs in each state", states.map(|(state, count)| ([("state", state.into())], count)));
    if let Some(memory) = core.host_memory() {
        page.gauge("host_memory_bytes", "The memory of the host or the daemon's cgroup", memory.total);
        page.gauge("host_memory_available_bytes", "How much of it is available", memory.available);
    }
    let disk = rustix::fs::statvfs(core.home.path()).context("cannot measure the disk")?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    page.gauge("storage_bytes", "The size of the data directory's file system", bytes(disk.f_blocks));
    page.gauge("storage_available_bytes", "How much of it is available", bytes(disk.f_bavail));
    add_webhooks(&mut page, &core.webhooks.list()?);
    add_running_vms(&mut page, core).await;
    Ok(page.0)
}

fn add_webhooks(page: &mut Page, all: &[Webhook]) {
    let each =
        |value: fn(&Webhook) -> u64| all.iter().map(move |one| ([("webhook", one.id.clone())], value(one)));
    let totals = |value| each(value).map(|(labels, value)| (labels, value as f64));
    let age = |one: &Webhook| {
        let oldest = one.oldest_at.as_ref().and_then(|time| humantime::parse_rfc3339(time).ok());
        oldest.and_then(|time| time.elapsed().ok()).map_or(0, |age| age.as_secs())
    };
    page.gauges("webhook_backlog", "Events that wait to be delivered", each(|one| one.backlog));
    page.gauges("webhook_oldest_age_seconds", "The age of the oldest of them", each(age));
    page.gauges("webhook_up", "0 if the last try failed", each(|one| one.last_error.is_none().into()));
    page.gauges("webhook_disabled", "1 if the receiver answered 410", each(|one| one.disabled.into()));
    page.counters("webhook_delivered", "Events that were delivered", totals(|one| one.delivered));
    page.counters("webhook_failures", "Tries that failed", totals(|one| one.failures));
    page.counters("webhook_dropped", "Events that were skipped or did not fit", totals(|one| one.dropped));
}

struct Running {
    labels: Labels<1>,
    memory_bytes: u64,
    cpu_seconds: f64,
    sent_bytes: u64,
    received_bytes: u64,
}

/// A VM whose VMM is too busy to answer is left out of this scrape.
async fn measure((id, vmm): (VmId, Arc<RunningVm>)) -> Option<Running> {
    let status = vmm.read_counters().await?;
    let traffic = vmm.meter.traffic();
    Some(Running {
        labels: [("vm", id.to_string())],
        memory_bytes: vmm.memory()?.total(),
        cpu_seconds: vmm.runner_cpu_millis(&status)? as f64 / 1000.,
        sent_bytes: traffic.sent_bytes,
        received_bytes: traffic.received_bytes,
    })
}

async fn add_running_vms(page: &mut Page, core: &Core) {
    let all: Vec<_> = stream::iter(core.running()).map(measure).buffer_unordered(VMS_AT_ONCE).collect().await;
    let each =
        |value: fn(&Running) -> f64| all.iter().flatten().map(move |vm| (vm.labels.clone(), value(vm)));
    let memory = all.iter().flatten().map(|vm| (vm.labels.clone(), vm.memory_bytes));
    page.gauges("vm_memory_bytes", "A running VM's resident memory that no file backs", memory);
    page.counters("vm_cpu_seconds", "The CPU time of its process", each(|vm| vm.cpu_seconds));
    page.counters("vm_sent_bytes", "What it has sent since it started", each(|vm| vm.sent_bytes as f64));
    page.counters("vm_received_bytes", "What it has received", each(|vm| vm.received_bytes as f64));
}
