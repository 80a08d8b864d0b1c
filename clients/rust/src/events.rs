//! The daemon's events: by pages, and as a stream of server-sent events.

use std::io::{BufRead, Lines};

use anyhow::{Context, Result};
use ramet_protocol::api::{Event, EventList};

use crate::client::{CONNECTION_LOST, Client};
use crate::http::connection::Reply;
use crate::http::request::Request;
use crate::route::Query;

pub struct EventFilter {
    /// Only the events after the one with this id.
    pub after: u64,
    pub vm: Option<String>,
    /// Also each command, and each fork and snapshot as an event of its source.
    pub all: bool,
}

pub enum StreamedEvent {
    /// `json` is the event as the daemon sent it, with any fields that this client does not know.
    Event { event: Box<Event>, json: String },
    /// The daemon no longer keeps some of the events that were asked for.
    Missed,
}

/// Ends when the daemon shuts down.
pub struct EventStream {
    lines: Lines<Reply>,
    /// The current message has an `event:` line, so it is about the stream and carries no [`Event`].
    is_named: bool,
}

impl EventFilter {
    fn query(&self) -> Query {
        Query::default().with("after", self.after).with_each("vm", &self.vm).with_flag("all", self.all)
    }
}

impl Client {
    /// One page of past events, oldest first.
    pub fn list_events(&self, filter: &EventFilter) -> Result<EventList> {
        self.get(&format!("/v1/events/history{}", filter.query()))
    }

    pub fn follow_events(&self, filter: &EventFilter) -> Result<EventStream> {
        let reply = self.send(Request::new("GET", &format!("/v1/events{}", filter.query())))?;
        Ok(EventStream { lines: reply.lines(), is_named: false })
    }
}

impl EventStream {
    fn read(&mut self) -> Result<Option<StreamedEvent>> {
        for line in &mut self.lines {
            let line = line.context(CONNECTION_LOST)?;
            match line.split_once(": ") {
                Some(("event", name)) => {
                    self.is_named = true;
                    if name == "missed" {
                        return Ok(Some(StreamedEvent::Missed));
                    }
                }
                Some(("data", json)) if !self.is_named => {
                    let event = serde_json::from_str(json).context("cannot read the daemon's event")?;
                    return Ok(Some(StreamedEvent::Event { event, json: json.to_owned() }));
                }
                _ if line.is_empty() => self.is_named = false,
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Iterator for EventStream {
    type Item = Result<StreamedEvent>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}
