//! `ramet webhook`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use ramet_protocol::api::{CreateWebhook, Webhook, WebhookList};

use crate::daemon::connect;
use crate::input;
use crate::output::{Output, notice, or_dash, table};

/// More than the daemon's limit, so that it refuses a long secret instead of using a truncated one.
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
    Test(WebhookId),
    /// Drop the oldest event in a webhook's backlog, when its receiver will never take it
    Skip(WebhookId),
    /// Delete a webhook and its backlog
    Delete(WebhookId),
}

#[derive(Args)]
pub struct WebhookId {
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    id: String,
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    match command {
        Command::Create { url, events, vm, secret_file } => {
            let secret = secret_file.as_deref().map(read_secret).transpose()?;
            let new = client.create_webhook(&CreateWebhook { url, events, vm, secret })?;
            if !output.json && secret_file.is_none() {
                notice(format_args!("its secret, which is not shown again, is {}", new.secret));
            }
            output.result(&new, || format!("{}\n", new.webhook.id))
        }
        Command::List => {
            let WebhookList { webhooks } = client.list_webhooks()?;
            let head = ["ID", "URL", "EVENTS", "VM", "DELIVERED", "STATE"].map(String::from);
            output.result(&webhooks, || table([head].into_iter().chain(webhooks.iter().map(row))))
        }
        Command::Test(WebhookId { id }) => {
            let test = client.test_webhook(&id)?;
            output.result(&test, String::new)?;
            let Some(error) = test.error else { return Ok(()) };
            bail!("cannot deliver to {id}: {error}")
        }
        Command::Skip(WebhookId { id }) => output.result(&client.skip_webhook_event(&id)?, String::new),
        Command::Delete(WebhookId { id }) => output.result(&client.delete_webhook(&id)?, String::new),
    }
}

fn read_secret(path: &Path) -> Result<String> {
    Ok(input::read_text(path, MAX_SECRET_FILE_BYTES)?.trim().to_owned())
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
