//! Hands the guest to the image's systemd, with the agent as one of its units.

mod units;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use ramet_protocol::agent::{Program, SYSTEMD_MARK_FILE};
use rustix::fs::{Access, access};

use crate::process::{end_commands, send_signal};
use crate::server::stop_entrypoint;
use crate::{RUN_DIRECTORY, cannot, listen};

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

/// The program of `ramet-agent.service`.
pub fn serve() -> io::Result<()> {
    let listener = listen::inherited_or_vsock()?;
    if let Ok(console) = File::options().write(true).custom_flags(libc::O_NOCTTY).open("/dev/console") {
        rustix::stdio::dup2_stderr(console)?;
    }
    crate::serve(listener)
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
