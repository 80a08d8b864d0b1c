//! The two formats of a line: text, and one JSON object.

use std::fmt;
use std::io::Write;
use std::str::FromStr;

use ramet_protocol::text::escape;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::clock::now;
use crate::error::shorten;

pub(super) const PREFIX: &str = "ramet: ";
/// In text, what follows the time in the line of a VM's or a snapshot's event.
const EVENT_MARK: &str = "event:";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    pub fn name(self) -> &'static str {
        if self == Self::Json { "json" } else { "text" }
    }
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        [Self::Text, Self::Json].into_iter().find(|one| one.name() == text).ok_or("expected text or json")
    }
}

/// Writes each of `tracing`'s events as one line, with the fields of the spans around it.
pub(super) struct Lines<W> {
    pub format: Format,
    pub output: W,
}

#[derive(Serialize)]
struct LogLine {
    time: String,
    level: String,
    message: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, text: &str) {
        // Nothing may be left that a reader takes for the end of a line, or a terminal for a command.
        self.0.insert(field.name().into(), escape(&shorten(text)).into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_i64(&mut self, field: &Field, number: i64) {
        self.0.insert(field.name().into(), number.into());
    }

    fn record_u64(&mut self, field: &Field, number: u64) {
        self.0.insert(field.name().into(), number.into());
    }
}

impl<S, W> Layer<S> for Lines<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: for<'a> MakeWriter<'a> + 'static,
{
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            let mut fields = Fields::default();
            attributes.record(&mut fields);
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(Fields(outer)) = span.extensions().get() {
                fields.0.extend(outer.clone());
            }
        }
        event.record(&mut fields);
        let message = fields.0.remove("message");
        let line = LogLine {
            time: now(),
            level: event.metadata().level().as_str().to_ascii_lowercase(),
            message: message.as_ref().and_then(Value::as_str).unwrap_or_default().to_owned(),
            fields: fields.0,
        };
        // A full disk or a closed terminal is no reason to stop.
        let _ = self.output.make_writer().write_all(line.render(self.format).as_bytes());
    }
}

impl LogLine {
    fn render(&self, format: Format) -> String {
        let Self { time, message, fields, .. } = self;
        match format {
            Format::Json => serde_json::to_string(self).unwrap_or_default() + "\n",
            Format::Text if fields.contains_key("kind") => {
                let actor = fields.get("actor").and_then(Value::as_str).unwrap_or("-");
                format!("{PREFIX}{time} {EVENT_MARK} [{actor}] {message}\n")
            }
            Format::Text => {
                let fields: String = fields.iter().map(|(name, value)| format!(" {name}={value}")).collect();
                format!("{PREFIX}{time} {message}{fields}\n")
            }
        }
    }
}

/// Turns a line of the log into what the command that starts a daemon shows. Returns `None` for the event of
/// a VM or a snapshot.
pub fn as_notice(line: &str) -> Option<String> {
    match serde_json::from_str::<Map<_, _>>(line) {
        Ok(fields) if fields.contains_key("kind") => None,
        Ok(fields) => Some(format!("{PREFIX}{}\n", fields.get("message")?.as_str()?)),
        Err(_) => (line.split(' ').nth(2) != Some(EVENT_MARK)).then(|| line.to_owned()),
    }
}
