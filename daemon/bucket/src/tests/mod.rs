//! The S3 client against mock services on loopback.

mod mock;
mod roles;
mod services;

use crate::{Holder, Lease, Result};

fn lease(epoch: u64) -> Lease {
    let holder = Holder { id: "one".into(), name: "one".into() };
    Lease { holder, epoch, released: false, deleted: false, name: None, saved: None }
}

/// Returns the message.
#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) -> String {
    let message = result.err().unwrap_or_else(|| panic!("it should fail with {words:?}")).to_string();
    assert!(message.contains(words), "{message}");
    message
}
