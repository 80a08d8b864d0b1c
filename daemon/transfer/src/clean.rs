//! What this host accepts of another's settings.

use ramet_base::error::one_line;
use ramet_protocol::api::{ChangeLife, check_labels};
use ramet_protocol::limits::{MAX_FOREIGN_TEXT_BYTES, MAX_VM_SECRETS, check_disk, check_machine};
use ramet_protocol::net::{Rule, Target};
use ramet_protocol::size::Size;
use ramet_snapshot::{Manifest, PAGE_SIZE};
use ramet_store::Settings;

/// Either way every byte and every limit is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// Anyone may have written it. It gets nothing of this host that a new VM would not.
    Untrusted,
    /// It comes from the operator's own hosts, as a key proves, and keeps its settings.
    Trusted,
}

/// Also returns a notice for each thing that was dropped.
#[allow(clippy::field_reassign_with_default, reason = "a new field must keep its default here")]
pub(super) fn clean(foreign: &Settings, trust: Trust) -> (Settings, Vec<String>) {
    if trust == Trust::Trusted {
        return (foreign.clone(), Vec::new());
    }
    // What is not named here is dropped, so a new setting stays at home until someone lists it.
    let mut kept = Settings::default();
    kept.cpus = foreign.cpus;
    kept.cpu_baseline = foreign.cpu_baseline;
    kept.memory_bytes = foreign.memory_bytes;
    kept.disk_bytes = foreign.disk_bytes;
    kept.image = foreign.image.clone();
    kept.env = foreign.env.clone();
    kept.policy = foreign.policy.clone();
    kept.secrets = foreign.secrets.clone();
    kept.user = foreign.user.clone();
    kept.workdir = foreign.workdir.clone();
    kept.entrypoint = foreign.entrypoint.clone();
    kept.life = foreign.life;
    kept.labels = foreign.labels.clone();

    let mut notices = Vec::new();
    let mut dropped = |what: &str, items: Vec<String>, advice: &str| {
        if !items.is_empty() {
            notices.push(one_line(&format!("dropped its {what} {}{advice}", items.join(", "))));
        }
    };
    dropped("settings", differences(foreign, &kept), ", which belong to the host that it came from");
    dropped("secrets", std::mem::take(&mut kept.secrets), "; give a VM those that it may have with --secret");
    let opening = kept.policy.egress.allow.extract_if(.., |rule| can_open_private(rule));
    dropped(
        "allow rules",
        opening.map(|rule| rule.to_string()).collect(),
        ", which could open this host or its private networks; give a VM those that it may have with --allow",
    );
    (kept, notices)
}

/// An exact name may resolve to any address, and any address may be this host's.
fn can_open_private(rule: &Rule) -> bool {
    match &rule.target {
        Target::Name(_) => true,
        Target::Addresses(block) => block.prefix() > 0,
        Target::Any | Target::Below(_) => false,
    }
}

/// The names of the fields that differ.
fn differences(one: &Settings, other: &Settings) -> Vec<String> {
    let one = serde_json::json!(one);
    let other = serde_json::json!(other);
    let fields = one.as_object().into_iter().flatten();
    fields.filter(|(name, value)| other[name] != **value).map(|(name, _)| name.clone()).collect()
}

/// Says why no VM of this host could have these settings and this manifest, if that is so.
pub(super) fn check(settings: &Settings, manifest: &Manifest) -> Result<(), String> {
    check_machine(settings.cpus, Size(settings.memory_bytes))?;
    check_disk(Size(settings.disk_bytes))?;
    check_labels(&settings.labels)?;
    ramet_spec::check_env(&settings.env).map_err(|error| error.message)?;
    settings.policy.egress.check()?;
    settings.life.with(&ChangeLife::default())?;
    if settings.secrets.len() > MAX_VM_SECRETS {
        return Err(format!("a VM has at most {MAX_VM_SECRETS} secrets"));
    }
    let texts = [
        ("image", Some(&settings.image)),
        ("user", settings.user.as_ref()),
        ("workdir", settings.workdir.as_ref()),
    ];
    for (field, text) in texts {
        if text.is_some_and(|text| text.len() > MAX_FOREIGN_TEXT_BYTES || text.contains(char::is_control)) {
            return Err(format!("its {field} must be one line of at most {MAX_FOREIGN_TEXT_BYTES} bytes"));
        }
    }
    // Admission goes by the settings. Those of a stopped VM may be ahead of its last boot.
    let machine = (manifest.machine.cpus, manifest.machine.memory_pages * PAGE_SIZE);
    let fits = manifest.machine.cpu_baseline == settings.cpu_baseline
        && manifest.disk.as_ref().is_some_and(|disk| disk.pages * PAGE_SIZE <= settings.disk_bytes)
        && (!manifest.has_memory() || machine == (settings.cpus, settings.memory_bytes));
    if fits { Ok(()) } else { Err("its sizes or its CPU are not those of its manifest".into()) }
}
