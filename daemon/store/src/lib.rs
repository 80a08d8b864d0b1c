//! The record of VMs and snapshots. It holds no path, so a data directory can be moved.
//!
//! A write is quick and survives the daemon's death. It survives a power cut only after
//! [`Database::sync`], which flushes outside the lock: a verb can run it beside other work, and never
//! makes another VM wait for the disk.

mod alarms;
mod attempt;
mod budgets;
mod calls;
mod check;
mod checkpoints;
mod columns;
mod copies;
mod database;
mod deleted;
pub mod events;
pub mod history;
mod identities;
pub mod images;
pub mod leases;
pub mod ledger;
mod lookup;
mod mark;
mod message;
mod migrations;
mod open;
mod page;
mod records;
mod repair;
pub mod replicas;
pub mod requests;
mod reserve;
pub mod revisions;
mod revocations;
mod rows;
#[cfg(any(test, feature = "samples"))]
pub mod samples;
pub mod sandboxes;
pub mod secrets;
mod signals;
mod snapshots;
mod ssh_keys;
#[cfg(test)]
mod tests;
mod tokens;
mod transaction;
mod vms;
pub mod webhooks;

pub use alarms::Alarms;
pub use attempt::Attempt;

pub use copies::RecordCopy;
pub use database::Database;
pub use deleted::{LAYER_RANK, RecordKind, Tombstone, Victim};
pub use message::Message;
pub use page::{Page, Wanted};
pub use records::{CheckpointRecord, Published, Settings, SnapshotRecord, SuspendCause, VmRecord};
pub use repair::{recorded_folders, repair};
pub use tokens::TokenRecord;
pub use transaction::Urgency;
