//! The newest events.

use ramet_base::error::Result;
use ramet_protocol::api::{Event, EventList};
use ramet_protocol::limits::MAX_EVENTS;

use crate::columns::{from_json, to_json};
use crate::database::Database;
use crate::{history, webhooks};

impl Database {
    /// Gives the event the next id, in place of the one it has.
    pub fn add_event(&self, event: &Event) -> Result<()> {
        self.write(|connection| {
            let add = "INSERT INTO events (subject, body, is_detail) VALUES (?, ?, ?)";
            let body = to_json(event)?;
            connection.prepare_cached(add)?.execute((&event.subject, &body, event.kind.is_detail()))?;
            let id = connection.last_insert_rowid();
            history::add(connection, id, event, &body)?;
            let forget = "DELETE FROM events WHERE sequence <= ? - ?";
            connection.prepare_cached(forget)?.execute((id, MAX_EVENTS))?;
            webhooks::enqueue(connection, id as u64, event)
        })
    }

    /// Zero before the first event.
    pub fn last_event_id(&self) -> Result<u64> {
        let query = "SELECT coalesce(max(sequence), 0) FROM events";
        Ok(self.rows(query, [], |row| row.get(0))?.pop().unwrap_or(0))
    }

    /// An `after` of zero is the start of whatever is kept.
    pub fn events(&self, subject: Option<&str>, after: u64, limit: u32, all: bool) -> Result<EventList> {
        let newest = self.last_event_id()?;
        // An id that was never given out comes from another data directory, or an older copy of it.
        let is_foreign = after > newest;
        let after = if is_foreign { 0 } else { after };
        let query = format!(
            "SELECT sequence, body FROM events WHERE {} AND sequence > ?2 AND sequence <= ?3 AND (?5 OR NOT is_detail)
             ORDER BY sequence LIMIT ?4 + 1",
            if subject.is_some() { "subject = ?1" } else { "?1 IS NULL" }
        );
        let mut events = self.rows(&query, (subject, after, newest, limit, all), |row| {
            Ok(Event { id: row.get("sequence")?, ..from_json(row, "body")? })
        })?;
        let has_more = events.len() > limit as usize;
        events.truncate(limit as usize);
        Ok(EventList {
            last_id: events.last().filter(|_| has_more).map_or(newest, |last| last.id),
            missed: is_foreign || (after > 0 && newest - after > MAX_EVENTS.into()),
            events,
            has_more,
        })
    }
}

#[cfg(test)]
mod tests {
    use ramet_protocol::api::EventKind;

    use super::*;

    #[test]
    fn the_history_is_bounded_and_a_reader_that_fell_behind_is_told() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let event = Event {
            id: 0,
            time: String::new(),
            kind: EventKind::Created,
            subject: "a".into(),
            message: None,
            actor: None,
            details: Default::default(),
        };
        (0..3).for_each(|_| database.add_event(&event).unwrap());
        let skip = "UPDATE sqlite_sequence SET seq = ? + 1 WHERE name = 'events'";
        database.write(|connection| Ok(connection.execute(skip, [MAX_EVENTS])?)).unwrap();
        database.add_event(&event).unwrap();

        for (after, missed) in [(0, false), (1, true), (2, false), (u64::MAX, true)] {
            let page = database.events(None, after, 10, false).unwrap();
            assert_eq!((page.events.len(), page.events[0].id, page.missed), (2, 3, missed), "{after}");
        }
    }
}
