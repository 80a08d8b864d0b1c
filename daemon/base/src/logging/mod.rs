//! The daemon's log, on standard error. Code writes to it with `tracing`'s macros.

mod format;
mod relay;
mod rotation;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;

use ramet_protocol::api::{Event, EventKind, SnapshotId};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use self::format::Lines;
use crate::error::{Error, Result};

pub use format::{Format, as_notice};
pub use relay::Relay;
pub use rotation::keep_bounded;

/// Names what is logged, as in `debug` or `info,ramet_engine=debug`.
pub const FILTER_VARIABLE: &str = "RAMET_LOG";

static FORMAT: OnceLock<Format> = OnceLock::new();

/// Starts this process's log. A second call changes nothing.
pub fn start(format: Format) -> Result<()> {
    let filter = std::env::var(FILTER_VARIABLE).ok().filter(|text| !text.trim().is_empty());
    let filter = parse_filter(filter.as_deref().unwrap_or("info"))?;
    if FORMAT.set(format).is_ok() {
        let log = tracing_subscriber::registry().with(filter).with(Lines { format, output: std::io::stderr });
        tracing::subscriber::set_global_default(log).map_err(Error::internal)?;
    }
    Ok(())
}

/// A bare level is that of Ramet's own crates. A library logs only if it is named, since its lines may quote a
/// URL with credentials.
fn parse_filter(text: &str) -> Result<Targets> {
    let mut filter = Targets::new().with_target("ramet", Level::INFO);
    for directive in text.split(',').map(str::trim) {
        let (target, level) = directive.split_once('=').unwrap_or(("ramet", directive));
        let level: tracing::level_filters::LevelFilter = level.trim().parse().map_err(|_| {
            Error::bad_request(format!(
                "{FILTER_VARIABLE}: {level:?} is no level; write one like debug or info,ramet_engine=debug"
            ))
        })?;
        filter = filter.with_target(target.trim(), level);
    }
    Ok(filter)
}

/// Nothing unless this process has started a log.
pub fn format() -> Option<Format> {
    FORMAT.get().copied()
}

/// Logs an event of a VM or a snapshot. Its other fields are left out, as they may hold a command or a user's
/// data. Progress is left out whole, since a guest can send much of it.
pub fn event(event: &Event) {
    let Event { kind, subject, actor, details, .. } = event;
    let is_command = matches!(kind, EventKind::CommandStarted | EventKind::CommandExited);
    let why =
        event.message.as_ref().filter(|_| !is_command).map(|why| format!(": {why}")).unwrap_or_default();
    let is_snapshot = subject.parse::<SnapshotId>().is_ok();
    // `tracing` wants the level as a constant.
    macro_rules! log_at {
        ($level:expr) => {
            tracing::event!(
                $level,
                vm = (!is_snapshot).then_some(subject.as_str()),
                snapshot = is_snapshot.then_some(subject.as_str()),
                kind = %kind,
                actor = actor.as_deref(),
                snapshotId = details.snapshot_id.as_ref().map(SnapshotId::as_str),
                name = details.name.as_deref(),
                durationMs = details.duration_ms,
                commandId = details.command_id.as_deref(),
                exitCode = details.exit_code,
                "{subject} {kind}{why}"
            )
        };
    }
    match kind {
        EventKind::Progress => {}
        EventKind::Crashed => log_at!(Level::ERROR),
        EventKind::Evicted | EventKind::CheckpointFailed | EventKind::BudgetReached | EventKind::DiskFull => {
            log_at!(Level::WARN)
        }
        _ => log_at!(Level::INFO),
    }
}
