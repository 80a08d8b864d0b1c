//! `ramet-guest`: the first process of a guest, and the agent that the host talks to.

use std::ffi::OsStr;
use std::process::ExitCode;
use std::{env, fs, io};

use ramet_guest::{identity, init, listen, load};

const USAGE: &str = "\
usage: ramet-guest id       print this VM's id, which is new in each fork
       ramet-guest agent    serve the host, under another init";

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let result = match arguments.as_slice() {
        [verb] if verb == "id" => print_id(),
        [verb] if verb == "agent" => listen::vsock().and_then(ramet_guest::serve),
        [verb, order @ ..] if verb == "load" => load::run(&order.join(OsStr::new(" ")).to_string_lossy()),
        // The kernel hands its first process whatever arguments it does not know itself.
        _ if std::process::id() == 1 => init::run(),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    result.map_or_else(
        |error| {
            ramet_guest::log(error);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn print_id() -> io::Result<()> {
    let id = fs::read(identity::VM_ID_FILE).map_err(ramet_guest::cannot("read the VM's id"))?;
    io::Write::write_all(&mut io::stdout(), &id)
}
