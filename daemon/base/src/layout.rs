//! Where the daemon keeps VMs and snapshots in its data directory.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use ramet_protocol::api::SnapshotId;
use ramet_protocol::net::Refusal;
use ramet_protocol::vmm::{CONSOLE_FILE, REFUSALS_FILE, vsock_path};

use crate::error::{Context, Result};
use crate::home::{Home, private_directory};
use crate::mask::Mask;

/// How much of the console an error quotes.
const QUOTED_LINES: usize = 3;
const QUOTED_LINE_CHARS: usize = 160;

/// A VM's folder, and the socket of the process that runs it.
#[derive(Clone, Debug)]
pub struct VmPaths {
    pub dir: PathBuf,
    pub socket: PathBuf,
    /// For what is shown of its logs.
    pub mask: Mask,
}

impl Home {
    pub fn create_layout(&self) -> Result<()> {
        remove_folder(&self.scratch())?;
        ["vms", "snapshots", "pool", "parts", "images", "scratch", "run"].iter().try_for_each(|name| {
            let path = self.path().join(name);
            private_directory(&path).context(format!("cannot make {}", path.display()))
        })
    }

    pub fn vm_paths(&self, folder: &str) -> VmPaths {
        VmPaths {
            dir: self.path().join("vms").join(folder),
            socket: self.path().join("run").join(format!("{folder}.sock")),
            mask: Mask::default(),
        }
    }

    pub fn snapshot(&self, id: &SnapshotId) -> PathBuf {
        self.path().join("snapshots").join(id.as_str())
    }

    pub fn pool(&self) -> PathBuf {
        self.path().join("pool")
    }

    pub fn parts(&self) -> PathBuf {
        self.path().join("parts")
    }

    pub fn images(&self) -> PathBuf {
        self.path().join("images")
    }

    /// Emptied at each start.
    pub fn scratch(&self) -> PathBuf {
        self.path().join("scratch")
    }

    /// Removes the sockets that a power cut has left or brought back.
    pub fn clear_sockets_but<'a>(&self, folders: impl Iterator<Item = &'a String>) {
        let sockets = folders.map(|folder| self.vm_paths(folder).socket);
        let kept: HashSet<_> = sockets.flat_map(|socket| [vsock_path(&socket), socket]).collect();
        for path in
            fs::read_dir(self.path().join("run")).into_iter().flatten().flatten().map(|entry| entry.path())
        {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with("vm-") && !kept.contains(&path) {
                // A stale socket is harmless.
                let _ = fs::remove_file(path);
            }
        }
    }

    pub fn vmm_log(&self) -> PathBuf {
        self.path().join("vmm.log")
    }
}

impl VmPaths {
    pub fn console(&self) -> io::Result<String> {
        let bytes = unless_missing(fs::read(self.dir.join(CONSOLE_FILE)))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A line that is half written, or that was cut when the log was, is left out.
    pub fn refusals(&self) -> io::Result<Vec<Refusal>> {
        let bytes = unless_missing(fs::read(self.dir.join(REFUSALS_FILE)))?;
        let lines = bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let masked = |refusal: Refusal| Refusal {
            destination: self.mask.apply(&refusal.destination),
            name: refusal.name.map(|name| self.mask.apply(&name)),
            ..refusal
        };
        Ok(lines.map(masked).collect())
    }

    /// `message`, and then the console's last lines if it has any.
    pub fn with_console(&self, message: &str) -> String {
        quote_console(message, &self.console().unwrap_or_default(), &self.mask)
    }
}

fn quote_console(message: &str, console: &str, mask: &Mask) -> String {
    let lines: Vec<_> = console.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    // A panic's first line gives its cause, and a trace follows.
    let last =
        match lines.iter().rposition(|line| line.contains("Kernel panic") && !line.contains("---[ end")) {
            Some(panic) => &lines[(panic + 1).saturating_sub(QUOTED_LINES)..=panic],
            None => &lines[lines.len().saturating_sub(QUOTED_LINES)..],
        };
    let tame = |line: &&str| {
        mask.apply(line).chars().filter(|c| !c.is_control()).take(QUOTED_LINE_CHARS).collect::<String>()
    };
    match last.iter().map(tame).collect::<Vec<_>>().join(" | ") {
        quoted if quoted.is_empty() => message.to_owned(),
        quoted => format!("{message} (console: {quoted})"),
    }
}

/// Returns once no power cut can bring it back.
pub fn remove_folder(path: &Path) -> Result<()> {
    let removed = fs::remove_dir_all(path).and_then(|()| fs::File::open(path.with_file_name(""))?.sync_all());
    unless_missing(removed).context(format!("cannot remove {}", path.display()))
}

pub fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quote_console(message: &str, console: &str) -> String {
        super::quote_console(message, console, &Mask::new(["hunter2"], Vec::new()))
    }

    #[test]
    fn a_secret_is_masked_before_its_line_is_cut() {
        let start = "x".repeat(QUOTED_LINE_CHARS - 4);
        assert_eq!(
            quote_console("died", &format!("{start}hunter2\n")),
            format!("died (console: {start}***)")
        );
    }

    #[test]
    fn an_error_quotes_the_consoles_last_lines_on_one_line() {
        assert_eq!(quote_console("died", "a\r\nb\r\n\r\nc\x1b\r\nd\r\n"), "died (console: b | c | d)");
        assert_eq!(quote_console("died", "\n"), "died");
    }

    #[test]
    fn a_panic_is_quoted_by_its_cause_and_not_its_trace() {
        let console = "no init\nKernel panic - not syncing: x\nCall Trace:\n a\n b\n c\n";
        assert_eq!(quote_console("died", console), "died (console: no init | Kernel panic - not syncing: x)");
    }
}
