//! Transactions. They nest, so that a change and its event are stored together or not at all.

use std::cell::{Cell, RefCell};
use std::ops::Deref;

use parking_lot::ReentrantMutexGuard;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::Code;
use rusqlite::Connection;

use crate::database::Database;
use crate::reserve::Reserve;

/// The connection, and the other state under the database's lock. The thread that holds the lock can take it
/// again.
pub struct Guarded {
    connection: Connection,
    reserve: RefCell<Reserve>,
    in_transaction: Cell<bool>,
}

/// Whether a transaction may use the last of the reserve on a full disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Ordinary,
    /// It records that something has started or ended, or takes a right away.
    Urgent,
}

impl Deref for Guarded {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Guarded {
    pub(crate) fn new(connection: Connection, reserve: Reserve) -> Self {
        Self { connection, reserve: RefCell::new(reserve), in_transaction: Cell::new(false) }
    }

    /// For after a checkpoint that has cut the log to nothing, and so freed its space.
    pub(crate) fn allocate_emptied_log(&self) {
        self.reserve.borrow_mut().allocate_usual_log();
    }

    fn run(&self, statement: &str) -> Result<()> {
        Ok(self.connection.prepare_cached(statement)?.execute([]).map(drop)?)
    }

    fn pages(&self) -> Result<u64> {
        Ok(self.connection.pragma_query_value(None, "page_count", |row| row.get(0))?)
    }

    fn outermost<T>(&self, urgency: Urgency, change: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.reserve.borrow_mut().make_room() {
            // If it fails, the log goes on growing.
            let _ = self.connection.pragma_update(None, "wal_checkpoint", "PASSIVE");
        }
        let may_grow = urgency == Urgency::Urgent || !self.reserve.borrow().is_low();
        let most_pages = if may_grow { None } else { Some(self.pages()?) };
        self.in_transaction.set(true);
        let result = self.in_savepoint(|| {
            let result = change()?;
            match most_pages {
                Some(most) if self.pages()? > most => {
                    Err(Error::new(Code::NoSpace, "the data directory's disk is full; free some space"))
                }
                _ => Ok(result),
            }
        });
        self.in_transaction.set(false);
        result
    }

    fn in_savepoint<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_outermost = self.connection.is_autocommit();
        self.run("SAVEPOINT change")?;
        let result = change().and_then(|result| self.run("RELEASE change").map(|()| result));
        if result.is_err() {
            // These fail if SQLite has rolled everything back by itself.
            let undo = if is_outermost { "ROLLBACK" } else { "ROLLBACK TO change; RELEASE change" };
            let _ = self.connection.execute_batch(undo);
        }
        result
    }
}

impl Database {
    /// No other thread reads or writes while the guard lives.
    pub fn lock(&self) -> ReentrantMutexGuard<'_, Guarded> {
        self.connection.lock()
    }

    /// Stores all that `change` writes, or none of it. It runs under the database's lock, so it must take
    /// no lock whose holder may be waiting for the database.
    pub fn transaction<T>(&self, urgency: Urgency, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let guarded = self.lock();
        if !guarded.in_transaction.get() {
            return guarded.outermost(urgency, change);
        }
        if guarded.connection.is_autocommit() {
            return Err(Error::internal("database: an error has rolled the transaction back"));
        }
        guarded.in_savepoint(change)
    }

    pub(crate) fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.transaction(Urgency::Ordinary, || change(&self.lock()))
    }

    pub(crate) fn write_urgently<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.transaction(Urgency::Urgent, || change(&self.lock()))
    }

    /// For a file that an urgent verb must write on a full disk.
    pub fn give_up_some_reserve(&self) {
        self.lock().reserve.borrow_mut().give_up_a_step();
    }

    pub fn renew_reserve(&self) {
        self.lock().reserve.borrow_mut().renew();
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.lock().reserve.borrow().bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_undoes_its_own_transaction_and_those_inside_it() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let fail_after = |folder| {
            database.transaction(Urgency::Ordinary, || {
                database.add_garbage(folder)?;
                Err::<(), _>(Error::internal("no"))
            })
        };
        assert!(fail_after("alone").is_err());
        let outer = database.transaction(Urgency::Ordinary, || {
            assert!(fail_after("inner").is_err());
            database.add_garbage("outer")
        });
        outer.unwrap();
        assert_eq!(database.garbage().unwrap(), ["outer"]);
    }

    #[test]
    fn the_last_half_of_the_reserve_is_for_urgent_writes_and_for_those_that_take_no_room() {
        let directory = tempfile::tempdir().unwrap();
        let database = Database::open(directory.path()).unwrap();
        let large = |letter: &str| letter.repeat(100_000);
        (0..8).for_each(|_| database.give_up_some_reserve());
        assert_eq!(database.add_garbage(&large("a")).unwrap_err().code, Code::NoSpace);
        database.transaction(Urgency::Urgent, || database.add_garbage(&large("b"))).unwrap();
        database.forget_garbage(&large("b")).unwrap();

        database.renew_reserve();
        database.add_garbage(&large("c").repeat(3)).unwrap();
    }
}
