//! `ramet-guest spend` and `ramet-guest budget`.

use std::path::Path;
use std::{fs, io};

use ramet_protocol::agent::{Answer, BUDGET_NOTICE, Call};
use ramet_protocol::api::Budget;

use crate::call_client::{CallClient, out_of_turn};
use crate::wake_requests::await_file;
use crate::{RUN_DIRECTORY, cannot, invalid};

pub fn spend(caller: &CallClient, amount: &str, note: &[&str]) -> io::Result<()> {
    let note = (!note.is_empty()).then(|| note.join(" "));
    match caller.call(&Call::Spend { amount: amount.parse().map_err(invalid)?, note }, None)? {
        // `Copied` means that this guest is a copy, and its original has reported the cost.
        Answer::Done | Answer::Copied { .. } => Ok(()),
        other => Err(out_of_turn(&other)),
    }
}

pub fn read(caller: &CallClient) -> io::Result<Budget> {
    loop {
        match caller.call(&Call::Budget, None)? {
            Answer::Budget { budget } => return Ok(*budget),
            Answer::Copied { .. } => {}
            Answer::NoDaemon => return Err(io::Error::other("no daemon runs")),
            other => return Err(out_of_turn(&other)),
        }
    }
}

pub fn describe(budget: &Budget) -> String {
    let lines: Vec<_> = budget.lines().iter().map(|(name, text)| format!("{name:12}{text}")).collect();
    if lines.is_empty() { "this VM has no budget".to_owned() } else { lines.join("\n") }
}

/// Returns the warning, once there is one.
pub fn await_warning(caller: &CallClient) -> io::Result<Vec<u8>> {
    let path = Path::new(RUN_DIRECTORY).join("notices").join(BUDGET_NOTICE);
    loop {
        // A guest that has just resumed still has the warning that it was suspended with.
        caller.call(&Call::Budget, None)?;
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => await_file(&path, true)?,
            text => return text.map_err(cannot("read the warning")),
        }
        // The grace period may be too short for another call.
        if let Ok(text) = fs::read(&path) {
            return Ok(text);
        }
    }
}
