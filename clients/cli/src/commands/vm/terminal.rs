//! `ramet vm terminal` and `ramet vm terminals`.

use std::io::{self, IsTerminal, Read, Write};
use std::process::{self, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use ramet_client::Client;
use ramet_client::websocket::{self, Message, Sender, unexpected_message};
use ramet_protocol::api::{Joined, SessionList, StreamEvent, TerminalInput};
use ramet_protocol::limits::MAX_KEPT_OUTPUT_BYTES;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use super::exec::OWN_FAILURE;
use crate::output::scrollback::without_queries;
use crate::output::{self, Output, or_dash, table, tty};

/// Ctrl-], as in telnet.
const LEAVE_KEY: u8 = 0x1d;

static INPUT_ENDED: AtomicBool = AtomicBool::new(false);

#[derive(Args)]
pub struct TerminalOwner {
    /// The VM's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    vm: String,
    /// Each user has terminals of their own [default: the VM's user, or root]
    #[arg(long, short)]
    user: Option<String>,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    owner: TerminalOwner,
    /// The terminal's name
    #[arg(default_value = "main", value_parser = NonEmptyStringValueParser::new())]
    name: String,
    /// End the terminal instead
    #[arg(long)]
    close: bool,
}

impl TerminalOwner {
    /// The user, if its name can go in a header.
    fn checked_user(&self) -> Result<Option<&str>> {
        let user = self.user.as_deref();
        ensure!(
            user.is_none_or(|user| user.bytes().all(|b| b.is_ascii_graphic())),
            "--user is not a user's name"
        );
        Ok(user)
    }
}

pub fn list(client: &Client, owner: &TerminalOwner, output: Output) -> Result<()> {
    let SessionList { sessions } = client.list_terminals(&owner.vm, owner.checked_user()?)?;
    let rows = sessions.iter().map(|session| {
        let state = session.exit_code.map_or_else(|| "running".to_owned(), |code| format!("exited {code}"));
        let command = or_dash(session.exec.as_ref());
        [session.session_id.clone(), state, session.attached_count.to_string(), command]
    });
    let head = ["NAME", "STATE", "CLIENTS", "COMMAND"].map(String::from);
    output.result(&sessions, || table([head].into_iter().chain(rows)))
}

pub fn run(client: &Client, options: &Options, output: Output) -> Result<ExitCode> {
    if options.close {
        let closed =
            client.close_terminal(&options.owner.vm, options.owner.checked_user()?, &options.name)?;
        return output.result(&closed, String::new).map(|()| ExitCode::SUCCESS);
    }
    let result = join(client, options);
    tty::restore();
    Ok(ExitCode::from(result.inspect_err(output::report).unwrap_or(OWN_FAILURE)))
}

fn join(client: &Client, Options { owner, name, .. }: &Options) -> Result<u8> {
    let (mut receiver, sender) = client.open_terminal(&owner.vm, owner.user.as_deref(), name, tty::size())?;
    let Message::Text(first) = receiver.message()? else { return Err(unexpected_message()) };
    let Ok(Joined { scrollback_bytes, .. }) = serde_json::from_str(&first) else {
        return websocket::event(&first).and_then(|_| Err(unexpected_message()));
    };
    let mut scrollback = Vec::new();
    while (scrollback.len() as u64) < scrollback_bytes.min(MAX_KEPT_OUTPUT_BYTES as u64) {
        match receiver.message()? {
            Message::Text(text) => return websocket::event(&text).and_then(|_| Err(unexpected_message())),
            output => scrollback.extend(output.into_data()),
        }
    }
    show(&without_queries(&scrollback))?;
    if io::stdin().is_terminal() {
        output::notice(format_args!("this is the terminal {name}; Ctrl-] leaves it running"));
    }
    let mut signals = Signals::new([SIGWINCH, SIGINT, SIGTERM, SIGHUP])?;
    let sender = Arc::new(Mutex::new(sender));
    tty::make_raw();
    let keys = Arc::clone(&sender);
    thread::Builder::new().spawn(move || pass_keys(&keys))?;
    thread::Builder::new().spawn(move || {
        for signal in &mut signals {
            if signal != SIGWINCH {
                leave(128 + signal);
            }
            // It may wait for the guest, and leaving must stay possible.
            let sender = Arc::clone(&sender);
            thread::spawn(move || {
                tty::size().map(|size| lock(&sender).message(&TerminalInput::Resize(size)))
            });
        }
    })?;
    loop {
        let message = receiver.message();
        if INPUT_ENDED.load(Ordering::SeqCst) && !message.as_ref().is_ok_and(Message::is_binary) {
            leave(0);
        }
        match message? {
            Message::Text(text) => {
                let StreamEvent::Exited(exited) = websocket::event(&text)? else {
                    return Err(unexpected_message());
                };
                return Ok(exited.exit_code.try_into().unwrap_or(OWN_FAILURE));
            }
            output => show(&output.into_data())?,
        }
    }
}

fn show(output: &[u8]) -> io::Result<()> {
    io::stdout().write_all(output).and_then(|()| io::stdout().flush())
}

/// A failure to send is left for the receiver to report, which knows its cause.
fn pass_keys(sender: &Mutex<Sender>) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        let keys = match io::stdin().read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            // No Ctrl-D is passed on, which would end a shell that others may share.
            Ok(0) | Err(_) => {
                INPUT_ENDED.store(true, Ordering::SeqCst);
                return lock(sender).close();
            }
            Ok(count) => &buffer[..count],
        };
        let end = keys.iter().position(|key| *key == LEAVE_KEY);
        lock(sender).write_all(&keys[..end.unwrap_or(keys.len())])?;
        if end.is_some() {
            leave(0);
        }
    }
}

fn lock(sender: &Mutex<Sender>) -> std::sync::MutexGuard<'_, Sender> {
    sender.lock().unwrap_or_else(PoisonError::into_inner)
}

fn leave(status: i32) -> ! {
    tty::restore();
    output::notice("the terminal goes on; the same command joins it again");
    process::exit(status)
}
