//! The log of a daemon in an emulated host, on its way into the outer process's.

use std::io::{self, Write};

use ramet_protocol::limits::MAX_ERROR_CHARS;

use super::format::{Format, PREFIX};

/// Passes on an emulated host's standard error in whole lines, and in the log's format.
#[derive(Default)]
pub struct Relay(Vec<u8>);

impl Write for Relay {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.0.extend(piece);
            if piece.ends_with(b"\n") || self.0.len() > 8 * MAX_ERROR_CHARS {
                let line = std::mem::take(&mut self.0);
                if super::format() != Some(Format::Json) || line.starts_with(b"{") {
                    let _ = io::stderr().write_all(&line);
                } else {
                    tracing::error!(
                        "{}",
                        String::from_utf8_lossy(&line).trim_start_matches(PREFIX).trim_end()
                    );
                }
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
