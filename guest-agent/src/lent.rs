//! Starting a program that the host has lent to an image which lacks it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::{RUN_DIRECTORY, cannot};

/// `launcher` is the script on the `PATH` that names this program as its interpreter. The lent program
/// is started by its own loader, so the image's libraries do not matter. Returns only a failure.
pub fn run(launcher: &Path, arguments: &[OsString]) -> io::Error {
    let name = launcher.file_name().unwrap_or_default();
    let directory = Path::new(RUN_DIRECTORY).join("lent").join(name);
    let mut loader = Command::new(directory.join("ld.so"));
    // The image's preloaded libraries are built for the image's C library, and not for the one that this
    // loader uses.
    loader.env_remove("LD_PRELOAD").arg("--library-path").arg(&directory).arg(directory.join(name));
    cannot(format_args!("run {}", name.display()))(loader.args(arguments).exec())
}
