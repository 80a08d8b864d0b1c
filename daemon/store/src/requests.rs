//! The requests that had an `Idempotency-Key`, and their replies.

use ramet_base::error::Result;
use ramet_protocol::limits::{IDEMPOTENCY_KEY_SECONDS, MAX_IDEMPOTENCY_KEYS};

use crate::database::Database;

pub type Seed = [u8; 32];

pub struct RequestRecord {
    pub key: String,
    pub fingerprint: String,
    pub seed: Seed,
    /// A command may have reached the guest.
    pub sent: bool,
    /// Set once the request has had its answer.
    pub status: Option<u16>,
    pub reply: Option<Vec<u8>>,
}

impl Database {
    /// Here and below, `now` is in Unix seconds.
    pub fn request(&self, key: &str, now: u64) -> Result<Option<RequestRecord>> {
        let query = "SELECT * FROM requests WHERE key = ? AND created_at >= ?";
        let mut found = self.rows(query, (key, now.saturating_sub(IDEMPOTENCY_KEY_SECONDS)), |row| {
            Ok(RequestRecord {
                key: row.get("key")?,
                fingerprint: row.get("fingerprint")?,
                seed: row.get("seed")?,
                sent: row.get("sent")?,
                status: row.get("status")?,
                reply: row.get("reply")?,
            })
        })?;
        Ok(found.pop())
    }

    /// Also forgets the requests that are too old or too many.
    pub fn begin_request(
        &self,
        key: String,
        fingerprint: String,
        seed: Seed,
        now: u64,
    ) -> Result<RequestRecord> {
        self.write(|connection| {
            let oldest = now.saturating_sub(IDEMPOTENCY_KEY_SECONDS);
            connection.execute("DELETE FROM requests WHERE created_at < ?", [oldest])?;
            let add = "INSERT INTO requests (key, fingerprint, seed, created_at) VALUES (?, ?, ?, ?)";
            connection.execute(add, (&key, &fingerprint, seed, now))?;
            let forget = "DELETE FROM requests WHERE rowid <= last_insert_rowid() - ?";
            Ok(connection.execute(forget, [MAX_IDEMPOTENCY_KEYS])?)
        })?;
        Ok(RequestRecord { key, fingerprint, seed, sent: false, status: None, reply: None })
    }

    pub(crate) fn set_request_sent(&self, key: &str, sent: bool) -> Result<()> {
        let change = "UPDATE requests SET sent = ? WHERE key = ?";
        self.write(|connection| Ok(connection.execute(change, (sent, key)).map(drop)?))
    }

    pub fn finish_request(&self, key: &str, status: u16, reply: Option<&[u8]>) -> Result<()> {
        let change = "UPDATE requests SET status = ?, reply = ? WHERE key = ?";
        self.write(|connection| Ok(connection.execute(change, (status, reply, key)).map(drop)?))
    }

    /// Keeps the newest replies that fit in `bytes`. It reads every row.
    pub fn trim_replies(&self, bytes: usize) -> Result<()> {
        let change = "UPDATE requests SET reply = NULL WHERE rowid IN (SELECT position FROM (
                          SELECT position, sum(size) OVER (ORDER BY position DESC) AS total FROM (
                              SELECT rowid AS position, length(reply) AS size FROM requests
                          ) WHERE size IS NOT NULL
                      ) WHERE total > ?)";
        self.write(|connection| Ok(connection.execute(change, [bytes]).map(drop)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_free_again_after_its_time() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        database.begin_request("k".into(), "first".into(), [1; 32], 5).unwrap();
        assert_eq!(database.request("k", 5 + IDEMPOTENCY_KEY_SECONDS).unwrap().unwrap().seed, [1; 32]);
        let later = 6 + IDEMPOTENCY_KEY_SECONDS;
        assert!(database.request("k", later).unwrap().is_none());
        database.begin_request("k".into(), "second".into(), [2; 32], later).unwrap();
        assert_eq!(database.request("k", later).unwrap().unwrap().fingerprint, "second");
    }

    #[test]
    fn the_oldest_replies_go_first_and_their_keys_stay() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        for key in ["a", "b", "c"] {
            database.begin_request(key.into(), String::new(), [0; 32], 0).unwrap();
            database.finish_request(key, 200, Some(&[0; 10])).unwrap();
        }
        database.trim_replies(25).unwrap();
        let kept = ["a", "b", "c"].map(|key| database.request(key, 0).unwrap().unwrap().reply.is_some());
        assert_eq!(kept, [false, true, true]);
    }
}
