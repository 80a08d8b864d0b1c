//! `ramet webhook`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use ramet_protocol::api::{CreateWebhook, Empty, NewWebhook, Webhook, WebhookList, WebhookTest};

use crate::client::{Client, escape};
use crate::output::{Output, notice, or_dash, table};

/// Enough for the daemon to find a secret too long.
const MAX_SECRET_FILE_BYTES: u64 = 1024;

#[derive(Subcommand)]
pub enum Command {
    /// Send events to a URL from now on; print the webhook's id, and show its secret once
    Create {
        url: String,
        /// Only this kind of event, such as crashed or progress; may be repeated
        #[arg(long = "event", value_name = "KIND")]
        events: Vec<String>,
        /// Only the events of this VM
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        vm: Option<String>,
        /// Sign with the whsec_ secret in this file, or with - on standard input [default: a new one]
        #[arg(long, value_name = "FILE")]
        secret_file: Option<PathBuf>,
    },
    /// List the webhooks, each with its backlog and last error
    List,
    /// Send a test message; if it arrives, enable the webhook and try its backlog at once
    Test(One),
    /// Drop the oldest event in a webhook's backlog, when its receiver will never take it
    Skip(One),
    /// Delete a webhook and its backlog
    Delete(One),
}

#[derive(Args)]
pub struct One {
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    id: String,
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let (client, route) = (Client::from_env()?, |id: &str| format!("/v1/webhooks/{}", escape(id)));
    match command {
        Command::Create { url, events, vm, secret_file } => {
            let read = |file: &Path| read(file).with_context(|| format!("cannot read {}", file.display()));
            let secret = secret_file.as_deref().map(read).transpose()?;
            let new: NewWebhook = client.post("/v1/webhooks", &CreateWebhook { url, events, vm, secret })?;
            if !output.json && secret_file.is_none() {
                notice(format_args!("its secret, which is not shown again, is {}", new.secret));
            }
            output.result(&new, || format!("{}\n", new.webhook.id))
        }
        Command::List => {
            let WebhookList { webhooks } = client.get("/v1/webhooks")?;
            let head = ["ID", "URL", "EVENTS", "VM", "DELIVERED", "STATE"].map(String::from);
            output.result(&webhooks, || table([head].into_iter().chain(webhooks.iter().map(row))))
        }
        Command::Test(One { id }) => {
            let test: WebhookTest = client.post(&(route(&id) + "/test"), &Empty {})?;
            output.result(&test, String::new)?;
            let Some(error) = test.error else { return Ok(()) };
            bail!("cannot deliver to {id}: {error}")
        }
        Command::Skip(One { id }) => {
            output.result(&client.post::<Webhook>(&(route(&id) + "/skip"), &Empty {})?, String::new)
        }
        Command::Delete(One { id }) => output.result(&client.delete::<Empty>(&route(&id))?, String::new),
    }
}

fn read(path: &Path) -> io::Result<String> {
    let file: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    Ok(io::read_to_string(file.take(MAX_SECRET_FILE_BYTES))?.trim_start_matches('\u{feff}').trim().to_owned())
}

fn row(webhook: &Webhook) -> [String; 6] {
    let Webhook { id, url, events, vm_id, delivered, .. } = webhook;
    let events = if events.is_empty() { "all".into() } else { events.join(",") };
    [id.clone(), url.clone(), events, or_dash(vm_id.as_ref()), delivered.to_string(), state(webhook)]
}

pub fn status_row(webhook: &Webhook) -> [String; 2] {
    ["webhook".into(), format!("{} {}: {}", webhook.id, webhook.url, state(webhook))]
}

fn state(Webhook { disabled, backlog, oldest_at, dropped, last_error, .. }: &Webhook) -> String {
    let parts = [
        disabled.then(|| "disabled, ".into()),
        Some(format!("{backlog} waiting")),
        oldest_at.as_ref().map(|time| format!(" since {time}")),
        (*dropped > 0).then(|| format!(", {dropped} dropped")),
        last_error.as_ref().map(|error| format!("; {error}")),
    ];
    parts.into_iter().flatten().collect()
}
