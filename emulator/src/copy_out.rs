//! Copies the daemon's data off an emulated host's disk.

use std::path::Path;

use ramet_protocol::parts;

use crate::daemon::{disk_path, inner_home};
use crate::disk::Disk;
use crate::error::{Context, Error, Result};
use crate::host::Host;
use crate::job::{Job, Kind};

/// Layers are sparse, and folders share them by hard link. The arguments are the source, the
/// destination, and the names to leave out with spaces between them.
const COPY: &str = r#"
    [ -d "$1" ] || exit 0
    cd "$1" || exit
    destination=$2 left_out=" $3 "
    set --
    for name in *; do
        case $left_out in *" $name "*) ;; *) [ ! -e "$name" ] || set -- "$@" "$name" ;; esac
    done
    [ $# = 0 ] || cp --recursive --preserve=mode,timestamps,links --sparse=always -- "$@" "$destination""#;

/// Fills the empty directory `destination` with what the daemon of `home` has stored in its emulated
/// host, but for the names that are `left_out`. The caller holds the lock of `home`.
pub fn copy_out(home: &Path, destination: &Path, left_out: &[&str]) -> Result<()> {
    let kernel = parts::kernel().cannot("start an emulated host")?;
    let destination = destination.canonicalize().cannot(format_args!("find {}", destination.display()))?;
    let args =
        ["-c".into(), COPY.into(), "sh".into(), inner_home(), destination.clone(), left_out.join(" ").into()];
    let mut job = Job::new(Kind::Daemon, "/bin/sh".into(), args.map(Into::into).into());
    job.writable.push(destination.into());
    let disk = Disk::persistent(&disk_path(home))?;
    match Host::start(&kernel, 1, &job, &[disk], &[])?.supervise(&mut std::io::stderr())? {
        0 => Ok(()),
        status => Err(Error(format!("the copy from the emulated host's disk ended with status {status}"))),
    }
}
