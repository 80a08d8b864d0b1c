//! A service's log.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::State;
use ramet_base::clock::LAST_SECOND;
use ramet_base::error::{Context, Error, Result};
use ramet_protocol::agent::Exec;
use ramet_protocol::api::{Code, ServiceLogEntry, ServiceLogs};
use ramet_protocol::limits::{DEFAULT_LOG_LINES, MAX_LOG_LINES};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::services::unit_name;
use super::systemd::Systemd;
use crate::http::extract::{CurrentAttempt, Params, Query};
use crate::http::user::AsUser;
use crate::state::{Routes, Shared};

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(service_logs))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Range {
    /// How many of the newest lines. Default 100.
    #[param(minimum = 1, maximum = 10_000)]
    lines: Option<u32>,
    /// RFC 3339, or what `journalctl --since` takes, such as `5 min ago`.
    since: Option<String>,
}

/// A line of `journalctl --output=json`.
#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
struct Entry {
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    micros: String,
    message: Message,
    priority: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Text(String),
    /// What is not UTF-8, or has control characters.
    Bytes(Vec<u8>),
}

/// Read a service's log
#[utoipa::path(get, path = "/v1/vms/{id}/systemd/services/{service}/logs", params(AsUser, Range),
    responses((status = OK, body = ServiceLogs)))]
async fn service_logs(
    State(server): Shared,
    Params((vm, id)): Params<(String, String)>,
    AsUser(user): AsUser,
    CurrentAttempt(attempt): CurrentAttempt,
    Query(range): Query<Range>,
) -> Result<Json<ServiceLogs>> {
    let name = unit_name(&id)?;
    let action = "read a service's log in";
    let exec = journalctl(&name, range)?;
    let guest = server.engine.guest(&vm, action).await?.unrecorded();
    let read = async {
        let mut systemd = Systemd::reach(&guest, user, attempt).await?;
        let journal = systemd.read(exec).await.map_err(|error| match error.code {
            Code::GuestFailed if error.message.starts_with("Failed to parse") => Error::bad_request(error),
            Code::TooLarge => Error::new(error.code, format!("{error}; ask for fewer lines")),
            _ => error,
        })?;
        let lines = journal.lines().take(MAX_LOG_LINES as usize);
        let mut logs: Vec<_> = lines.filter_map(|line| parse_entry(line, &name)).collect();
        logs.reverse();
        if logs.is_empty() {
            systemd.status(&name).await?;
        }
        Ok::<_, Error>(ServiceLogs { logs })
    };
    read.await.map(Json).context(format!("cannot {action} {}", guest.label))
}

/// Newest first: in the other order, versions differ on which lines `--lines` keeps after `--since`.
fn journalctl(unit: &str, Range { lines, since }: Range) -> Result<Exec> {
    let lines = lines.unwrap_or(DEFAULT_LOG_LINES);
    if !(1..=MAX_LOG_LINES).contains(&lines) {
        return Err(Error::bad_request(format!("lines: ask for 1 to {MAX_LOG_LINES}, not {lines}")));
    }
    // Before version 255, systemd does not read RFC 3339.
    let since = since.map(|since| match humantime::parse_rfc3339(&since) {
        Ok(time) => {
            let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            format!("--since=@{}.{:06}", time.as_secs(), time.subsec_micros())
        }
        Err(_) => format!("--since={since}"),
    });
    let fixed =
        ["journalctl", "--quiet", "--all", "--reverse", "--output=json", "--output-fields=MESSAGE,PRIORITY"];
    let chosen = [format!("--unit={unit}"), format!("--lines={lines}")];
    Ok(Exec::argv(fixed.map(String::from).into_iter().chain(chosen).chain(since)))
}

fn parse_entry(line: &str, unit: &str) -> Option<ServiceLogEntry> {
    let Entry { micros, message, priority } = serde_json::from_str(line).ok()?;
    let time =
        Some(Duration::from_micros(micros.parse().ok()?)).filter(|time| time.as_secs() <= LAST_SECOND)?;
    let message = match message {
        Message::Text(text) => text,
        Message::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
    };
    let timestamp = humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + time).to_string();
    Some(ServiceLogEntry { message, timestamp, priority, unit: Some(unit.into()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_become_text_and_an_impossible_time_is_no_panic() {
        let entry = |micros: u64| {
            parse_entry(
                &format!(r#"{{"__REALTIME_TIMESTAMP":"{micros}","MESSAGE":[104,105,255]}}"#),
                "a.service",
            )
        };
        let ServiceLogEntry { message, timestamp, .. } = entry(1_500_000).unwrap();
        assert_eq!((&*message, &*timestamp), ("hi\u{fffd}", "1970-01-01T00:00:01.500000Z"));
        assert_eq!(entry(u64::MAX), None);
    }
}
