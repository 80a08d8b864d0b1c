//! `ramet move-to-native`: makes an emulated data directory a native one.
//!
//! The directory stays an emulated one until the last step, which renames its disk. So after a failure
//! or a power cut at any point it works as before, and the command can be run again.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ramet_control::home::Home;
use ramet_emulator::{copy_out, disk_path, has_disk, probe_kvm};
use serde::Serialize;

use crate::output::{Output, notice};

/// The real host has its own of these, or they hold nothing that lasts.
const LEFT_OUT: [&str; 9] =
    ["api-key", "port", "ramet.sock", "daemon.lock", "daemon.log", "run", "scratch", "reserve", "lost+found"];
/// A log that an earlier native daemon left would be played into the database that takes its place.
const DATABASE_LOGS: [&str; 2] = ["ramet.db-wal", "ramet.db-shm"];

#[derive(Args)]
pub struct Options {
    /// Go on although no guest runs natively here, as when the directory is meant for another host
    #[arg(long)]
    force: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Moved {
    /// Holds the emulated host's disk, and whatever the copy has replaced.
    set_aside: PathBuf,
}

pub fn run(options: Options, output: Output) -> Result<()> {
    let home = Home::from_env()?;
    let path = home.path();
    ensure!(has_disk(path), "{} is not an emulated data directory", path.display());
    if !options.force {
        probe_kvm().context("no guest runs natively here; see ramet doctor, or add --force")?;
    }
    let _lock = home.lock()?.context("a daemon serves the data directory; run `ramet shutdown` first")?;

    notice("copying the VMs, snapshots and images out of the emulated host");
    let copy = path.join("emulated/copy");
    make_empty(&copy).with_context(|| format!("cannot make {}", copy.display()))?;
    let copied = copy_out(path, &copy, &LEFT_OUT);
    if copied.is_err() {
        let _ = fs::remove_dir_all(&copy);
    }
    copied?;
    let set_aside = put_in_place(path, &copy).context("cannot put the copy in place")?;
    output.result(&Moved { set_aside: set_aside.clone() }, || {
        format!(
            "The data directory is now a native one. Remove {} once your VMs work.\n\
             Memory that was saved on the emulated CPU may be refused; `ramet vm start VM --discard-memory` \
             then boots the VM's disk.\n",
            set_aside.display()
        )
    })
}

fn make_empty(directory: &Path) -> io::Result<()> {
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    fs::create_dir(directory)
}

/// Removes nothing of the user's. Returns the directory that has the disk, and what was in the way.
fn put_in_place(home: &Path, copy: &Path) -> io::Result<PathBuf> {
    let set_aside = tempfile::Builder::new().prefix("was-emulated-").tempdir_in(home)?.keep();
    let move_aside =
        |path: &Path| match fs::rename(path, set_aside.join(path.file_name().unwrap_or_default())) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            moved => moved,
        };
    DATABASE_LOGS.iter().try_for_each(|name| move_aside(&home.join(name)))?;
    for entry in fs::read_dir(copy)?.collect::<io::Result<Vec<_>>>()? {
        let place = home.join(entry.file_name());
        move_aside(&place)?;
        fs::rename(entry.path(), place)?;
    }
    let directory = File::open(home)?;
    rustix::fs::syncfs(&directory)?;
    move_aside(&disk_path(home))?;
    rustix::fs::syncfs(&directory)?;
    // Only the emulated host's reserve and scratch files are left.
    fs::remove_dir_all(home.join("emulated"))?;
    Ok(set_aside)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_the_way_is_set_aside_with_the_disk() {
        let home = tempfile::tempdir().unwrap();
        let (home, copy) = (home.path(), home.path().join("emulated/copy"));
        fs::create_dir_all(&copy).unwrap();
        for (name, text) in [
            ("emulated/disk.ext4", "disk"),
            ("emulated/copy/ramet.db", "new"),
            ("ramet.db", "old"),
            ("ramet.db-wal", "old log"),
            ("api-key", "key"),
        ] {
            fs::write(home.join(name), text).unwrap();
        }
        let set_aside = put_in_place(home, &copy).unwrap();
        let read = |directory: &Path, name| fs::read_to_string(directory.join(name)).unwrap_or_default();
        let names = ["ramet.db", "ramet.db-wal", "api-key", "disk.ext4"];
        assert_eq!(names.map(|name| read(home, name)), ["new", "", "key", ""]);
        assert_eq!(names.map(|name| read(&set_aside, name)), ["old", "old log", "", "disk"]);
        assert!(!has_disk(home));
    }
}
