//! `ramet vm history`.

use std::collections::HashMap;

use anyhow::Result;
use clap::Args;
use ramet_client::{Client, EventFilter};
use ramet_protocol::api::{CommandMode, Event, EventKind};

use super::name::VmName;
use crate::commands::events::stream;
use crate::output::{Output, or_dash, table};

const HEADINGS: [&str; 6] = ["TIME", "WHO", "EVENT", "RESULT", "TOOK", "DETAILS"];

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    vm: VmName,
    /// Only the events of these kinds, such as checkpointed or commandExited
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    kind: Vec<String>,
    /// Go on printing events until the VM is deleted; with --json, one object a line
    #[arg(long, short)]
    follow: bool,
}

pub fn run(client: &Client, Options { vm, kind, follow }: Options, output: Output) -> Result<()> {
    let mut history = client.get_history(&vm.vm, 0, &kind)?;
    // From here on the id is used, since the name could pass to another VM.
    let id = history.vm_id.to_string();
    let mut events = std::mem::take(&mut history.events);
    while history.has_more {
        history = client.get_history(&id, history.last_id, &kind)?;
        events.append(&mut history.events);
    }
    if !follow {
        return output.result(&events, || table(rows(&events)));
    }
    let past = if output.json {
        events.iter().map(serde_json::to_string).collect::<Result<_, _>>()?
    } else {
        rows(&events).iter().map(line).collect::<Vec<_>>()
    };
    for line in past {
        if !output.line(&line)? {
            return Ok(());
        }
    }
    let last = client.get_latest_history(&id)?;
    if last.events.iter().any(|event| is_end(event) && event.id <= history.last_id) {
        return Ok(());
    }
    stream(client, &EventFilter { after: history.last_id, vm: Some(id), all: true }, |event, json| {
        let is_wanted = kind.is_empty() || kind.contains(&event.kind.to_string());
        let is_read =
            !is_wanted || output.line(&if output.json { json.into() } else { line(&row(&event)) })?;
        Ok(is_read && !is_end(&event))
    })
}

fn is_end(event: &Event) -> bool {
    matches!(event.kind, EventKind::Deleted | EventKind::Evicted)
}

/// A command has one row, where it started.
fn rows(events: &[Event]) -> Vec<[String; 6]> {
    let mut rows = vec![HEADINGS.map(String::from)];
    let mut open = HashMap::new();
    for event in events {
        let mut row = row(event);
        match (event.kind, event.details.command_id.as_ref()) {
            (EventKind::CommandStarted, Some(id)) => drop(open.insert(id, rows.len())),
            (EventKind::CommandExited, Some(id)) => {
                if let Some(start) = open.remove(id).map(|at| &mut rows[at]) {
                    row[0] = std::mem::take(&mut start[0]);
                    *start = row;
                    continue;
                }
            }
            _ => {}
        }
        rows.push(row);
    }
    rows
}

/// Formats a row with fixed widths, for a stream whose later rows are not known yet.
fn line([time, who, event, result, took, details]: &[String; 6]) -> String {
    format!("{time:20}  {who:8}  {event:12}  {result:9}  {took:7}  {details}").trim_end().into()
}

fn row(event: &Event) -> [String; 6] {
    let Event { time, kind, message, actor, details, .. } = event;
    let what = match details.mode {
        None => kind.to_string(),
        Some(CommandMode::Exec) => "exec".into(),
        Some(CommandMode::Background) => "background".into(),
        Some(CommandMode::Terminal) => "terminal".into(),
        Some(CommandMode::Session) => "session".into(),
    };
    let result = match (kind, details.exit_code) {
        (EventKind::CommandStarted, _) => "started".into(),
        (EventKind::CommandExited, _) if details.timed_out == Some(true) => "timed out".into(),
        (EventKind::CommandExited, None) => "lost".into(),
        (_, Some(code)) => format!("exit {code}"),
        (_, None) => details.percent.map(|percent| format!("{percent}%")).unwrap_or_default(),
    };
    let snapshot = details.snapshot_id.as_ref().map(|id| {
        let is_source = matches!(kind, EventKind::Created | EventKind::Forked);
        let from = if is_source { "from " } else { "" };
        format!("{from}{id}{}", if details.snapshot_exists == Some(false) { " (gone)" } else { "" })
    });
    let is_news = |text: &&String| details.snapshot_id.as_ref().is_none_or(|id| id.as_str() != *text);
    let why = message.as_ref().filter(is_news);
    let facts = [
        details.fork_id.as_ref().map(ToString::to_string),
        details.parent_id.as_ref().map(|id| format!("a fork of {id}")),
        snapshot,
        details.name.clone(),
        details.user.as_ref().filter(|user| *user != "root").map(|user| format!("as {user}:")),
        details.command.clone(),
        why.map(|why| if details.command.is_some() { format!("({why})") } else { why.clone() }),
    ];
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join("  ");
    let took = details.duration_ms.map(duration).unwrap_or_default();
    [time.clone(), or_dash(actor.as_ref()), what, result, took, facts]
}

fn duration(ms: u64) -> String {
    match ms / 1000 {
        0 => format!("{ms}ms"),
        1..60 => format!("{}.{}s", ms / 1000, ms % 1000 / 100),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_command_has_one_row_and_no_text_reaches_the_terminal_raw() {
        let command =
            |kind, id, text| json!({"kind": kind, "commandId": id, "command": text, "mode": "exec"});
        let with = |mut event: Value, more: Value| {
            event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            event
        };
        let events = [
            command("commandStarted", "a", "make\u{1b}[2J\nall"),
            command("commandStarted", "b", "sleep 9"),
            json!({"kind": "checkpointed", "snapshotId": "snap-000000000000", "snapshotExists": false, "name": "x\u{9b}"}),
            with(
                command("commandExited", "a", "make\u{1b}[2J\nall"),
                json!({"exitCode": 2, "durationMs": 61_500}),
            ),
            with(
                command("commandExited", "b", "sleep 9"),
                json!({"message": "the VM was killed", "user": "ann"}),
            ),
        ];
        let events: Vec<Event> = (events.into_iter().enumerate())
            .map(|(id, event)| {
                with(event, json!({"id": id, "time": format!("t{id}"), "subject": "", "actor": "me"}))
            })
            .map(|event| serde_json::from_value(event).unwrap())
            .collect();
        let expected = "\
TIME  WHO  EVENT         RESULT  TOOK   DETAILS
t0    me   exec          exit 2  1m01s  make\\u{1b}[2J\\nall
t1    me   exec          lost           as ann:  sleep 9  (the VM was killed)
t2    me   checkpointed                 snap-000000000000 (gone)  x\\u{9b}
";
        assert_eq!(table(rows(&events)), expected);
    }
}
