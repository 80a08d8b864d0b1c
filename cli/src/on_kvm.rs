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
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(OnKvm { write, mut command }: OnKvm) -> ExitCode {
    let command =
        Command { program: command.remove(0), args: command, writable: write, throttled_disk: None };
    ExitCode::from(command.run_on_kvm().unwrap_or_else(|error| {
        output::notice(error);
        HOST_FAILED
    }))
}
