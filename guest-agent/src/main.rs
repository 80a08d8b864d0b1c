//! `ramet-guest`: the first process of a guest, the agent that the host talks to, and the command
//! with which the guest's programs talk to the host.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command, ExitCode};
use std::{env, fs, io, thread};

use ramet_guest::call_client::CallClient;
use ramet_guest::generation::Status;
use ramet_guest::process::LEAD_SESSION;
use ramet_guest::wake_requests::{self, RequestDirectory, WakeRequest};
use ramet_guest::{RUN_DIRECTORY, budget, cannot, identity, init, lent, load, log, sftp, systemd};
use ramet_protocol::agent::TIMED_OUT_STATUS;

const USAGE: &str = "\
usage: ramet-guest id                      print this VM's id, which is new in each fork
       ramet-guest ready                   give the ready signal
       ramet-guest await-ready [--signal]  wait for the end of the boot, and then for that signal
       ramet-guest keep-awake DURATION     do not count as idle for that long; 0 ends it
       ramet-guest keep-awake -- COMMAND   the same, while COMMAND runs
       ramet-guest keep-awake              the same, until this process is ended
       ramet-guest wake-at TIME|+DURATION  resume then, if suspended; `never` cancels it
       ramet-guest checkpoint [LABEL]      save the VM; print the snapshot's id, or `restored` or `forked`
       ramet-guest generation              print a token that is new after each boot, fork and restore
       ramet-guest status [--json]         print the id, that token, and how and when it began
       ramet-guest progress [--percent N] [MESSAGE...]
                                           tell the host how far the work is
       ramet-guest wait NAME [--timeout DURATION]
                                           sleep until `ramet vm signal`, and print its data; 124 at the timeout
       ramet-guest spend AMOUNT [NOTE...]  add to the cost in this VM's budget
       ramet-guest budget [--json]         print that budget's limits and use
       ramet-guest budget --wait           wait until one is used up, and print the warning

A DURATION is like 90s, 10m or 2h30m. A TIME is like 2030-01-31T09:00:00Z, or Unix seconds.";

fn main() -> ExitCode {
    ramet_protocol::resolver::use_built_in_sources();
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let words: Vec<_> = arguments.iter().map(|argument| argument.to_string_lossy()).collect();
    let requests = RequestDirectory::within(RUN_DIRECTORY);
    let caller = CallClient::within(RUN_DIRECTORY);
    let request = |kind, time| requests.set(kind, time).map_err(cannot("leave the wish"));
    let result = match words.iter().map(AsRef::as_ref).collect::<Vec<&str>>()[..] {
        ["lent", _, ..] => Err(lent::run(arguments[1].as_ref(), &arguments[2..])),
        ["help" | "-h" | "--help"] | [_, "-h" | "--help"] => print(format!("{USAGE}\n").as_bytes()),
        ["id"] => {
            fs::read(identity::VM_ID_FILE).map_err(cannot("read the VM's id")).and_then(|id| print(&id))
        }
        ["ready"] => requests.signal_ready().map_err(cannot("give the ready signal")),
        ["await-ready"] => await_boot(),
        ["await-ready", "--signal"] => {
            await_boot().and_then(|()| requests.await_signal().map_err(cannot("wait for the ready signal")))
        }
        ["keep-awake"] => keep_awake(&requests, &[]),
        ["keep-awake", "--", _, ..] => keep_awake(&requests, &arguments[2..]),
        ["keep-awake", duration] => {
            wake_requests::after(duration).and_then(|end| request(WakeRequest::AwakeUntil, end))
        }
        ["wake-at", time] => {
            wake_requests::wake_time(time).and_then(|time| request(WakeRequest::WakeAt, time))
        }
        ["checkpoint"] => checkpoint(&caller, None),
        ["checkpoint", label] if !label.starts_with('-') => checkpoint(&caller, Some(label)),
        ["generation"] => caller.status().and_then(|status| print_line(status.generation)),
        ["status"] => caller.status().and_then(|Status { vm_id, generation, origin, since, .. }| {
            print_line(format!(
                "id          {vm_id}\ngeneration  {generation}\norigin      {origin}\nsince       {since}"
            ))
        }),
        ["status", "--json"] => {
            caller.status().and_then(|status| print_line(serde_json::to_string(&status)?))
        }
        ["progress", ref words @ ..] => caller.progress(words).map_err(cannot("report progress")),
        ["wait", name] => wait(&caller, name, None),
        ["wait", name, "--timeout", timeout] | ["wait", "--timeout", timeout, name] => {
            wait(&caller, name, Some(timeout))
        }
        ["wait", name, option] if option.starts_with("--timeout=") => {
            wait(&caller, name, option.strip_prefix("--timeout="))
        }
        ["spend", amount, ref note @ ..] => {
            budget::spend(&caller, amount, note).map_err(cannot("report spending"))
        }
        ["budget"] => budget::read(&caller).and_then(|read| print_line(budget::describe(&read))),
        ["budget", "--json"] => {
            budget::read(&caller).and_then(|read| print_line(serde_json::to_string(&read)?))
        }
        ["budget", "--wait"] => budget::await_warning(&caller).and_then(|warning| print(&warning)),
        ["load", ref order @ ..] => load::run(&order.join(" ")),
        ["sftp"] => sftp::serve(io::stdin().lock(), rustix::stdio::stdout()),
        [LEAD_SESSION] => loop {
            thread::park();
        },
        ["agent"] => systemd::services::serve(),
        ["note-end-of-boot"] => systemd::services::note_end_of_boot(),
        ["wind-down"] if systemd::is_init() => systemd::services::wind_down(),
        // The kernel hands its first process whatever arguments it does not know itself.
        _ if process::id() == 1 => init::run(),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    result.map_err(log).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn print(text: &[u8]) -> io::Result<()> {
    io::Write::write_all(&mut io::stdout(), text)
}

fn print_line(text: String) -> io::Result<()> {
    print((text + "\n").as_bytes())
}

fn checkpoint(caller: &CallClient, label: Option<&str>) -> io::Result<()> {
    caller.checkpoint(label).and_then(print_line)
}

fn wait(caller: &CallClient, name: &str, timeout: Option<&str>) -> io::Result<()> {
    match caller.wait(name, timeout).map_err(cannot("wait"))? {
        Some(data) => print(data.as_bytes()).and_then(|()| io::Write::flush(&mut io::stdout())),
        None => {
            log(format_args!("the signal {name} did not come in time"));
            process::exit(TIMED_OUT_STATUS)
        }
    }
}

fn await_boot() -> io::Result<()> {
    wake_requests::await_file(systemd::STARTING_FILE.as_ref(), false).map_err(cannot("wait for the boot"))
}

/// Ends with the command's status, as a shell would report it.
fn keep_awake(requests: &RequestDirectory, command: &[OsString]) -> io::Result<()> {
    let _held = requests.hold_awake().map_err(cannot("keep the VM awake"))?;
    let Some((program, arguments)) = command.split_first() else {
        loop {
            thread::park();
        }
    };
    process::exit(match Command::new(program).args(arguments).status() {
        Ok(status) => status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()),
        Err(error) => {
            log(format_args!("cannot run {program:?}: {error}"));
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        }
    })
}
