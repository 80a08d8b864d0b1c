//! `ramet vm cp`.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use clap::Args;
use ramet_archive::{Source, Trust};
use ramet_client::websocket::{Bytes, Received, Receiver, Sender, unexpected_message};
use ramet_protocol::agent::Input;
use ramet_protocol::api::{Empty, StreamEvent};

use crate::daemon::connect;
use crate::output::{self, Output};

#[derive(Args)]
pub struct Options {
    /// A local path or VM:PATH. End it in `/.` to copy a directory's content. A relative PATH starts
    /// where commands do
    source: PathBuf,
    /// The other of the two. The copy goes inside it if it is a directory
    #[arg(value_name = "DEST")]
    destination: PathBuf,
}

#[derive(Debug, PartialEq, Eq)]
struct GuestPath<'a> {
    vm: &'a str,
    /// Starts with `/`, `~` or `./`, as the API requires.
    path: String,
}

impl<'a> GuestPath<'a> {
    /// A local name with a colon in it is written with a directory, as in `./a:b`.
    fn parse(argument: &'a Path) -> Result<Option<Self>> {
        let bytes = argument.as_os_str().as_bytes();
        match bytes.iter().position(|byte| b":/.".contains(byte)) {
            Some(colon @ 1..) if bytes[colon] == b':' => {
                let text = argument.to_str().with_context(|| format!("{argument:?} is not UTF-8"))?;
                let path = match &text[colon + 1..] {
                    // Only the guest knows a home's name, and it may not choose a name on the host.
                    home if home.starts_with('~') && !home.trim_end_matches('/').contains('/') => {
                        format!("{}/.", home.trim_end_matches('/'))
                    }
                    path if path.starts_with(['/', '~']) => path.to_owned(),
                    relative => format!("./{relative}"),
                };
                Ok(Some(Self { vm: &text[..colon], path }))
            }
            _ => Ok(None),
        }
    }
}

/// Waits until the guest has accepted the path.
fn when_ready((mut receiver, sender): (Receiver, Sender)) -> Result<(Receiver, Sender)> {
    match receiver.receive()? {
        Received::Event(StreamEvent::Ready) => Ok((receiver, sender)),
        _ => Err(unexpected_message()),
    }
}

pub fn run(Options { source, destination }: Options, output: Output) -> Result<ExitCode> {
    match (GuestPath::parse(&source)?, GuestPath::parse(&destination)?) {
        (None, Some(destination)) => copy_in(&source, &destination)?,
        (Some(source), None) => copy_out(&source, &destination)?,
        _ => {
            output::notice("exactly one of SOURCE and DEST must be VM:PATH");
            return Ok(ExitCode::from(2));
        }
    }
    output.result(&Empty {}, String::new).map(|()| ExitCode::SUCCESS)
}

fn copy_in(source: &Path, destination: &GuestPath) -> Result<()> {
    let what = format!("cannot copy to {}", destination.vm);
    let source = Source::open(source).context(what.clone())?;
    let (mut receiver, mut sender) =
        when_ready(connect::from_env()?.open_unpack(destination.vm, &destination.path)?)?;
    // The guest may refuse long before all is sent.
    let (report, reported) = mpsc::channel();
    thread::spawn(move || {
        if let Err(error) = send(source, &mut sender) {
            let _ = report.send(error);
            sender.abandon();
        }
    });
    match receiver.receive() {
        Ok(Received::Event(StreamEvent::Done)) => Ok(()),
        Ok(_) => Err(unexpected_message()),
        Err(error) => match reported.try_recv() {
            // A local read error is the cause. A failure to send has the kind `Other`, and then the
            // receiver's error says more.
            Ok(own) if own.kind() != io::ErrorKind::Other => Err(own).context(what),
            _ => Err(error),
        },
    }
}

fn send(source: Source, sender: &mut Sender) -> io::Result<()> {
    source.pack(&mut *sender)?;
    sender.message(&Input::End)
}

fn copy_out(source: &GuestPath, destination: &Path) -> Result<()> {
    let (receiver, _sender) = when_ready(connect::from_env()?.open_pack(source.vm, &source.path)?)?;
    let mut download = Download { receiver, chunk: Bytes::new(), done: false, failure: None };
    let trust = Trust::OnlyCopyOf(Path::new(&source.path));
    let result = ramet_archive::unpack(&mut download, destination, trust)
        .and_then(|()| io::copy(&mut download, &mut io::sink()).map(drop));
    match download.failure {
        Some(failure) => Err(failure),
        None => result.with_context(|| format!("cannot copy from {}", source.vm)),
    }
}

/// An archive that ends only where the daemon says that it is whole.
struct Download {
    receiver: Receiver,
    chunk: Bytes,
    done: bool,
    failure: Option<anyhow::Error>,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() && !self.done {
            match self.receiver.receive() {
                Ok(Received::Data(_, bytes)) => self.chunk = bytes,
                Ok(Received::Event(StreamEvent::Done)) => self.done = true,
                other => {
                    self.failure.get_or_insert(other.err().unwrap_or_else(unexpected_message));
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
            }
        }
        let count = buffer.len().min(self.chunk.len());
        buffer[..count].copy_from_slice(&self.chunk.split_to(count));
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_before_the_first_colon_means_a_vm() {
        let parse = |text: &'static str| GuestPath::parse(Path::new(text)).unwrap();
        assert_eq!(parse("web:/a:b"), Some(GuestPath { vm: "web", path: "/a:b".into() }));
        for local in ["./a:b", "/a:b", "a.txt:b", ":a", "plain"] {
            assert_eq!(parse(local), None, "{local}");
        }
    }

    #[test]
    fn a_relative_path_is_marked_as_one() {
        for (given, sent) in [
            ("web:", "./"),
            ("web:a/b", "./a/b"),
            ("web:~/a", "~/a"),
            ("web:~", "~/."),
            ("web:~/", "~/."),
            ("web:~root", "~root/."),
        ] {
            assert_eq!(GuestPath::parse(Path::new(given)).unwrap().unwrap().path, sent);
        }
    }
}
