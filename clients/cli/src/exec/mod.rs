//! `ramet vm exec` and `ramet vm commands`.

mod signals;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args};
use ramet_control::agent::CollectedOutput;
use ramet_protocol::agent::frame::{CHUNK_BYTES, Kind};
use ramet_protocol::agent::{Input, Program, Started};
use ramet_protocol::api::{
    CommandList, Empty, Encoding, ExecResult, ExecStream, SignalCommand, StartCommand, StartedCommand,
    StreamEvent,
};
use signal_hook::consts::SIGPIPE;

use crate::client::{Client, escape};
use crate::output::{self, Output, or_dash, table};
use crate::stream::{self, Received, Sender, out_of_turn};
use crate::tty;
use crate::vm::parse_variable;

/// The exit status when Ramet fails, as opposed to the command.
pub const OWN_FAILURE: u8 = 125;
const UNWRITTEN: &str = "cannot write the output";

#[derive(Args, Default)]
#[command(group = ArgGroup::new("what").required(true).args(["script", "argv", "attach"]))]
#[command(override_usage = "ramet vm exec VM [OPTIONS] 'SHELL COMMAND' | -- PROGRAM [ARG]... | --attach ID")]
pub struct Options {
    /// The VM's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    vm: String,
    /// A command for the guest's shell, as one argument
    #[arg(value_name = "SHELL COMMAND")]
    script: Option<String>,
    /// A program and its arguments, which no shell reads
    #[arg(last = true, value_name = "PROGRAM")]
    argv: Vec<String>,
    /// Follow a command that was started before; `ramet vm commands` lists them
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    #[arg(conflicts_with_all = ["user", "workdir", "env", "timeout", "tty"])]
    attach: Option<String>,
    /// USER[:GROUP], by name or number [default: the VM's user, or root]
    #[arg(long, short)]
    user: Option<String>,
    /// [default: the VM's working directory, or the user's home]
    #[arg(long, short, value_name = "DIR")]
    workdir: Option<String>,
    /// A variable for the command; may be repeated
    #[arg(long, short, value_name = "K=V", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Kill the command and its descendants after this long, with status 124
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<u64>,
    /// Pass standard input on
    #[arg(long, short)]
    interactive: bool,
    /// Run the command on a terminal
    #[arg(long, short)]
    tty: bool,
    /// Print the command's id and do not wait for it; --attach follows it later
    #[arg(long, short, conflicts_with_all = ["attach", "tty"])]
    detach: bool,
    /// Take a checkpoint first, and put the whole VM back to it if the command fails
    #[arg(long, conflicts_with_all = ["attach", "detach"])]
    rollback_on_failure: bool,
    /// After a failure, go back to that checkpoint and try again, up to N times
    #[arg(long, value_name = "N", conflicts_with_all = ["attach", "detach", "interactive"])]
    retries: Option<u32>,
    /// The wait before the first retry, which then doubles [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = parse_wait, requires = "retries")]
    backoff: Option<u64>,
    #[arg(skip)]
    session: bool,
}

/// Returns milliseconds.
fn parse_wait(text: &str) -> Result<u64, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.and_then(|duration| duration.as_millis().try_into().ok()).ok_or("write a number of seconds")
}

pub fn parse_timeout(text: &str) -> Result<u64, &'static str> {
    parse_wait(text)
        .ok()
        .filter(|milliseconds| *milliseconds > 0)
        .ok_or("write a number of seconds above zero")
}

impl Options {
    /// For `ramet vm ssh`.
    pub fn session(vm: String, script: String, user: Option<String>, tty: bool) -> Self {
        Self { vm, script: Some(script), user, tty, interactive: true, session: true, ..Self::default() }
    }

