//! The command line of `ramet-vmm`.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use ramet_vmm::launcher::{self, Options};
use ramet_vmm::runner;

const USAGE: &str = "\
Runs one VM.

Usage: ramet-vmm [--socket PATH] [--config FILE] [--dir DIR] [--pool DIR] [--cgroup DIR] [--spare]
                 [--standby SNAPSHOT]

  --socket PATH  serve the HTTP API on this Unix socket, and vsock on PATH.vsock
  --config FILE  boot at once, with the console on the terminal; FILE is the JSON of POST /boot
  --dir DIR      keep the VM's disk and saved memory here (default: a temporary directory)
  --pool DIR     share written layers with other VMs through this directory
  --cgroup DIR   limit the VM, and each of its forks, in a new cgroup inside this one
  --spare        get ready in a session of its own, and then read the socket and the directory
                 from standard input, as one line: {\"socket\": PATH, \"dir\": DIR}
  --standby SNAPSHOT
                 with --spare: meanwhile, get ready in --dir to restore this snapshot

One of --socket, --config and --spare is needed.";

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let result = match arguments.first().and_then(|first| first.to_str()) {
        Some("-h" | "--help") => return print(USAGE),
        Some("-V" | "--version") => return print(concat!("ramet-vmm ", env!("CARGO_PKG_VERSION"))),
        Some(runner::FLAG) => runner::run(),
        _ => match parse(arguments) {
            Ok(options) => launcher::run(options),
            Err(problem) => {
                launcher::warn(format_args!("{problem}; see ramet-vmm --help"));
                return ExitCode::from(2);
            }
        },
    };
    result.map_or_else(
        |error| {
            launcher::warn(error);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn print(text: &str) -> ExitCode {
    writeln!(std::io::stdout(), "{text}").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// By hand, as a parser library's start-up would be paid twice for every VM.
fn parse(arguments: Vec<OsString>) -> Result<Options, String> {
    let mut options = Options::default();
    let mut arguments = arguments.into_iter();
    while let Some(flag) = arguments.next() {
        let slot = match flag.to_str() {
            Some("--socket") => &mut options.socket,
            Some("--config") => &mut options.config,
            Some("--dir") => &mut options.dir,
            Some("--pool") => &mut options.pool,
            Some("--cgroup") => &mut options.cgroup,
            Some("--standby") => &mut options.standby,
            Some("--spare") => {
                options.spare = true;
                continue;
            }
            Some(launcher::CHILD_FLAG) => {
                options.child = true;
                continue;
            }
            _ => return Err(format!("unknown argument {flag:?}")),
        };
        *slot = Some(arguments.next().ok_or_else(|| format!("{} needs a path", flag.display()))?.into());
    }
    let is_placed = options.socket.is_some() || options.config.is_some();
    match options.spare || options.child {
        true if is_placed => Err("--spare takes no --socket or --config".to_owned()),
        true if options.dir.is_some() != options.standby.is_some() => {
            Err("--spare takes both --standby and --dir, or neither".to_owned())
        }
        false if options.standby.is_some() => Err("--standby needs --spare".to_owned()),
        false if !is_placed => Err("give --socket or --config".to_owned()),
        _ => Ok(options),
    }
}
