//! What the daemon tells a guest unasked, as files that any user can read or watch.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ramet_protocol::agent::{BUDGET_NOTICE, Notices};

use crate::{cannot, log};

pub struct NoticeBoard {
    directory: PathBuf,
    shown: Notices,
}

impl NoticeBoard {
    /// Takes in what an earlier agent of this boot has left.
    pub fn within(directory: &Path) -> Self {
        let directory = directory.join("notices");
        let _ = fs::create_dir(&directory);
        let files = fs::read_dir(&directory).into_iter().flatten().flatten();
        let shown = files.filter_map(|file| Some((file.file_name().into_string().ok()?, String::new())));
        Self { shown: shown.collect(), directory }
    }

    pub fn show(&mut self, notices: Notices) {
        for name in self.shown.keys().filter(|name| !notices.contains_key(*name)) {
            let _ = fs::remove_file(self.directory.join(name));
        }
        for (name, text) in notices.iter().filter(|(name, text)| self.shown.get(*name) != Some(text)) {
            if name == BUDGET_NOTICE {
                tell_console(text);
            }
            self.write(name, text)
                .map_err(cannot(format_args!("show the notice {name}")))
                .unwrap_or_else(log);
        }
        self.shown = notices;
    }

    /// The file is whole when it appears.
    fn write(&self, name: &str, text: &str) -> io::Result<()> {
        let new = self.directory.with_extension("new");
        fs::write(&new, format!("{text}\n"))?;
        fs::rename(new, self.directory.join(name))
    }
}

/// A console that is missing or stopped holds nothing up.
fn tell_console(text: &str) {
    let console =
        File::options().write(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open("/dev/console");
    let _ = console.and_then(|mut console| console.write_all(format!("ramet-guest: {text}\n").as_bytes()));
}