    fn into_request(self) -> ExecStream {
        let term = env::var("TERM").ok().filter(|_| self.tty).map(|term| ("TERM".to_owned(), term));
        ExecStream {
            command: self.script.map_or(Program::Argv(self.argv), Program::Shell),
            user: self.user,
            workdir: self.workdir,
            env: term.into_iter().chain(self.env).collect(),
            timeout_ms: self.timeout,
            stdin: self.interactive,
            session: self.session,
            rollback_on_failure: self.rollback_on_failure,
            retries: self.retries,
            backoff_ms: self.backoff.filter(|_| self.retries != Some(0)),
            tty: self.tty.then(|| tty::size().unwrap_or(tty::DEFAULT_SIZE)),
        }
    }
}

/// What the threads that serve one command share.
struct Session {
    client: Client,
    vm: String,
    sender: Mutex<Sender>,
    started: OnceLock<Started>,
    /// Of a command that has retries, once it has failed: the try that runs now, if one does.
    retry: Mutex<Option<Option<Started>>>,
    has_retries: bool,
    /// The command does not outlast this process.
    hangs_up: bool,
}

impl Session {
    fn send<T>(&self, action: impl FnOnce(&mut Sender) -> T) -> T {
        action(&mut self.sender.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Waits for the command to start, and does nothing if it has no terminal.
    fn send_size(&self) {
        if self.started.wait().tty {
            // A lost connection is reported by the receiver.
            self.send(|sender| tty::size().map(|size| sender.message(&Input::Resize(size))));
        }
    }

    fn retry(&self) -> MutexGuard<'_, Option<Option<Started>>> {
        self.retry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the command to start. Nothing between two tries.
    fn running(&self) -> Option<Started> {
        let first = self.started.wait();
        self.retry().clone().unwrap_or_else(|| Some(first.clone()))
    }

    /// A command that its user interrupts is not tried again.
    fn signal(&self, signal: i32) {
        let running = self.running();
        if self.has_retries {
            // A lost connection is reported by the receiver.
            let _ = self.send(|sender| sender.message(&Input::End));
        }
        let Some(Started { id, .. }) = running else { return };
        let route = format!("/v1/vms/{}/commands/{}/signal", escape(&self.vm), escape(&id));
        if let Err(error) = self.client.post::<Empty>(&route, &SignalCommand { signal }) {
            output::report(&error);
        }
    }
}

pub fn run(options: Options, output: Output) -> ExitCode {
    let result = exec(options, output);
    tty::restore();
    ExitCode::from(result.unwrap_or_else(|error| {
        output::report(&error);
        OWN_FAILURE
    }))
}

fn exec(options: Options, output: Output) -> Result<u8> {
    let client = Client::from_env()?;
    if options.detach {
        return start(&client, options, output).map(|()| 0);
    }
    let (vm, interactive) = (options.vm.clone(), options.interactive);
    let route =
        options.attach.as_deref().map_or("exec".into(), |id| format!("commands/{}/attach", escape(id)));
    let (mut receiver, sender) = stream::open(&client, &format!("/v1/vms/{}/{route}", escape(&vm)))?;
    let session = Arc::new(Session {
        client,
        vm,
        sender: sender.into(),
        started: OnceLock::new(),
        retry: Mutex::default(),
        has_retries: options.retries.is_some_and(|retries| retries > 0),
        hangs_up: options.session,
    });
    signals::pass_on(Arc::clone(&session))?;
    let (attaching, is_guarded) =
        (options.attach.is_some(), options.rollback_on_failure || session.has_retries);
    if !attaching {
        session.send(|sender| sender.message(&options.into_request())).context("cannot send the command")?;
    }
    let Received::Event(StreamEvent::Started(started)) = receiver.next()? else { return Err(out_of_turn()) };
    let started = session.started.get_or_init(|| started);

    if started.dropped_bytes > 0 {
        output::notice(format_args!("the first {} bytes of the output were not kept", started.dropped_bytes));
    }
    if started.tty && attaching {
        session.send_size();
    }
    if started.tty && interactive {
        tty::make_raw();
    }
    if interactive {
        let session = Arc::clone(&session);
        thread::spawn(move || pass_input(&session));
    }

    // Unbuffered, so that the two streams keep their order and a prompt shows at once.
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut collected, mut tries, mut rolled_back_to) = (CollectedOutput::default(), 1, None);
    let mut follow = || loop {
        match receiver.next()? {
            Received::Data(kind, bytes) if output.json => collected.push(kind, &bytes),
            Received::Data(Kind::ErrorData, bytes) => io::stderr().write_all(&bytes).context(UNWRITTEN)?,
            Received::Data(_, bytes) => stdout.write_all(&bytes).context(UNWRITTEN)?,
            Received::Event(StreamEvent::Exited(exited)) => return Ok(exited),
            Received::Event(StreamEvent::Retrying { exit_code, delay_ms }) => {
                *session.retry() = Some(None);
                let delay = humantime::format_duration(Duration::from_millis(delay_ms));
                output::notice(format_args!(
                    "try {tries} ended with status {exit_code}; the next is in {delay}"
                ));
            }
            Received::Event(StreamEvent::Started(again)) => {
                *session.retry() = Some(Some(again));
                (collected, tries) = (CollectedOutput::default(), tries + 1);
            }
            Received::Event(StreamEvent::RolledBack { snapshot_id }) => rolled_back_to = Some(snapshot_id),
            Received::Event(_) => return Err(out_of_turn()),
        }
    };
    let followed = follow();
    let started = &session.running().unwrap_or_else(|| started.clone());
    tty::restore();
    match followed {
        Ok(exited) => {
            if exited.timed_out && !output.json {
                output::notice("the command timed out, and was killed");
            }
            if let Some(checkpoint) = rolled_back_to.as_ref().filter(|_| !output.json) {
                output::notice(format_args!("the command failed, so the VM went back to {checkpoint}"));
            }
            let result = collected.into_result(started.clone(), exited, Encoding::Utf8);
            output.result(
                &ExecResult { tries: is_guarded.then_some(tries), rolled_back_to, ..result },
                String::new,
            )?;
            Ok(exited.exit_code.try_into().unwrap_or(OWN_FAILURE))
        }
        // As in a local pipeline. Someone who only looked in on a command does not end it.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            if !attaching {
                session.signal(SIGPIPE);
            }
            Ok(128 + SIGPIPE as u8)
        }
        Err(error) if session.hangs_up => Err(error),
        Err(error) => Err(anyhow!("{error:#} (command {})", started.id)),
    }
}

