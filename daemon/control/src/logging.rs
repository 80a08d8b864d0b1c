//! The daemon's log, on standard error, as text or as one JSON object a line.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use ramet_protocol::api::{Event, EventKind, SnapshotId};
use ramet_protocol::limits::MAX_ERROR_CHARS;
use ramet_protocol::text::escape;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::database::now;
use crate::error::shorten;
use crate::home::{Home, MAX_LOG_BYTES, open_log};

const PREFIX: &str = "ramet: ";
/// In text, what follows the time in the line of an event.
const EVENT_MARK: &str = "event:";
/// The fields of an event that its line has. Any other may hold a command or a user's data.
const EVENT_FIELDS: [&str; 7] =
    ["kind", "actor", "snapshotId", "name", "durationMs", "commandId", "exitCode"];
const SIZE_POLL: Duration = Duration::from_secs(1);

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    pub fn current() -> Self {
        if IS_JSON.load(Relaxed) { Self::Json } else { Self::Text }
    }

    /// For the whole process.
    pub fn choose(self) {
        IS_JSON.store(self == Self::Json, Relaxed);
    }

    pub fn name(self) -> &'static str {
        if self == Self::Json { "json" } else { "text" }
    }
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Text, Self::Json].into_iter().find(|one| one.name() == text).ok_or("expected text or json")
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Info,
    Warn,
    Error,
}

#[derive(Serialize)]
struct Line {
    time: String,
    level: Level,
    message: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

impl Line {
    fn new(level: Level, message: impl Display) -> Self {
        Self { time: now(), level, message: plain(&message.to_string()), fields: Map::new() }
    }

    /// Nothing for progress, of which a guest can send much.
    fn of(event: &Event) -> Option<Self> {
        let (level, why) = match event.kind {
            EventKind::Progress => return None,
            EventKind::CommandStarted | EventKind::CommandExited => (Level::Info, None),
            EventKind::Crashed => (Level::Error, event.message.as_ref()),
            EventKind::Evicted
            | EventKind::CheckpointFailed
            | EventKind::BudgetReached
            | EventKind::DiskFull => (Level::Warn, event.message.as_ref()),
            _ => (Level::Info, event.message.as_ref()),
        };
        let why = why.map(|why| format!(": {why}")).unwrap_or_default();
        let mut line = Self::new(level, format_args!("{} {}{why}", event.subject, event.kind));
        let noun = if event.subject.parse::<SnapshotId>().is_ok() { "snapshot" } else { "vm" };
        line.fields.insert(noun.into(), event.subject.as_str().into());
        let mut all = json!(event);
        for name in EVENT_FIELDS {
            match all[name].take() {
                Value::Null => {}
                Value::String(text) => drop(line.fields.insert(name.into(), plain(&text).into())),
                value => drop(line.fields.insert(name.into(), value)),
            }
        }
        Some(line)
    }

    fn render(&self, format: Format) -> String {
        let Self { time, message, fields, .. } = self;
        match format {
            Format::Json => serde_json::to_string(self).unwrap_or_default() + "\n",
            Format::Text if fields.is_empty() => format!("{PREFIX}{time} {message}\n"),
            Format::Text => {
                let actor = fields.get("actor").and_then(Value::as_str).unwrap_or("-");
                format!("{PREFIX}{time} {EVENT_MARK} [{actor}] {message}\n")
            }
        }
    }

    /// Unlike `eprintln!`, this survives a full disk or a closed terminal.
    fn write(&self) {
        let _ = io::stderr().write_all(self.render(Format::current()).as_bytes());
    }
}

/// With nothing that any reader takes for the end of a line, or a terminal for a command.
fn plain(text: &str) -> String {
    escape(&shorten(text))
}

pub fn write(level: Level, message: impl Display) {
    Line::new(level, message).write();
}

pub(crate) fn event(event: &Event) {
    Line::of(event).inspect(|line| line.write());
}

/// A line of the log, as the command that starts a daemon shows it. An event is no notice.
pub fn as_notice(line: &str) -> Option<String> {
    match serde_json::from_str::<Map<_, _>>(line) {
        Ok(fields) if fields.contains_key("kind") => None,
        Ok(fields) => Some(format!("{PREFIX}{}\n", fields.get("message")?.as_str()?)),
        Err(_) => (line.split(' ').nth(2) != Some(EVENT_MARK)).then(|| line.to_owned()),
    }
}

/// Passes on an emulated host's standard error in whole lines, and in the log's format.
#[derive(Default)]
pub struct Relay(Vec<u8>);

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.0.extend(piece);
            if piece.ends_with(b"\n") || self.0.len() > 8 * MAX_ERROR_CHARS {
                let line = std::mem::take(&mut self.0);
                if Format::current() == Format::Text || line.starts_with(b"{") {
                    let _ = io::stderr().write_all(&line);
                } else {
                    write(Level::Error, String::from_utf8_lossy(&line).trim_start_matches(PREFIX).trim_end());
                }
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// If standard error is the data directory's log, sets that aside whenever it is too large.
pub fn keep_bounded(home: &Home) {
    let (path, own) = (home.daemon_log(), || rustix::fs::fstat(io::stderr()).ok());
    let both = fs::metadata(&path).ok().zip(own());
    if both.is_none_or(|(log, own)| (log.dev(), log.ino()) != (own.st_dev, own.st_ino)) {
        return;
    }
    // A long log is no reason to stop.
    let _ = thread::Builder::new().spawn(move || {
        loop {
            thread::sleep(SIZE_POLL);
            if own().is_some_and(|own| own.st_size as u64 > MAX_LOG_BYTES)
                && let Ok(fresh) = open_log(&path)
            {
                let _ = rustix::stdio::dup2_stderr(fresh);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(kind: &str, text: &str) -> Option<Line> {
        let event = json!({"id": 1, "time": "", "kind": kind, "subject": "vm-000000000001", "message": text,
                           "name": text, "actor": "guest", "durationMs": 5});
        Line::of(&serde_json::from_value(event).unwrap())
    }

    #[test]
    fn an_event_is_one_line_whatever_its_guest_says() {
        let line = line("crashed", "a\"}\n{\"b\r\u{85}\u{2028}\x1b\u{202e}").unwrap();
        let (safe, time) = (r#"a"}\n{"b\r\u{85}\u{2028}\u{1b}\u{202e}"#, &line.time);
        let text = format!("ramet: {time} event: [guest] vm-000000000001 crashed: {safe}\n");
        assert_eq!(line.render(Format::Text), text);
        assert_eq!(
            serde_json::from_str::<Value>(&line.render(Format::Json)).unwrap(),
            json!({"time": time, "level": "error", "message": format!("vm-000000000001 crashed: {safe}"),
                   "vm": "vm-000000000001", "kind": "crashed", "actor": "guest", "name": safe, "durationMs": 5})
        );
    }

    #[test]
    fn progress_and_the_text_of_commands_stay_out() {
        assert!(line("progress", "half").is_none());
        assert_eq!(
            line("commandStarted", "curl -u me:pass").unwrap().message,
            "vm-000000000001 commandStarted"
        );
    }

    #[test]
    fn a_starting_command_shows_notices_as_text_and_no_events() {
        for format in [Format::Text, Format::Json] {
            assert_eq!(as_notice(&line("started", "").unwrap().render(format)), None);
            let notice = as_notice(&Line::new(Level::Warn, "mind \"this\"").render(format)).unwrap();
            assert!(notice.starts_with("ramet: ") && notice.ends_with(" mind \"this\"\n"), "{notice}");
        }
    }
}
