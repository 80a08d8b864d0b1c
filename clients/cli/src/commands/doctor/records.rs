//! Whether the database is sound, and knows every folder.

use anyhow::Result;
use ramet_base::home::Home;
use ramet_protocol::api::Unrecorded;

use super::report::{Check, Status};
use crate::daemon::connect;

pub fn examine(home: &Home) -> Check {
    let name = "records";
    let fix = "run ramet recover";
    match list(home) {
        Ok(Some(folders)) => match ramet_engine::summarize_unrecorded(&folders) {
            Some(folders) => Check::failed(name, Status::Warning, format!("none for {folders}"), fix),
            None => Check::passed(name, "one for each VM's and snapshot's folder"),
        },
        Ok(None) => Check::passed(name, "unknown, since no daemon answers; it checks them as it starts"),
        Err(error) => Check::failed(name, Status::Error, format!("cannot use the database: {error}"), fix),
    }
}

/// Returns `None` if only a daemon could tell, and none answers.
fn list(home: &Home) -> Result<Option<Vec<Unrecorded>>> {
    if !home.path().join("vms").exists() && !ramet_emulator::has_disk(home.path()) {
        return Ok(Some(Vec::new()));
    }
    match home.lock() {
        Ok(Some(_lock)) if !ramet_emulator::has_disk(home.path()) => {
            Ok(Some(ramet_engine::list_unrecorded_folders(home)?))
        }
        Ok(None) => Ok(connect::without_autostart(home).status().ok().map(|status| status.unrecorded)),
        _ => Ok(None),
    }
}
