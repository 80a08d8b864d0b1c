//! Webhooks, and the outbox of events that they have yet to get.

use ramet_base::clock::now;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Event, EventKind, VmId, Webhook};
use ramet_protocol::limits::{MAX_WEBHOOK_BACKLOG, MAX_WEBHOOKS};
use rusqlite::{Connection, Row};

use crate::columns::{from_json, optional, to_json};
use crate::database::Database;
use crate::message::{Message, type_of};

const SELECT: &str =
    "SELECT *, (SELECT time FROM outbox WHERE webhook_id = id ORDER BY event_id LIMIT 1) AS oldest_at
                      FROM webhooks";

/// Its URL is whole, with any credentials.
pub struct WebhookRecord {
    pub webhook: Webhook,
    pub secret: String,
}

/// Why an event leaves the outbox.
#[derive(Clone, Copy)]
pub enum Fate {
    Delivered,
    Dropped,
}

/// Part of the transaction that records the event, so that no crash parts the two.
pub(crate) fn enqueue(connection: &Connection, id: u64, event: &Event) -> Result<()> {
    let count = "UPDATE webhooks SET backlog = backlog + 1
                 WHERE NOT disabled AND coalesce(vm_id, ?1) = ?1
                   AND (events = '[]' OR EXISTS (SELECT 1 FROM json_each(events) WHERE value IN (?2, ?3)))
                 RETURNING id, backlog";
    let names = (&event.subject, event.kind.to_string(), type_of(event));
    let mut count = connection.prepare_cached(count)?;
    let takers: Vec<(String, u64)> =
        count.query_map(names, |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_, _>>()?;
    for (webhook, backlog) in takers {
        let Message { id: message_id, body } = Message::of(&Event { id, ..event.clone() })?;
        let row = (&webhook, id, event.kind == EventKind::Progress, &event.time, message_id, body);
        connection.prepare_cached("INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?)")?.execute(row)?;
        if backlog > MAX_WEBHOOK_BACKLOG {
            // A guest's flood of progress must not push out the news of a crash.
            let least = "SELECT coalesce(
                (SELECT min(event_id) FROM outbox INDEXED BY outbox_progress WHERE webhook_id = ?1 AND is_progress),
                (SELECT min(event_id) FROM outbox WHERE webhook_id = ?1))";
            let least = connection.prepare_cached(least)?.query_row([&webhook], |row| row.get(0))?;
            remove(connection, &webhook, least, Fate::Dropped)?;
        }
    }
    Ok(())
}

fn remove(connection: &Connection, webhook: &str, event: u64, fate: Fate) -> Result<()> {
    let delete = "DELETE FROM outbox WHERE webhook_id = ? AND event_id = ?";
    let removed = connection.prepare_cached(delete)?.execute((webhook, event))?;
    let count = match fate {
        Fate::Delivered => "SET backlog = backlog - ?1, delivered = delivered + 1, last_error = NULL",
        Fate::Dropped => "SET backlog = backlog - ?1, dropped = dropped + ?1",
    };
    connection
        .prepare_cached(&format!("UPDATE webhooks {count} WHERE id = ?2"))?
        .execute((removed, webhook))?;
    Ok(())
}

impl Database {
    pub fn webhooks(&self) -> Result<Vec<WebhookRecord>> {
        self.rows(&format!("{SELECT} ORDER BY position"), [], read)
    }

    pub fn webhook(&self, id: &str) -> Result<Option<WebhookRecord>> {
        Ok(self.rows(&format!("{SELECT} WHERE id = ?"), [id], read)?.pop())
    }

