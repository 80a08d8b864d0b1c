//! A command's output, gathered for one reply.

use base64::prelude::{BASE64_STANDARD, Engine};
use ramet_base::mask::Mask;
use ramet_protocol::agent::frame::Kind;
use ramet_protocol::agent::{Exited, Started};
use ramet_protocol::api::{Encoding, ExecResult};
use ramet_protocol::limits::MAX_EXEC_AWAIT_OUTPUT_BYTES;

pub struct CollectedOutput {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    truncated: bool,
    limit: usize,
}

impl Default for CollectedOutput {
    fn default() -> Self {
        Self::up_to(MAX_EXEC_AWAIT_OUTPUT_BYTES)
    }
}

impl CollectedOutput {
    pub fn up_to(limit: usize) -> Self {
        Self { stdout: Vec::new(), stderr: Vec::new(), truncated: false, limit }
    }

    pub fn is_truncated(&self) -> bool {
        self.truncated
    }

    pub fn mark_truncated(&mut self) {
        self.truncated = true;
    }

    /// Drops what is over the limit.
    pub fn push(&mut self, kind: Kind, bytes: &[u8]) {
        let room = self.limit - self.stdout.len() - self.stderr.len();
        self.truncated |= bytes.len() > room;
        let stream = if kind == Kind::ErrorData { &mut self.stderr } else { &mut self.stdout };
        stream.extend(&bytes[..bytes.len().min(room)]);
    }

    pub fn holds_secret(&self, mask: &Mask) -> bool {
        [&self.stdout, &self.stderr].iter().any(|stream| mask.finds_in(&String::from_utf8_lossy(stream)))
    }

    /// Standard output, then standard error.
    pub fn into_text(self, encoding: Encoding) -> [String; 2] {
        [self.stdout, self.stderr].map(|bytes| match encoding {
            Encoding::Utf8 => String::from_utf8_lossy(&bytes).into_owned(),
            Encoding::Base64 => BASE64_STANDARD.encode(bytes),
        })
    }

    pub fn into_result(self, started: Started, exited: Exited, encoding: Encoding) -> ExecResult {
        let truncated = self.truncated || started.dropped_bytes > 0;
        let [stdout, stderr] = self.into_text(encoding);
        ExecResult {
            id: started.id,
            stdout,
            stderr,
            exit_code: exited.exit_code,
            status_code: exited.exit_code,
            timed_out: exited.timed_out,
            truncated,
            tries: None,
            rolled_back_to: None,
        }
    }
}
