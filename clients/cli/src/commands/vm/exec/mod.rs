//! `ramet vm exec` and `ramet vm commands`.

mod session;
mod signals;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args};
use ramet_client::Client;
use ramet_client::websocket::{Received, unexpected_message};
use ramet_machine::guest::CollectedOutput;
use ramet_protocol::agent::frame::{CHUNK_BYTES, Kind};
use ramet_protocol::agent::{Input, Program};
use ramet_protocol::api::{CommandList, Encoding, ExecResult, ExecStream, StartCommand, StreamEvent};
use signal_hook::consts::SIGPIPE;

use self::session::{Attempt, Session};
use crate::daemon::connect;
use crate::options::values::{parse_timeout, parse_variable, parse_wait};
use crate::output::{self, Output, or_dash, table, tty};

/// The exit status when Ramet fails, as opposed to the command.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_WRITE: &str = "cannot write the output";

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

pub fn run(options: Options, output: Output) -> ExitCode {
    let result = exec(options, output);
    tty::restore();
    ExitCode::from(result.unwrap_or_else(|error| {
        output::report(&error);
        OWN_FAILURE
    }))
}

fn exec(options: Options, output: Output) -> Result<u8> {
    let client = connect::from_env()?;
    if options.detach {
        return start(&client, options, output).map(|()| 0);
    }
    let interactive = options.interactive;
    let attaching = options.attach.is_some();
    let has_retries = options.retries.is_some_and(|retries| retries > 0);
    let is_guarded = options.rollback_on_failure || has_retries;
    let (mut receiver, sender) = match &options.attach {
        Some(id) => client.attach_command(&options.vm, id)?,
        None => client.open_exec(&options.vm)?,
    };
    let session = Arc::new(Session {
        client,
        vm: options.vm.clone(),
        sender: sender.into(),
        started: Default::default(),
        attempt: Attempt::First.into(),
        has_retries,
        hangs_up: options.session,
    });
    signals::pass_on(Arc::clone(&session))?;
    if !attaching {
        session.send(|sender| sender.message(&options.into_request())).context("cannot send the command")?;
    }
    let Received::Event(StreamEvent::Started(started)) = receiver.receive()? else {
        return Err(unexpected_message());
    };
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
    let mut collected = CollectedOutput::default();
    let mut tries = 1;
    let mut rolled_back_to = None;
    let mut follow = || loop {
        match receiver.receive()? {
            Received::Data(kind, bytes) if output.json => collected.push(kind, &bytes),
            Received::Data(Kind::ErrorData, bytes) => io::stderr().write_all(&bytes).context(CANNOT_WRITE)?,
            Received::Data(_, bytes) => stdout.write_all(&bytes).context(CANNOT_WRITE)?,
            Received::Event(StreamEvent::Exited(exited)) => return Ok(exited),
            Received::Event(StreamEvent::Retrying { exit_code, delay_ms }) => {
                *session.attempt() = Attempt::BackingOff;
                let delay = humantime::format_duration(Duration::from_millis(delay_ms));
                output::notice(format_args!(
                    "try {tries} ended with status {exit_code}; the next is in {delay}"
                ));
            }
            Received::Event(StreamEvent::Started(again)) => {
                *session.attempt() = Attempt::Retry(again);
                collected = CollectedOutput::default();
                tries += 1;
            }
            Received::Event(StreamEvent::RolledBack { snapshot_id }) => rolled_back_to = Some(snapshot_id),
            Received::Event(_) => return Err(unexpected_message()),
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
        // A closed output sends SIGPIPE, as in a local pipeline, but not to a command that was only attached to.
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
    let vm = options.vm.clone();
    let ExecStream { command, user, workdir, env, timeout_ms, stdin, .. } = options.into_request();
    let started =
        client.start_command(&vm, &StartCommand { command, user, workdir, env, timeout_ms, stdin })?;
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

pub fn list(client: &Client, vm: &str, output: Output) -> Result<()> {
    let CommandList { commands } = client.list_commands(vm)?;
    output.result(&commands, || {
        let rows = commands.iter().map(|command| {
            let status =
                command.exit_code.map_or_else(|| "running".to_owned(), |code| format!("exited {code}"));
            [command.id.clone(), or_dash(command.pid), status, command.command.clone()]
        });
        table([["ID", "PID", "STATE", "COMMAND"].map(String::from)].into_iter().chain(rows))
    })
}
