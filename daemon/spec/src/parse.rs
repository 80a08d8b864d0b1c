//! Reads a spec file.

use ramet_protocol::api::Spec;
use ramet_protocol::limits::MAX_SPEC_BYTES;
use ramet_protocol::text::{self, NotText};
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::{Error, Result, locate, size};

/// The one field whose null is not the same as its absence. TOML has no null, so it takes "never".
const IDLE_TIMEOUT: &str = "idleTimeoutSeconds";
/// Tables whose keys are the user's own.
const FREE_TABLES: [&str; 2] = ["env", "labels"];

const MAX_MESSAGE_CHARS: usize = 400;

/// Reads TOML or JSON, whichever the text is. `file_name` is for errors.
pub fn parse(bytes: &[u8], file_name: &str) -> Result<Spec> {
    let at = |line: Option<usize>, message: &str| {
        let message = message.split_whitespace().take(MAX_MESSAGE_CHARS).collect::<Vec<_>>().join(" ");
        let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
        Error::bad(format!("{file_name}{line}: {message:.MAX_MESSAGE_CHARS$}"))
    };
    let text = decode(bytes).map_err(|(line, fault)| at(line, &fault))?;
    let is_json = text.trim_start().starts_with('{') || file_name.to_ascii_lowercase().ends_with(".json");
    let value = if is_json { from_json(&text) } else { from_toml(&text) };
    let mut value = value.map_err(|(line, fault)| {
        let words = line.and_then(|line| text.lines().nth(line.checked_sub(1)?)).unwrap_or_default();
        let hint = if words.contains('\u{a0}') { "; that line has a no-break space" } else { "" };
        at(line, &format!("{fault}{hint}"))
    })?;
    if !value.is_object() {
        return Err(at(None, "a spec is a JSON object"));
    }
    tidy(&mut value);
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path: Vec<_> = error.path().iter().cloned().collect();
        let line = if is_json { locate::in_json(&text, &path) } else { locate::in_toml(&text, &path) };
        at(line, &explain(&path, &error.path().to_string(), &error.inner().to_string()))
    })
}

/// A line, and what is wrong there.
type Fault = (Option<usize>, String);

/// The text, whatever its byte-order mark and line ends.
fn decode(bytes: &[u8]) -> std::result::Result<String, Fault> {
    if bytes.len() > MAX_SPEC_BYTES {
        return Err((None, format!("a spec has at most {MAX_SPEC_BYTES} bytes")));
    }
    let text = text::decode(bytes).map_err(|error| match error {
        NotText::Utf8 { line } => (Some(line), error.to_string()),
        NotText::Utf16 => (None, error.to_string()),
    })?;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if text.trim().is_empty() { Err((None, "it is empty".into())) } else { Ok(text) }
}

fn from_json(text: &str) -> std::result::Result<Value, Fault> {
    size::check_json(text).map_err(|fault| (None, fault))?;
    locate::check_json(text).and_then(|()| serde_json::from_str(text)).map_err(|error| {
        let message = error.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(start, _)| start);
        (Some(error.line()), format!("not valid JSON: {message}"))
    })
}

fn from_toml(text: &str) -> std::result::Result<Value, Fault> {
    size::check_toml(text).map_err(|fault| (None, fault))?;
    toml::from_str(text).map_err(|error| {
        let line = error.span().map(|span| locate::line(text.as_bytes(), span.start));
        (line, format!("not valid TOML: {}", error.message()))
    })
}

/// Drops nulls, as the API does.
fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => fields.retain(|name, value| {
            if name == IDLE_TIMEOUT {
                if *value == "never" {
                    *value = Value::Null;
                }
                return true;
            }
            match value {
                Value::Object(table) if FREE_TABLES.contains(&name.as_str()) => {
                    table.retain(|_, v| !v.is_null())
                }
                _ => tidy(value),
            }
            !value.is_null()
        }),
        _ => {}
    }
}

/// Puts serde's message in a user's words. Its list of all fields gives way to the nearest one.
fn explain(path: &[Segment], place: &str, message: &str) -> String {
    if let Some((field, known)) =
        message.strip_prefix("unknown field `").and_then(|m| m.rsplit_once("`, expected "))
    {
        let plain = |name: &str| name.to_lowercase().replace(['_', '-'], "");
        let likeness = |name| (strsim::jaro_winkler(&plain(&format!("{field:.80}")), &plain(name)), name);
        let nearest = known.split('`').skip(1).step_by(2).map(likeness).max_by(|a, b| a.0.total_cmp(&b.0));
        let hint = nearest.filter(|(likeness, _)| *likeness > 0.85);
        let hint = hint.map(|(_, name)| format!("; did you mean `{name}`?")).unwrap_or_default();
        let is_last = matches!(path.last(), Some(Segment::Map { key }) if key == field);
        let parent = if is_last { place.strip_suffix(field).unwrap_or(place) } else { place };
        let parent = Some(parent.trim_end_matches('.')).filter(|parent| !parent.is_empty());
        return format!(
            "unknown field `{field}`{}{hint}",
            parent.map(|p| format!(" in {p}")).unwrap_or_default()
        );
    }
    let words = [
        ("expected a sequence", "expected a list"),
        ("expected a map", "expected a table"),
        ("expected a string", "expected text in quotes"),
        ("expected u8", "expected a whole number up to 255"),
        ("expected u16", "expected a whole number up to 65535"),
        ("expected a nonzero u16", "expected a whole number from 1 to 65535"),
        ("expected u32", "expected a whole number"),
        ("expected u64", "expected a whole number"),
        ("expected f64", "expected a number"),
        ("expected struct Publish", "expected a table with `port`"),
        ("expected struct ChangePolicy", "expected a table"),
        ("expected internally tagged enum Persistence", "expected a table with `type`"),
    ];
    let plainer =
        words.iter().find_map(|(theirs, ours)| Some(format!("{}{ours}", message.strip_suffix(theirs)?)));
    format!("{place}: {}", plainer.as_deref().unwrap_or(message))
}
