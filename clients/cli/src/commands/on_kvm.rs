//! `ramet on-kvm`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use ramet_emulator::Command;

use crate::output;

/// Apart from the statuses that a command is likely to have.
const HOST_FAILED: u8 = 125;

#[derive(Args)]
pub struct OnKvm {
    /// A directory that the command may change from an emulated host; may be repeated
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// Use an emulated host even if guests run natively
    #[arg(long)]
    emulate: bool,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(OnKvm { write, emulate, mut command }: OnKvm) -> ExitCode {
    let command =
        Command { program: command.remove(0), args: command, writable: write, throttled_disk: None };
    let status = if emulate { command.run_emulated() } else { command.run_on_kvm() };
    ExitCode::from(status.unwrap_or_else(|error| {
        output::notice(error);
        HOST_FAILED
    }))
}
