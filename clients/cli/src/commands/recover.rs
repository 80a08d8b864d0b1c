//! `ramet recover`.

use anyhow::{Result, ensure};
use clap::Args;
use ramet_base::home::Home;
use ramet_protocol::api::Recover;

use crate::daemon::{autostart, connect};
use crate::output::{Output, notice, or_dash, table};

#[derive(Args)]
pub struct Options {
    /// Only these folders, as `ramet status` names them, even if they were deleted
    #[arg(value_name = "FOLDER")]
    folders: Vec<String>,
    /// Remove the named folders for good
    #[arg(long, requires = "folders")]
    discard: bool,
}

pub fn run(Options { folders, discard }: Options, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    if client.remote().is_none() {
        autostart::connect(&Home::from_env()?, &["--repair"])?;
    }
    let request = Recover { folders, discard };
    let recovery = client.recover(&request)?;
    for recovered in &recovery.recovered {
        recovered.notices.iter().for_each(|text| notice(format_args!("{}: {text}", recovered.id)));
    }
    for left in &recovery.unrecorded {
        left.obstacle.iter().for_each(|why| notice(format_args!("{} is left as it is: {why}", left.folder)));
    }
    let rows = recovery.recovered.iter().map(|one| [one.id.clone(), or_dash(one.name.as_ref())]);
    output.result(&recovery, || table(rows))?;
    let has_failed = recovery.unrecorded.iter().any(|left| request.folders.contains(&left.folder));
    ensure!(!has_failed, "not all of the named folders were brought back");
    Ok(())
}
