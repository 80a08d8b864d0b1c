//! Hands the guest to the image's systemd, with the agent as one of its units.

pub mod services;
mod units;

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use ramet_protocol::agent::{Program, SYSTEMD_MARK_FILE};
use rustix::fs::{Access, access};

use crate::cannot;
use crate::process::send_signal;

/// The cgroup that systemd delegates to the agent.
pub const AGENT_CGROUP: &str = "system.slice/ramet-agent.service";
/// Exists until systemd has finished booting.
pub const STARTING_FILE: &str = "/run/ramet/starting";

pub fn find() -> Option<&'static str> {
    let programs = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];
    programs.into_iter().find(|program| access(*program, Access::EXEC_OK).is_ok())
}

pub fn is_init() -> bool {
    Path::new(SYSTEMD_MARK_FILE).exists()
}

/// Returns only if systemd cannot be run.
pub fn boot(program: &str) -> io::Error {
    let marks = [SYSTEMD_MARK_FILE, STARTING_FILE];
    let error = match units::install().and_then(|()| marks.iter().try_for_each(|mark| fs::write(mark, ""))) {
        // On any other terminal, systemd asks for its size and waits for the answer.
        Ok(()) => Command::new(program).env("TERM", "dumb").exec(),
        Err(error) => error,
    };
    marks.iter().for_each(|mark| _ = fs::remove_file(mark));
    // Programs take this directory to mean that systemd runs.
    let _ = fs::remove_dir_all(units::DIRECTORY);
    cannot(format_args!("start {program}, so the guest runs without it"))(error)
}

/// An image that is made to run systemd in a container names it as its entry point.
pub fn is_started_by(command: &Program) -> bool {
    let program = match command {
        Program::Argv(argv) => argv.first().map(String::as_str),
        Program::Shell(script) => script.split_whitespace().find(|word| *word != "exec"),
    };
    let name = program.and_then(|program| Path::new(program).file_name());
    name.is_some_and(|name| name == "init" || name == "systemd") && is_init()
}

/// This signal starts `poweroff.target` (see systemd(1)), and needs neither D-Bus nor a new process.
pub fn request_power_off() -> io::Result<()> {
    send_signal(1, libc::SIGRTMIN() + 4)
}
