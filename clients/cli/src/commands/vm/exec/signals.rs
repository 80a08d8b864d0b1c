//! What a signal to `ramet vm exec` does to the command.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, process, thread};

use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use super::session::Session;
use crate::output::{self, tty};

/// This many Ctrl-C, each within `INTERRUPT_GAP` of the last, detach from a command that ignores them.
const INTERRUPTS_TO_LEAVE: u32 = 3;
const INTERRUPT_GAP: Duration = Duration::from_secs(1);

/// The keyboard's signals go to the command. SIGTERM ends only this process, as a lost connection would.
pub fn pass_on(session: Arc<Session>) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGWINCH])?;
    let watch = move || {
        let mut interrupts = 0;
        let mut last = Instant::now();
        for signal in &mut signals {
            if signal == SIGINT {
                interrupts = if last.elapsed() < INTERRUPT_GAP { interrupts + 1 } else { 1 };
                last = Instant::now();
            }
            if signal == SIGTERM || interrupts == INTERRUPTS_TO_LEAVE {
                leave(&session, signal);
            }
            // Both may wait for the guest, and leaving must stay possible.
            let session = Arc::clone(&session);
            thread::spawn(move || match signal {
                SIGWINCH => session.send_size(),
                _ => session.signal(signal),
            });
        }
    };
    thread::Builder::new().spawn(watch).map(drop)
}

fn leave(session: &Session, signal: i32) -> ! {
    tty::restore();
    if let Some(started) = session.started.get().and_then(|_| session.running()).filter(|_| !session.hangs_up)
    {
        let vm = &session.vm;
        let id = &started.id;
        output::notice(format_args!(
            "the command goes on; follow it with `ramet vm exec {vm} --attach {id}`"
        ));
    }
    process::exit(128 + signal)
}