    /// Leaves the one that an earlier try added under this id.
    pub fn add_webhook(
        &self,
        id: &str,
        url: &str,
        secret: &str,
        events: &[String],
        vm: Option<&VmId>,
    ) -> Result<()> {
        self.write(|connection| {
            let count = "SELECT count(*) FROM webhooks WHERE id != ?";
            if connection.query_row(count, [id], |row| row.get::<_, usize>(0))? >= MAX_WEBHOOKS {
                return Err(Error::bad_request(format!("there can be at most {MAX_WEBHOOKS} webhooks")));
            }
            let add = "INSERT OR IGNORE INTO webhooks (id, url, secret, events, vm_id, created_at)
                       VALUES (?, ?, ?, ?, ?, ?)";
            connection.execute(add, (id, url, secret, to_json(&events)?, vm.map(VmId::as_str), now()))?;
            Ok(())
        })
    }

    /// Returns whether there was one.
    pub fn delete_webhook(&self, id: &str) -> Result<bool> {
        self.write(|connection| {
            connection.execute("DELETE FROM outbox WHERE webhook_id = ?", [id])?;
            Ok(connection.execute("DELETE FROM webhooks WHERE id = ?", [id])? > 0)
        })
    }

    /// The oldest in a webhook's backlog, with the id of its event.
    pub fn next_message(&self, webhook: &str) -> Result<Option<(u64, Message)>> {
        let query =
            "SELECT event_id, message_id, body FROM outbox WHERE webhook_id = ? ORDER BY event_id LIMIT 1";
        let read = |row: &Row| Ok((row.get(0)?, Message { id: row.get(1)?, body: row.get(2)? }));
        Ok(self.rows(query, [webhook], read)?.pop())
    }

    pub fn remove_message(&self, webhook: &str, event: u64, fate: Fate) -> Result<()> {
        self.write(|connection| remove(connection, webhook, event, fate))
    }

    pub fn note_webhook_failure(&self, id: &str, error: &str, disable: bool) -> Result<()> {
        let note = "UPDATE webhooks SET failures = failures + 1, last_error = ?, disabled = ? WHERE id = ?";
        self.write(|connection| {
            Ok(connection.prepare_cached(note)?.execute((error, disable, id)).map(drop)?)
        })
    }

    pub fn enable_webhook(&self, id: &str) -> Result<()> {
        let enable = "UPDATE webhooks SET disabled = 0, last_error = NULL WHERE id = ?";
        self.write(|connection| Ok(connection.execute(enable, [id]).map(drop)?))
    }
}

fn read(row: &Row) -> rusqlite::Result<WebhookRecord> {
    let webhook = Webhook {
        id: row.get("id")?,
        url: row.get("url")?,
        events: from_json(row, "events")?,
        vm_id: optional(row, "vm_id", |id| id.parse().ok())?,
        created_at: row.get("created_at")?,
        disabled: row.get("disabled")?,
        backlog: row.get("backlog")?,
        oldest_at: row.get("oldest_at")?,
        delivered: row.get("delivered")?,
        failures: row.get("failures")?,
        dropped: row.get("dropped")?,
        last_error: row.get("last_error")?,
    };
    Ok(WebhookRecord { webhook, secret: row.get("secret")? })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_full_outbox_drops_progress_first_and_then_the_oldest_and_counts_them() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        database.add_webhook("a", "", "", &[], None).unwrap();
        let add = |kind: &str| {
            let event = json!({"id": 0, "time": "", "kind": kind, "subject": "vm"});
            database.add_event(&serde_json::from_value(event).unwrap()).unwrap();
            database.rows("SELECT event_id FROM outbox ORDER BY 1", [], |row| row.get::<_, u64>(0)).unwrap()
        };
        add("crashed");
        add("progress");
        let fill = "UPDATE webhooks SET backlog = ?";
        database.write(|connection| Ok(connection.execute(fill, [MAX_WEBHOOK_BACKLOG])?)).unwrap();
        assert_eq!([add("started"), add("progress"), add("stopped")], [[1, 3], [1, 3], [3, 5]]);
        let webhook = database.webhook("a").unwrap().unwrap().webhook;
        assert_eq!((webhook.backlog, webhook.dropped), (MAX_WEBHOOK_BACKLOG, 3));
    }
}
