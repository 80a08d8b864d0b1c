//! `ramet events`.

use std::io::BufRead;

use anyhow::{Context, Result};
use clap::Args;
use ramet_protocol::api::{Event, EventList};
use ramet_protocol::text;

use crate::client::{Client, escape};
use crate::output::{Output, notice};

const MISSED: &str = "some events are left out here, since they are no longer kept";

#[derive(Args)]
pub struct Options {
    /// Only the events of this VM
    #[arg(long)]
    vm: Option<String>,
    /// Only the events after the one with this id
    #[arg(long, value_name = "ID", default_value_t = 0, hide_default_value = true)]
    after: u64,
    /// Go on printing events until the daemon shuts down; with --json, one object a line
    #[arg(long, short)]
    follow: bool,
    /// Also each command, and each fork and snapshot as an event of its source
    #[arg(long)]
    all: bool,
}

pub fn run(Options { vm, mut after, follow, all }: Options, output: Output) -> Result<()> {
    let client = Client::from_env()?;
    let filter =
        vm.map(|vm| format!("&vm={}", escape(&vm))).unwrap_or_default() + if all { "&all=true" } else { "" };
    if follow {
        return stream(&client, &format!("after={after}{filter}"), |event, json| {
            output.line(&if output.json { json.into() } else { describe(&event) })
        });
    }
    let mut events = Vec::new();
    loop {
        let page: EventList = client.get(&format!("/v1/events/history?after={after}{filter}"))?;
        if page.missed {
            notice(MISSED);
        }
        events.extend(page.events);
        after = page.last_id;
        if !page.has_more {
            return output.result(&events, || events.iter().map(|event| describe(event) + "\n").collect());
        }
    }
}

/// Gives `take` each event, also as it was sent, until that returns false or the daemon shuts down.
pub fn stream(client: &Client, query: &str, mut take: impl FnMut(Event, &str) -> Result<bool>) -> Result<()> {
    let mut is_event = true;
    for line in client.send("GET", &format!("/v1/events?{query}"), &[], &[])?.body().lines() {
        let line = line.context("the connection to the daemon was lost")?;
        match line.split_once(": ") {
            Some(("event", name)) => {
                is_event = false;
                if name == "missed" {
                    notice(MISSED);
                }
            }
            Some(("data", json)) if is_event => {
                let event = serde_json::from_str(json).context("cannot read the daemon's event")?;
                if !take(event, json)? {
                    break;
                }
            }
            _ => is_event |= line.is_empty(),
        }
    }
    Ok(())
}

fn describe(Event { id, time, kind, subject, message, details, .. }: &Event) -> String {
    let why = message.as_ref().or(details.command.as_ref()).map(|why| format!(": {}", text::escape(why)));
    format!("{id}  {time}  {subject}  {kind}{}", why.unwrap_or_default())
}
