//! `ramet events`.

use anyhow::Result;
use clap::Args;
use ramet_client::{Client, EventFilter, StreamedEvent};
use ramet_protocol::api::Event;
use ramet_protocol::text;

use crate::daemon::connect;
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

pub fn run(Options { vm, after, follow, all }: Options, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    let mut filter = EventFilter { after, vm, all };
    if follow {
        return stream(&client, &filter, |event, json| {
            output.line(&if output.json { json.into() } else { describe(&event) })
        });
    }
    let mut events = Vec::new();
    loop {
        let page = client.list_events(&filter)?;
        if page.missed {
            notice(MISSED);
        }
        events.extend(page.events);
        filter.after = page.last_id;
        if !page.has_more {
            return output.result(&events, || events.iter().map(|event| describe(event) + "\n").collect());
        }
    }
}

/// Calls `take` with each event and its JSON, until it returns false or the daemon shuts down.
pub fn stream(
    client: &Client,
    filter: &EventFilter,
    mut take: impl FnMut(Event, &str) -> Result<bool>,
) -> Result<()> {
    for item in client.follow_events(filter)? {
        match item? {
            StreamedEvent::Missed => notice(MISSED),
            StreamedEvent::Event { event, json } => {
                if !take(*event, &json)? {
                    break;
                }
            }
        }
    }
    Ok(())
}

fn describe(Event { id, time, kind, subject, message, details, .. }: &Event) -> String {
    let why = message.as_ref().or(details.command.as_ref()).map(|why| format!(": {}", text::escape(why)));
    format!("{id}  {time}  {subject}  {kind}{}", why.unwrap_or_default())
}
