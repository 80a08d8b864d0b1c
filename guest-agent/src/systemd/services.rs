//! The programs that Ramet's units run.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use super::STARTING_FILE;
use crate::process::end_commands;
use crate::server::stop_entrypoint;
use crate::{RUN_DIRECTORY, cannot, listen};

/// The program of `ramet-agent.service`.
pub fn serve() -> io::Result<()> {
    let listener = listen::inherited_or_vsock()?;
    if let Ok(console) = File::options().write(true).custom_flags(libc::O_NOCTTY).open("/dev/console") {
        rustix::stdio::dup2_stderr(console)?;
    }
    crate::agent::serve(listener)
}

/// The program of `ramet-booted.service`. Without D-Bus, only root can ask systemd for its state.
pub fn note_end_of_boot() -> io::Result<()> {
    let is_starting = |options: &[&str]| {
        let answer = Command::new("systemctl").arg("is-system-running").args(options).output();
        answer.is_ok_and(|answer| matches!(answer.stdout.trim_ascii(), b"" | b"initializing" | b"starting"))
    };
    // Before version 240, it cannot wait.
    if is_starting(&["--wait"]) {
        while is_starting(&[]) {
            thread::sleep(Duration::from_millis(250));
        }
    }
    fs::remove_file(STARTING_FILE).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    })
}

/// What `ramet-commands.service` does at a shutdown.
pub fn wind_down() -> io::Result<()> {
    stop_entrypoint(RUN_DIRECTORY.as_ref());
    let ended = end_commands().map_err(cannot("end the commands"));
    // A service may yet hold the shutdown up until the host cuts the power.
    rustix::fs::sync();
    ended
}
