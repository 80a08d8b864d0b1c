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
use ramet_protocol::agent::Input;
use ramet_protocol::api::{Empty, StreamEvent};
use tungstenite::Bytes;

use crate::client::{Client, escape};
use crate::output::{self, Output};
use crate::stream::{self, Received, Receiver, Sender, out_of_turn};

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
struct InVm<'a> {
    vm: &'a str,
    /// In the form that a route takes.
    path: String,
}

impl<'a> InVm<'a> {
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

    fn open(&self, verb: &str) -> Result<(Receiver, Sender)> {
        let route = format!("/v1/vms/{}/{verb}/{}", escape(self.vm), escape(&self.path));
        let (mut receiver, sender) = stream::open(&Client::from_env()?, &route)?;
        match receiver.next()? {
            Received::Event(StreamEvent::Ready) => Ok((receiver, sender)),
            _ => Err(out_of_turn()),
        }
    }
}

pub fn run(Options { source, destination }: Options, output: Output) -> Result<ExitCode> {
    match (InVm::parse(&source)?, InVm::parse(&destination)?) {
        (None, Some(destination)) => copy_in(&source, &destination)?,
        (Some(source), None) => copy_out(&source, &destination)?,
        _ => {
            output::notice("exactly one of SOURCE and DEST must be VM:PATH");
            return Ok(ExitCode::from(2));
        }
    }
    output.result(&Empty {}, String::new).map(|()| ExitCode::SUCCESS)
}

fn copy_in(source: &Path, destination: &InVm) -> Result<()> {
    let what = format!("cannot copy to {}", destination.vm);
    let source = Source::open(source).context(what.clone())?;
    let (mut receiver, mut sender) = destination.open("unpack")?;
    // The guest may refuse long before all is sent.
    let (report, reported) = mpsc::channel();
    thread::spawn(move || {
        if let Err(error) = send(source, &mut sender) {
            let _ = report.send(error);
            sender.abandon();
        }
    });
    match receiver.next() {
        Ok(Received::Event(StreamEvent::Done)) => Ok(()),
        Ok(_) => Err(out_of_turn()),
        Err(error) => match reported.try_recv() {
            // A failure to send is of no kind, and the receiver knows more about it.
            Ok(own) if own.kind() != io::ErrorKind::Other => Err(own).context(what),
            _ => Err(error),
        },
    }
}

fn send(source: Source, sender: &mut Sender) -> io::Result<()> {
    source.pack(&mut *sender)?;
    sender.message(&Input::End)
}

fn copy_out(source: &InVm, destination: &Path) -> Result<()> {
    let (receiver, _sender) = source.open("pack")?;
    let mut download = Download { receiver, chunk: Bytes::new(), done: false, failure: None };
    let trust = Trust::OnlyCopyOf(Path::new(&source.path));
    let result = ramet_archive::unpack(&mut download, destination, trust)
        .and_then(|()| io::copy(&mut download, &mut io::sink()).map(drop));
    download.failure.map_or_else(|| result.with_context(|| format!("cannot copy from {}", source.vm)), Err)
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
            match self.receiver.next() {
                Ok(Received::Data(_, bytes)) => self.chunk = bytes,
                Ok(Received::Event(StreamEvent::Done)) => self.done = true,
                other => {
                    self.failure.get_or_insert(other.err().unwrap_or_else(out_of_turn));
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
        let parse = |text: &'static str| InVm::parse(Path::new(text)).unwrap();
        assert_eq!(parse("web:/a:b"), Some(InVm { vm: "web", path: "/a:b".into() }));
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
            assert_eq!(InVm::parse(Path::new(given)).unwrap().unwrap().path, sent);
        }
    }
}
