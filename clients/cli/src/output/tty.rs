//! The user's terminal, while a command has one in the guest.

use std::sync::OnceLock;

use ramet_protocol::agent::WindowSize;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

pub const DEFAULT_SIZE: WindowSize = WindowSize { rows: 24, cols: 80 };

/// Global, because any thread may be the one that ends the process.
static SAVED: OnceLock<Termios> = OnceLock::new();

pub fn size() -> Option<WindowSize> {
    let size = [stdout(), stdin(), stderr()].into_iter().find_map(|stream| tcgetwinsize(stream).ok())?;
    Some(WindowSize { rows: size.ws_row, cols: size.ws_col }).filter(|size| size.rows > 0 && size.cols > 0)
}

/// Leaves echo, line editing and Ctrl-C to the guest's terminal, if the input is a terminal at all.
pub fn make_raw() {
    if let Ok(mut mode) = tcgetattr(stdin()) {
        SAVED.get_or_init(|| mode.clone());
        mode.make_raw();
        let _ = tcsetattr(stdin(), OptionalActions::Now, &mode);
    }
}

pub fn restore() {
    if let Some(mode) = SAVED.get() {
        let _ = tcsetattr(stdin(), OptionalActions::Now, mode);
    }
}
