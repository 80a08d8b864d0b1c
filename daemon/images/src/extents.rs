//! Which parts of a sparse file hold data, even where its file system will not say.

use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::{env, io, process};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

type Extents = Vec<Range<u64>>;

pub fn of(file: &File, version: &str) -> io::Result<Extents> {
    let found = find(file)?;
    let shows_no_hole = found.first() == Some(&(0..file.metadata()?.len()));
    Ok(shows_no_hole.then(|| recall(version)).flatten().unwrap_or(found))
}

/// Stores a file's extents in the user's cache, which an emulated host can read. The maps of other
/// versions stay: they are small, and may belong to another installation that is in use.
pub fn remember(file: &File, version: &str) -> io::Result<()> {
    let Some(directory) = cache().filter(|_| recall(version).is_none()) else { return Ok(()) };
    fs::create_dir_all(&directory)?;
    let draft = directory.join(format!("partial.{}", process::id()));
    fs::write(&draft, serde_json::to_vec(&find(file)?)?)?;
    fs::rename(draft, directory.join(version))
}

fn recall(version: &str) -> Option<Extents> {
    serde_json::from_slice(&fs::read(cache()?.join(version)).ok()?).ok()
}

fn cache() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("ramet/extents"))
}

fn find(file: &File) -> io::Result<Extents> {
    let mut extents = Extents::new();
    loop {
        match seek(file, SeekFrom::Data(extents.last().map_or(0, |extent| extent.end))) {
            Ok(start) => extents.push(start..seek(file, SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => return Ok(extents),
            Err(error) => return Err(error.into()),
        }
    }
}