fn start(client: &Client, options: Options, output: Output) -> Result<()> {
    let route = format!("/v1/vms/{}/commands", escape(&options.vm));
    let ExecStream { command, user, workdir, env, timeout_ms, stdin, .. } = options.into_request();
    let started: StartedCommand =
        client.post(&route, &StartCommand { command, user, workdir, env, timeout_ms, stdin })?;
    output.result(&started, || ramet_protocol::text::escape(&started.id) + "\n")
}

/// A failure to send is left for the receiver to report, which knows its cause.
fn pass_input(session: &Session) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        match io::stdin().read(&mut buffer) {
            Ok(0) => break,
            Ok(count) => session.send(|sender| sender.write_all(&buffer[..count]))?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => {
                output::notice(format_args!("cannot read the input: {error}"));
                break;
            }
        }
    }
    session.send(|sender| sender.message(&Input::End))
}

pub fn list(client: &Client, route: &str, output: Output) -> Result<()> {
    let CommandList { commands } = client.get(route)?;
    output.result(&commands, || {
        let rows = commands.iter().map(|command| {
            let status =
                command.exit_code.map_or_else(|| "running".to_owned(), |code| format!("exited {code}"));
            [command.id.clone(), or_dash(command.pid), status, command.command.clone()]
        });
        table([["ID", "PID", "STATE", "COMMAND"].map(String::from)].into_iter().chain(rows))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_timeout_is_a_positive_number_of_seconds() {
        assert_eq!(super::parse_timeout("1.5"), Ok(1500));
        for text in ["0", "-1", "nan", "inf", "1e30", "2s", ""] {
            assert!(super::parse_timeout(text).is_err(), "{text}");
        }
    }
}
