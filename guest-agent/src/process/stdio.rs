//! The pipes or the terminal of a command.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use ramet_protocol::agent::{Exec, WindowSize};
use rustix::io::ioctl_fionbio;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::user::User;

/// The agent's ends, none of which blocks. For a terminal, input and output are both its master.
pub struct Streams {
    pub input: Option<OwnedFd>,
    pub output: OwnedFd,
    pub error: Option<OwnedFd>,
}

/// Also returns the child's standard input, output and error.
pub fn open(exec: &Exec, user: &User) -> io::Result<(Streams, [OwnedFd; 3])> {
    let (streams, child_ends) = match exec.tty {
        Some(size) => terminal(size)?,
        None => pipes(exec.stdin)?,
    };
    for end in streams.input.iter().chain([&streams.output]).chain(&streams.error) {
        ioctl_fionbio(end, true)?;
    }
    // Only the owner may open them again by name, as `> /dev/stderr` does.
    if let Some(credentials) = &user.credentials {
        for end in &child_ends[usize::from(streams.input.is_none())..] {
            rustix::fs::fchown(end, Some(credentials.uid), None)?;
        }
    }
    Ok((streams, child_ends))
}

pub fn resize(terminal: impl AsFd, WindowSize { rows, cols }: WindowSize) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })?)
}

fn pipes(with_input: bool) -> io::Result<(Streams, [OwnedFd; 3])> {
    let (child_input, input) = match with_input {
        true => pipe_with(PipeFlags::CLOEXEC).map(|(read, write)| (read, Some(write)))?,
        false => (File::open("/dev/null")?.into(), None),
    };
    let (output, child_output) = pipe_with(PipeFlags::CLOEXEC)?;
    let (error, child_error) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok((Streams { input, output, error: Some(error) }, [child_input, child_output, child_error]))
}

fn terminal(size: WindowSize) -> io::Result<(Streams, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    resize(&master, size)?;
    let peer = ioctl_tiocgptpeer(&master, flags)?;
    let streams = Streams { input: Some(master.try_clone()?), output: master, error: None };
    Ok((streams, [peer.try_clone()?, peer.try_clone()?, peer]))
}
