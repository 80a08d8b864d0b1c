//! Results go to standard output, notices and errors to standard error. All of it is escaped here, so no
//! caller has to know which of its fields a user or a guest chose.

pub mod network;
pub mod progress;
pub mod scrollback;
pub mod tty;
pub mod upload;

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use ramet_base::logging::{self, Format};
use ramet_protocol::api::Labels;
use ramet_protocol::text::{escape, escape_json, escape_lines};
use serde::Serialize;

/// A longer cell, which a guest can supply, is printed whole but widens no other row.
const MAX_COLUMN_WIDTH: usize = 256;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` under `--json`, and else `text`, which ends each of its own lines.
    pub fn result(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json {
            escape_json(&serde_json::to_string_pretty(value)?) + "\n"
        } else {
            escape_lines(&text())
        };
        let mut stdout = io::stdout();
        match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            // The reader has all that it wants, as `head` does.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write the result"),
        }
    }

    /// Prints one line of a stream, which is JSON under `--json`. Returns false if the reader has all that
    /// it wants.
    pub fn line(self, line: &str) -> Result<bool> {
        let line = if self.json { escape_json(line) } else { escape(line) };
        match writeln!(io::stdout(), "{line}") {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true).context("cannot write the event"),
        }
    }
}

pub fn notice(message: impl Display) {
    if has_json_log() { tracing::info!("{message}") } else { print_line(message) }
}

pub fn report(error: &anyhow::Error) {
    if has_json_log() { tracing::error!("{error:#}") } else { print_line(format_args!("{error:#}")) }
}

/// Only `ramet serve` starts a log.
fn has_json_log() -> bool {
    logging::format() == Some(Format::Json)
}

fn print_line(message: impl Display) {
    // There is nowhere left to report a failure of this.
    let _ = writeln!(io::stderr(), "ramet: {}", escape(&message.to_string()));
}

/// Lines up the columns of some rows.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| escape(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let padded = |(cell, width): (&String, usize)| format!("{cell:0$}  ", width.min(MAX_COLUMN_WIDTH));
        let cells: String = row.iter().zip(widths).map(padded).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// One row for each field that has a value.
pub fn fields<const N: usize>(fields: [(&str, Option<String>); N]) -> String {
    table(field_rows(fields))
}

pub fn field_rows<const N: usize>(fields: [(&str, Option<String>); N]) -> impl Iterator<Item = [String; 2]> {
    fields.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?]))
}

/// What a program in a guest printed, as text: without its colours, and with no command for the terminal.
pub fn program_output(text: &str) -> String {
    escape_lines(&console::strip_ansi_codes(text))
}

pub fn describe_labels(labels: &Labels) -> Option<String> {
    let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value:?}")).collect();
    (!labels.is_empty()).then(|| labels.join(" "))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_and_no_line_ends_in_a_space() {
        let rows = [["ID", "STATE"], ["vm-1", "up"]].map(|row| row.map(String::from));
        assert_eq!(super::table(rows), "ID    STATE\nvm-1  up\n");
    }

    #[test]
    fn no_cell_can_forge_a_row_or_command_the_terminal() {
        let rows = [["a\nb", "\x1b[2J"], ["c", "\u{9b}\u{202e}"]].map(|row| row.map(String::from));
        assert_eq!(super::table(rows), "a\\nb  \\u{1b}[2J\nc     \\u{9b}\\u{202e}\n");
    }

    #[test]
    fn a_programs_output_keeps_its_text_and_loses_its_colours() {
        assert_eq!(super::program_output("\x1b[31mred\x1b[0m\x07\té\r\n"), "red\\u{7}\té\r\n");
    }

    #[test]
    fn a_cell_of_any_length_is_printed() {
        let rows = [["x".repeat(70_000), "a".into()], ["y".into(), "b".into()]];
        let lengths: Vec<_> = super::table(rows).lines().map(str::len).collect();
        assert_eq!(lengths, [70_003, super::MAX_COLUMN_WIDTH + 3]);
    }
}
