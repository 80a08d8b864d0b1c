//! What a guest's programs tell the host: that they are ready, busy, or want to be woken.
//!
//! They leave it in a directory that any user can add to, and nothing looks there until the host
//! asks. A time is the target of a link, which is replaced in one step and is safe to read whoever
//! made it. A program that keeps the guest awake for as long as it runs locks the directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ramet_protocol::agent::WakeRequests;
use ramet_protocol::duration;
use ramet_protocol::limits::MAX_WAKE_REQUESTS;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::invalid;

const READY: &str = "ready";

/// A request about when the VM is awake. Each user has at most one of each kind.
#[derive(Clone, Copy)]
pub enum WakeRequest {
    AwakeUntil,
    WakeAt,
}

impl WakeRequest {
    fn name(self) -> &'static str {
        match self {
            Self::AwakeUntil => "awake-until",
            Self::WakeAt => "wake-at",
        }
    }
}

/// The directory in which programs leave their requests.
pub struct RequestDirectory(PathBuf);

impl RequestDirectory {
    pub fn within(directory: impl AsRef<Path>) -> Self {
        Self(directory.as_ref().join("wishes"))
    }

    pub fn create(&self) -> io::Result<()> {
        fs::create_dir(&self.0)?;
        fs::set_permissions(&self.0, PermissionsExt::from_mode(0o1777))
    }

    /// Replaces the calling user's request of this kind. A time that has passed withdraws it.
    pub fn set(&self, kind: WakeRequest, unix_seconds: u64) -> io::Result<()> {
        let uid = rustix::process::geteuid().as_raw();
        let new = self.0.join(format!("new.{uid}.{}", std::process::id()));
        let _ = fs::remove_file(&new);
        symlink(unix_seconds.to_string(), &new)?;
        fs::rename(new, self.0.join(format!("{}.{uid}", kind.name())))
    }

    /// Keeps the guest awake until the result is closed.
    pub fn hold_awake(&self) -> io::Result<File> {
        let directory = File::open(&self.0)?;
        directory.lock_shared().map(|()| directory)
    }

    pub fn read(&self) -> WakeRequests {
        let is_held = File::open(&self.0).is_ok_and(|directory| directory.try_lock().is_err());
        let keep_awake = is_held || self.times_to_come(WakeRequest::AwakeUntil).next().is_some();
        WakeRequests { keep_awake, wake_at: self.times_to_come(WakeRequest::WakeAt).min() }
    }

    fn times_to_come(&self, kind: WakeRequest) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten().take(MAX_WAKE_REQUESTS);
        entries
            .filter(move |entry| entry.file_name().as_encoded_bytes().starts_with(kind.name().as_bytes()))
            .filter_map(|entry| fs::read_link(entry.path()).ok()?.to_str()?.parse().ok())
            .filter(|time| *time > now().as_secs())
    }

    pub fn signal_ready(&self) -> io::Result<()> {
        match File::create_new(self.0.join(READY)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    pub fn await_signal(&self) -> io::Result<()> {
        await_file(&self.0.join(READY), true)
    }
}

/// Sleeps until a file exists, or until it does not.
pub fn await_file(path: &Path, exists: bool) -> io::Result<()> {
    let is_over = || path.symlink_metadata().is_ok() == exists;
    if is_over() {
        return Ok(());
    }
    let changes = inotify::init(CreateFlags::CLOEXEC)?;
    inotify::add_watch(
        &changes,
        path.parent().unwrap_or(path),
        WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DELETE,
    )?;
    while !is_over() {
        rustix::io::retry_on_intr(|| rustix::io::read(&changes, &mut [0; 4096]))?;
    }
    Ok(())
}

pub(crate) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Refuses a duration so long that adding it to the present time would overflow.
pub(crate) fn parse_duration(text: &str) -> io::Result<Duration> {
    let length = duration::parse(text).filter(|length| now().checked_add(*length).is_some());
    length.ok_or_else(|| invalid(format!("{text:?} is not a duration, such as 90s, 10m or 2h30m")))
}

/// The Unix time after a duration, rounded up.
pub fn after(duration: &str) -> io::Result<u64> {
    let length = parse_duration(duration)?;
    Ok(now().saturating_add(length).as_secs().saturating_add((!length.is_zero()).into()))
}

/// The Unix time that `wake-at` is given, which is 0 for `never`.
pub fn wake_time(text: &str) -> io::Result<u64> {
    let time = match text.strip_prefix('+') {
        _ if text == "never" => return Ok(0),
        Some(duration) => after(duration)?,
        None => text.trim_start_matches('@').parse().ok().or_else(|| rfc_3339(text)).ok_or_else(|| {
            invalid(format!("{text:?} is not a time, such as 2030-01-31T09:00:00Z, +10m or never"))
        })?,
    };
    if time <= now().as_secs() {
        return Err(invalid(format!("{text:?} has passed; a time from now is written like +10m")));
    }
    Ok(time)
}

/// Parses a time with any offset. `humantime` reads only UTC, so the offset is applied here.
fn rfc_3339(text: &str) -> Option<u64> {
    let seconds = |text: &str| {
        let time = humantime::parse_rfc3339(&format!("{}Z", text.replacen(' ', "T", 1))).ok()?;
        Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
    };
    if let Some(utc) = text.strip_suffix('Z') {
        return seconds(utc);
    }
    let (local, zone) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
    let offset = seconds(&format!("1970-01-01T{}:00", zone.strip_prefix(['+', '-'])?))?;
    if zone.starts_with('+') { seconds(local)?.checked_sub(offset) } else { Some(seconds(local)? + offset) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_in_each_of_its_forms() {
        let zoned = ["2100-01-01T00:00:00Z", "2100-01-01 05:30:00+05:30", "2099-12-31T16:00:00.5-08:00"];
        for text in zoned.into_iter().chain(["4102444800", "@4102444800"]) {
            assert_eq!(wake_time(text).unwrap(), 4_102_444_800, "{text}");
        }
        let start = now().as_secs();
        assert!((start + 5400..=now().as_secs() + 5460).contains(&wake_time("+1h30m").unwrap()));
    }

    #[test]
    fn a_time_that_is_past_vague_or_absurd_is_refused() {
        for text in ["", "60", "+", "+-1s", "10m", "2100-01-01T00:00:00", "ééé", "+18446744073709551615"] {
            assert!(wake_time(text).is_err(), "{text}");
        }
    }
}
