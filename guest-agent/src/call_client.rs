//! The `ramet-guest` commands that ask something of the daemon, by way of the agent.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use ramet_protocol::agent::frame::{self, Frame};
use ramet_protocol::agent::{Answer, Call, Wait};
use ramet_protocol::limits::CALL_TIMEOUT_SECONDS;
use ramet_protocol::unix;

use crate::generation::Status;
use crate::wake_requests::{now, parse_duration};
use crate::{cannot, invalid};

pub(crate) const SOCKET_FILE: &str = "calls.sock";
const CALL_TIMEOUT: Duration = Duration::from_secs(CALL_TIMEOUT_SECONDS);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Makes calls through the agent's socket, which is in this directory.
pub struct CallClient(PathBuf);

impl CallClient {
    pub fn within(directory: impl AsRef<Path>) -> Self {
        Self(directory.as_ref().into())
    }

    /// A refusal is an error. After `limit`, the answer is [`Answer::TimedOut`].
    pub fn call(&self, call: &Call, limit: Option<Duration>) -> io::Result<Answer> {
        call.check().map_err(invalid)?;
        let start = Instant::now();
        let mut stream = loop {
            match unix::connect(&self.0.join(SOCKET_FILE)) {
                // The agent may still be starting.
                Err(_) if start.elapsed() < CALL_TIMEOUT => thread::sleep(RETRY_INTERVAL),
                stream => break stream.map_err(cannot("reach the agent"))?,
            }
        };
        stream.set_read_timeout(limit)?;
        // An agent with too many clients answers without reading the call, so this write may fail.
        let _ = stream.write_all(&frame::message(call)?);
        match Frame::read(&mut stream).and_then(|frame| frame.message()) {
            Ok(Answer::Failed(failure)) => Err(io::Error::other(failure)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Answer::TimedOut),
            Err(_) => Err(io::Error::new(ErrorKind::ConnectionAborted, "the agent ended before it answered")),
            answer => answer,
        }
    }

    /// Returns the snapshot's id. In a guest that was restored from that snapshot, or copied during the call,
    /// returns its origin instead.
    pub fn checkpoint(&self, label: Option<&str>) -> io::Result<String> {
        match self.call(&Call::Checkpoint { label: label.map(str::to_owned) }, None)? {
            Answer::Checkpointed { id } => Ok(id),
            Answer::Copied { origin } => Ok(origin.to_string()),
            other => Err(out_of_turn(&other)),
        }
    }

    /// A restored guest runs for a moment before its hello, and the files are stale until then.
    pub fn status(&self) -> io::Result<Status> {
        self.call(&Call::Ping, None)?;
        Status::read(&self.0)
    }

    pub fn progress(&self, words: &[&str]) -> io::Result<()> {
        self.call(&read_progress(words)?, Some(CALL_TIMEOUT)).map(drop)
    }

    /// The signal's data, or nothing at the timeout.
    pub fn wait(&self, name: &str, timeout: Option<&str>) -> io::Result<Option<String>> {
        let end = timeout.map(parse_duration).transpose()?.map(|timeout| now().saturating_add(timeout));
        let until = end.map(|end| end.as_millis().try_into().unwrap_or(u64::MAX));
        let call = Call::Wait(Wait { name: name.into(), until });
        loop {
            // The daemon enforces the timeout, as the guest's clock stops while the VM is suspended. The
            // local limit is for when no daemon runs.
            match self.call(&call, end.map(|end| end.saturating_sub(now()).saturating_add(CALL_TIMEOUT))) {
                Ok(Answer::Signal { data }) => return Ok(Some(data)),
                Ok(Answer::TimedOut) => return Ok(None),
                Ok(other) => return Err(out_of_turn(&other)),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => thread::sleep(RETRY_INTERVAL),
                Err(error) => return Err(error),
            }
        }
    }
}

pub fn out_of_turn(answer: &Answer) -> io::Error {
    io::Error::other(format!("the daemon answered out of turn: {answer:?}"))
}

fn read_progress(words: &[&str]) -> io::Result<Call> {
    let number = |word: &str| {
        let number = word.strip_suffix('%').unwrap_or(word).parse::<f64>().ok();
        number.filter(|number| (0.0..=100.0).contains(number)).map(|number| number as u8)
    };
    let required = |word: &str| {
        number(word).map(Some).ok_or_else(|| invalid(format!("{word:?} is not a percentage from 0 to 100")))
    };
    let (percent, words) = match *words {
        ["--percent"] => return Err(invalid("--percent needs a number from 0 to 100")),
        ["--percent", word, ref rest @ ..] | [ref rest @ .., "--percent", word] => (required(word)?, rest),
        [word, ref rest @ ..] if word.starts_with("--percent=") => {
            (required(&word["--percent=".len()..])?, rest)
        }
        [word, ref rest @ ..] if number(word).is_some() && (word.ends_with('%') || !rest.is_empty()) => {
            (number(word), rest)
        }
        _ => (None, words),
    };
    let message = match words {
        ["--", rest @ ..] => rest.join(" "),
        [word, ..] if word.starts_with("--") => {
            return Err(invalid(format!("{word:?} is no option; put `--` before a message that begins so")));
        }
        _ => words.join(" "),
    };
    if percent.is_none() && message.is_empty() {
        return Err(invalid("give a message, a percentage or both"));
    }
    Ok(Call::Progress { percent, message: Some(message).filter(|message| !message.is_empty()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leading_number_is_a_percentage_only_if_it_can_be_one() {
        for (line, percent, message) in [
            ("40 built it", Some(40), Some("built it")),
            ("40.9% built", Some(40), Some("built")),
            ("100%", Some(100), None),
            ("40", None, Some("40")),
            ("404 errors", None, Some("404 errors")),
            ("-- 3 files", None, Some("3 files")),
            ("--percent 5 3 files", Some(5), Some("3 files")),
            ("built --percent 5", Some(5), Some("built")),
            ("--percent=0", Some(0), None),
        ] {
            let call = read_progress(&line.split(' ').collect::<Vec<_>>()).unwrap();
            assert_eq!(call, Call::Progress { percent, message: message.map(Into::into) }, "{line}");
        }
        for line in ["", "--percent", "--percent 101 a", "--percent nan", "--percent=-1", "--json a"] {
            assert!(read_progress(&line.split(' ').collect::<Vec<_>>()).is_err(), "{line}");
        }
    }
}
