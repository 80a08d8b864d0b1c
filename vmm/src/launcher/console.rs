//! The host's end of the serial console: a bounded log, and the terminal if one is attached.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use ramet_protocol::limits::MAX_CONSOLE_LOG_BYTES;
use ramet_protocol::vmm::CONSOLE_FILE;
use ramet_snapshot::Context;
use rustix::termios::{InputModes, LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

use crate::{Result, lock};

pub struct Console {
    path: PathBuf,
    host: Arc<UnixStream>,
    /// Kept for the runner of the next boot.
    guest: UnixStream,
    echo: Arc<AtomicBool>,
    pump: Mutex<Option<JoinHandle<()>>>,
    terminal: OnceLock<Termios>,
}

impl Console {
    pub fn new(directory: &Path) -> Result<Self> {
        let path = directory.join(CONSOLE_FILE);
        let mut log = Log::open(&path).doing(format_args!("open {}", path.display()))?;
        let (host, guest) = UnixStream::pair().doing("create the console")?;
        let host = Arc::new(host);
        let echo = Arc::new(AtomicBool::new(false));
        let output = host.clone();
        let to_terminal = echo.clone();
        let pump = std::thread::Builder::new().name("console".to_owned()).spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = (&*output).read(&mut buffer) {
                // A full disk or a closed terminal must not stop the guest.
                let _ = log.append(&buffer[..count]);
                if to_terminal.load(Ordering::Relaxed) {
                    let _ = io::stdout().write_all(&buffer[..count]).and_then(|()| io::stdout().flush());
                }
            }
        });
        let pump = Mutex::new(Some(pump.doing("start the console's thread")?));
        Ok(Self { path, host, guest, echo, pump, terminal: OnceLock::new() })
    }

    /// Continues the log in `directory`, to which the VM's directory has moved.
    pub fn follow_to(&mut self, directory: &Path) {
        self.path = directory.join(CONSOLE_FILE);
    }

    pub fn guest_end(&self) -> BorrowedFd<'_> {
        self.guest.as_fd()
    }

    pub fn text(&self) -> Vec<u8> {
        fs::read(&self.path).unwrap_or_default()
    }

    /// Keys go straight to the guest, except that Ctrl-C still ends the VM.
    pub fn attach_terminal(&self) {
        self.echo.store(true, Ordering::Relaxed);
        if let Ok(mut mode) = tcgetattr(io::stdin()) {
            self.terminal.get_or_init(|| mode.clone());
            mode.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            mode.input_modes -= InputModes::ICRNL;
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, &mode);
        }
        let input = self.host.clone();
        super::spawn("keyboard", move || drop(io::copy(&mut io::stdin(), &mut &*input)))
            .unwrap_or_else(super::warn);
    }

    /// Waits for the guest's remaining output, and restores the terminal.
    pub fn close(&self) {
        let _ = self.guest.shutdown(Shutdown::Write);
        let _ = lock(&self.pump).take().map(JoinHandle::join);
        if let Some(mode) = self.terminal.get() {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, mode);
        }
    }
}

struct Log {
    file: File,
    length: u64,
}

impl Log {
    fn open(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
        Ok(Self { length: file.metadata()?.len(), file })
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.length + bytes.len() as u64 > MAX_CONSOLE_LOG_BYTES {
            let mut newer = vec![0; MAX_CONSOLE_LOG_BYTES as usize / 2];
            self.file.read_exact_at(&mut newer, self.length - MAX_CONSOLE_LOG_BYTES / 2)?;
            self.file.write_all_at(&newer, 0)?;
            self.length = newer.len() as u64;
            self.file.set_len(self.length)?;
        }
        self.file.write_all_at(bytes, self.length)?;
        self.length += bytes.len() as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_a_bounded_log_that_ends_with_the_last_words() {
        let directory = tempfile::tempdir().unwrap();
        let console = Console::new(directory.path()).unwrap();
        (&console.guest).write_all(&vec![b'x'; 3 * MAX_CONSOLE_LOG_BYTES as usize]).unwrap();
        (&console.guest).write_all(b"last words").unwrap();
        console.close();
        let text = console.text();
        assert!(text.len() as u64 <= MAX_CONSOLE_LOG_BYTES && text.ends_with(b"xlast words"));
    }
}
