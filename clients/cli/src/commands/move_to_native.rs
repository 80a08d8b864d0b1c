//! `ramet move-to-native`: makes an emulated data directory a native one.
//!
//! The directory stays an emulated one until the last step, which renames its disk. So after a failure
//! or a power cut at any point it works as before, and the command can be run again.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ramet_archive::{Source, Trust, unpack};
use ramet_base::home::Home;
use ramet_emulator::{disk_path, has_disk, inner_home, probe_kvm, run_on_disk};
use ramet_protocol::environment::EMULATE_VARIABLE;
use rustix::process::geteuid;
use serde::Serialize;

use crate::daemon::emulated::is_asked_for;
use crate::output::{Output, notice};

/// The real host has its own of these, or they hold nothing that lasts.
const LEFT_OUT: [&str; 8] =
    ["api-key", "port", "ramet.sock", "daemon.lock", "daemon.log", "run", "scratch", "reserve"];
/// A log that an earlier native daemon left would be played into the database that takes its place.
const DATABASE_LOGS: [&str; 2] = ["ramet.db-wal", "ramet.db-shm"];

#[derive(Args)]
pub struct Options {
    /// Go on although no guest runs natively here, as when the directory is meant for another host
    #[arg(long)]
    force: bool,
    /// In the emulated host: copy its data directory into this one
    #[arg(long, hide = true)]
    copy_to: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Moved {
    /// Holds the emulated host's disk, and whatever the copy has replaced.
    set_aside: PathBuf,
}

pub fn run(options: Options, output: Output) -> Result<()> {
    if let Some(destination) = options.copy_to {
        return copy_tree(&inner_home(), &destination).context("cannot copy the emulated host's data");
    }
    let home = Home::from_env()?;
    let path = home.path();
    check(&home, options.force)?;
    let _lock = home.lock()?.context("a daemon serves the data directory; run `ramet shutdown` first")?;

    notice("copying the VMs, snapshots and images out of the emulated host");
    let copy = path.canonicalize()?.join("emulated/copy");
    make_empty(&copy).with_context(|| format!("cannot make {}", copy.display()))?;
    let args = vec!["move-to-native".into(), "--copy-to".into(), copy.clone().into()];
    let status = run_on_disk(path, args, &copy);
    if !matches!(status, Ok(0)) {
        let _ = fs::remove_dir_all(&copy);
    }
    ensure!(status? == 0, "the copy failed, and the data directory is as it was");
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

fn check(home: &Home, force: bool) -> Result<()> {
    let path = home.path();
    ensure!(has_disk(path), "{} is not an emulated data directory", path.display());
    // The copy will belong to this user, and the daemon's must be able to read it.
    let owner = fs::metadata(disk_path(path))?.uid();
    ensure!(owner == geteuid().as_raw(), "run this as the daemon's user, whose id is {owner}");
    ensure!(
        !is_asked_for(home),
        "an emulated host is still asked for; first unset {EMULATE_VARIABLE}, and take `emulate` out of config.toml"
    );
    if !force {
        probe_kvm().context("no guest runs natively here; see ramet doctor, or add --force")?;
    }
    Ok(())
}

/// Keeps holes, and the hard links by which folders share layers.
fn copy_tree(source: &Path, destination: &Path) -> io::Result<()> {
    let source = Source::open(&source.join("."))?;
    let (mut archive, packed) = io::pipe()?;
    let packer = thread::spawn(move || source.pack(packed));
    unpack(BufReader::new(&mut archive), destination, Trust::Full)?;
    io::copy(&mut archive, &mut io::sink())?;
    packer.join().unwrap_or_else(|_| Err(io::Error::other("the packer panicked")))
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
        if LEFT_OUT.iter().all(|name| entry.file_name() != *name) {
            let place = home.join(entry.file_name());
            move_aside(&place)?;
            fs::rename(entry.path(), place)?;
        }
    }
    let directory = File::open(home)?;
    rustix::fs::syncfs(&directory)?;
    move_aside(&disk_path(home))?;
    rustix::fs::syncfs(&directory)?;
    // The move is done, and nothing that is left there is read again.
    let _ = fs::remove_dir_all(home.join("emulated"));
    Ok(set_aside)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_the_way_is_set_aside_with_the_disk() {
        let home = tempfile::tempdir().unwrap();
        let home = home.path();
        let copy = home.join("emulated/copy");
        fs::create_dir_all(&copy).unwrap();
        for (name, text) in [
            ("emulated/disk.ext4", "disk"),
            ("emulated/copy/ramet.db", "new"),
            ("ramet.db", "old"),
            ("ramet.db-wal", "old log"),
            ("api-key", "key"),
            ("emulated/copy/api-key", "the inner daemon's"),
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
