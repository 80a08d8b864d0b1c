//! Copying, weighing and evicting VMs' files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Advice, SeekFrom, fadvise, seek};
use rustix::io::Errno;
use tempfile::TempDir;

pub fn scratch_in(parent: &Path) -> Result<TempDir> {
    let made = TempDir::with_prefix_in("ramet-bench-", parent);
    made.with_context(|| format!("cannot make a directory in {}", parent.display()))
}

/// The parts of a file that are not holes.
pub fn extents(path: &Path) -> Result<Vec<Range<u64>>> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let mut extents: Vec<Range<u64>> = Vec::new();
    loop {
        let start = match seek(&file, SeekFrom::Data(extents.last().map_or(0, |last| last.end))) {
            Err(Errno::NXIO) => return Ok(extents),
            start => start?,
        };
        extents.push(start..seek(&file, SeekFrom::Hole(start))?);
    }
}

pub fn copy_sparse(from: &Path, to: &Path) -> Result<()> {
    copy_extents(from, to, &extents(from)?)
}

/// Copies in the kernel, and leaves the rest as holes.
pub fn copy_extents(from: &Path, to: &Path, extents: &[Range<u64>]) -> Result<()> {
    let copy = || -> io::Result<()> {
        let source = File::open(from)?;
        let mut target = File::create(to)?;
        target.set_len(source.metadata()?.len())?;
        for &Range { start, end } in extents {
            seek(&source, SeekFrom::Start(start))?;
            seek(&target, SeekFrom::Start(start))?;
            io::copy(&mut (&source).take(end - start), &mut target)?;
        }
        Ok(())
    };
    copy().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

/// Drops every file under `directory` from the page cache.
pub fn evict(directory: &Path) -> Result<()> {
    for path in files_under(directory)? {
        let file = File::open(path)?;
        // Dirty pages would stay.
        file.sync_all()?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

/// The space that some files take, by inode and time of writing, so that links count once.
pub struct Usage(BTreeMap<(u64, i64, i64), u64>);

impl Usage {
    pub fn of(directories: &[&Path]) -> Result<Self> {
        let mut files = BTreeMap::new();
        for directory in directories {
            for file in files_under(directory)?.iter().filter_map(|path| path.metadata().ok()) {
                files.insert((file.ino(), file.mtime(), file.mtime_nsec()), file.blocks() * 512);
            }
        }
        Ok(Self(files))
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn bytes_not_in(&self, earlier: &Self) -> u64 {
        self.0.iter().filter(|(file, _)| !earlier.0.contains_key(file)).map(|(_, bytes)| bytes).sum()
    }
}

pub fn files_under(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => files.extend(files_under(&entry.path())?),
            kind if kind.is_file() => files.push(entry.path()),
            _ => {}
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_copy_has_the_same_bytes_and_keeps_the_holes() {
        let directory = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| directory.path().join(name));
        let file = File::create(&from).unwrap();
        file.set_len(8 << 20).unwrap();
        [5, 3 << 20].into_iter().for_each(|offset| file.write_all_at(b"data", offset).unwrap());
        copy_sparse(&from, &to).unwrap();
        assert!(fs::read(from).unwrap() == fs::read(&to).unwrap());
        assert!(to.metadata().unwrap().blocks() * 512 < 8 << 20);
    }

    #[test]
    fn a_link_to_an_earlier_file_is_not_counted_as_written() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let usage = || Usage::of(&[directory.path()]).unwrap();
        fs::write(path("old"), [1; 8192]).unwrap();
        let earlier = usage();
        fs::hard_link(path("old"), path("link")).unwrap();
        assert_eq!(usage().bytes_not_in(&earlier), 0);
        fs::write(path("new"), [1; 8192]).unwrap();
        assert_eq!(usage().bytes_not_in(&earlier), earlier.bytes());
    }
}
