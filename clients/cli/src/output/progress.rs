//! Showing a pull or a build on standard error: a bar on a terminal, and plain lines elsewhere.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use ramet_client::Updates;
use ramet_protocol::api::Update;
use ramet_protocol::fetch::Progress;
use ramet_protocol::text::escape;
use serde::de::DeserializeOwned;

use crate::output::{notice, program_output};

/// When standard error is not a terminal, a task prints a line at each quarter of its progress.
const STEPS: u128 = 4;

#[derive(Default)]
pub struct ProgressDisplay {
    bar: Option<ProgressBar>,
    last_line: Option<(String, u128)>,
    is_mid_line: bool,
}

/// Shows a call's updates, and returns its result.
pub fn follow<T: DeserializeOwned>(updates: Updates<T>) -> Result<T> {
    let mut display = ProgressDisplay::default();
    updates.follow(|update| display.show(update))
}

impl ProgressDisplay {
    fn show(&mut self, update: Update) {
        match update {
            Update::Progress(progress) => self.progress(progress),
            Update::Output { text } => {
                self.clear_bar();
                self.is_mid_line = !text.ends_with('\n');
                write(&program_output(&text));
            }
            Update::Layer { index, count, state, title } => {
                self.start_line();
                write(&format!("layer {index}/{count}: {state} {}\n", escape(&title)));
            }
            Update::Notice { message } => {
                self.start_line();
                notice(message);
            }
            Update::Done { .. } | Update::Failed(_) => {}
        }
    }

    pub fn progress(&mut self, Progress { message, done, total }: Progress) {
        let message = escape(&message);
        if !io::stderr().is_terminal() {
            let step = (STEPS * u128::from(done.min(total))).checked_div(total.into()).unwrap_or(0);
            if self.last_line.as_ref().is_none_or(|(last, at)| *last != message || *at != step) {
                self.start_line();
                let share = if step == 0 { String::new() } else { format!(": {}%", step * 100 / STEPS) };
                write(&format!("{message}{share}\n"));
                self.last_line = Some((message, step));
            }
            return;
        }
        self.end_line();
        let bar = self.bar.get_or_insert_with(|| {
            let bar = ProgressBar::no_length();
            bar.enable_steady_tick(std::time::Duration::from_millis(120));
            bar
        });
        let template = if total == 0 {
            "{spinner} {elapsed:>3} {wide_msg}"
        } else {
            "{spinner} {elapsed:>3} [{bar:30}] {percent:>3}% {wide_msg}"
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style.progress_chars("=> "));
        }
        bar.set_length(total);
        bar.set_position(done);
        bar.set_message(message);
    }

    fn start_line(&mut self) {
        self.clear_bar();
        self.end_line();
    }

    fn end_line(&mut self) {
        if std::mem::take(&mut self.is_mid_line) {
            write("\n");
        }
    }

    fn clear_bar(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.start_line();
    }
}

fn write(text: &str) {
    // There is nowhere left to report a failure of this.
    let _ = io::stderr().write_all(text.as_bytes());
}
