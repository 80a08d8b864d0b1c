//! Read-only copies of the kernel, initrd and images in the data directory, which a VMM can link
//! into each VM's folder instead of copying them.

use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use ramet_base::error::{Context, Error, Result};
use ramet_base::home::Home;
use ramet_base::layout::unless_missing;
use ramet_base::locked;
use ramet_protocol::parts;
use ramet_protocol::size::Size;

use crate::extents;

/// The default image at each size that it comes in, largest first. A guest can only grow one.
const IMAGES: [&str; 2] = ["default.img", "default-small.img"];
const PAGE_BYTES: usize = 4096;
const CHUNK_BYTES: u64 = 1 << 20;

/// Only first uses wait here, and they need the same files.
static IMPORTING: Mutex<()> = Mutex::new(());

pub fn kernel(home: &Home) -> Result<PathBuf> {
    import(&parts::kernel()?, &home.parts())
}

pub fn initrd(home: &Home) -> Result<PathBuf> {
    import(&parts::initrd()?, &home.parts())
}

pub fn default_image(home: &Home, disk: Size) -> Result<PathBuf> {
    import(&default_image_source(disk)?, &home.parts())
}

/// The largest form of the default image that fits on a disk.
pub fn default_image_source(disk: Size) -> Result<PathBuf> {
    let mut least = Size::default();
    for name in IMAGES {
        let image = parts::guest_file(name)?;
        least = Size(fs::metadata(&image)?.len());
        if least <= disk {
            return Ok(image);
        }
    }
    Err(Error::bad_request(format!("the default image needs a disk of at least {least}, not {disk}")))
}

/// Call it before starting an emulated host. That sees this host's files without their holes, and
/// would read gigabytes of zeros to import an image, so this leaves it a map.
pub fn map_images() {
    for image in IMAGES.iter().filter_map(|name| parts::guest_file(name).ok()) {
        // Without a map the import is slow, but right.
        let _ = version(&image).and_then(|version| extents::remember(&File::open(&image)?, &version));
    }
}

/// A name for the file as it is now: `NAME@LENGTH-TIME`.
pub fn version(path: &Path) -> io::Result<String> {
    let name = path.file_name().unwrap_or_default().display();
    let file = fs::metadata(path)?;
    Ok(format!("{name}@{}-{}.{:09}", file.len(), file.mtime(), file.mtime_nsec()))
}

/// Removes the other versions of a file. VMs that use one have their own link to it.
fn remove_others(directory: &Path, version: &str) -> io::Result<()> {
    let stem = |name: &str| name.rsplit_once('@').map(|(stem, _)| stem.to_owned());
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        if name != version && stem(&name.to_string_lossy()) == stem(version) {
            fs::remove_file(directory.join(name))?;
        }
    }
    Ok(())
}

fn import(source: &Path, directory: &Path) -> Result<PathBuf> {
    let import = || -> io::Result<PathBuf> {
        let version = version(source)?;
        let path = directory.join(&version);
        if path.exists() {
            return Ok(path);
        }
        let _lock = locked(&IMPORTING);
        if !path.exists() {
            let draft = directory.join("partial");
            let source = File::open(source)?;
            let copied = copy(&source, &extents::of(&source, &version)?, &draft, |_| Ok(()))
                .and_then(|()| fs::rename(&draft, &path));
            copied.inspect_err(|_| drop(fs::remove_file(&draft)))?;
            remove_others(directory, &version)?;
        }
        Ok(path)
    };
    import().context(format!("cannot import {}", source.display()))
}

/// Makes a read-only copy that is safe on disk, with a hole for every page of zeros. `step` is told
/// the length of each piece, and can end the copy.
pub fn copy(
    source: &File,
    extents: &[Range<u64>],
    path: &Path,
    mut step: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<()> {
    unless_missing(fs::remove_file(path))?;
    let copy = File::create_new(path)?;
    copy.set_len(source.metadata()?.len())?;
    let mut buffer = vec![0; CHUNK_BYTES as usize];
    for extent in extents {
        for offset in extent.clone().step_by(CHUNK_BYTES as usize) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(extent.end - offset) as usize];
            source.read_exact_at(chunk, offset)?;
            let is_hole: Vec<_> =
                chunk.chunks(PAGE_BYTES).map(|page| *page == [0; PAGE_BYTES][..page.len()]).collect();
            let mut start = 0;
            for run in is_hole.chunk_by(PartialEq::eq) {
                let end = chunk.len().min(start + run.len() * PAGE_BYTES);
                if !run[0] {
                    copy.write_all_at(&chunk[start..end], offset + start as u64)?;
                }
                start = end;
            }
            step(chunk.len() as u64)?;
        }
    }
    copy.set_permissions(Permissions::from_mode(0o444))?;
    copy.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_import_is_an_equal_sparse_and_read_only_copy() {
        let from = tempfile::tempdir().unwrap();
        let to = tempfile::tempdir().unwrap();
        let source = from.path().join("image");
        let file = File::create(&source).unwrap();
        file.write_all_at(&[0; 1 << 20], 0).unwrap();
        file.write_all_at(b"middle", 3 << 20).unwrap();
        file.write_all_at(b"end", 8 << 20).unwrap();

        let copy = import(&source, to.path()).unwrap();
        assert!(fs::read(&copy).unwrap() == fs::read(&source).unwrap());
        let copy = fs::metadata(copy).unwrap();
        assert!(copy.permissions().readonly());
        assert!(copy.blocks() * 512 < 1 << 19);
    }

    #[test]
    fn a_part_is_imported_again_only_when_it_changes() {
        let from = tempfile::tempdir().unwrap();
        let to = tempfile::tempdir().unwrap();
        let source = from.path().join("initrd");
        fs::write(&source, "old").unwrap();
        let inode = || fs::metadata(import(&source, to.path()).unwrap()).unwrap().ino();
        assert_eq!(inode(), inode());

        fs::write(&source, "newer").unwrap();
        assert_eq!(fs::read(import(&source, to.path()).unwrap()).unwrap(), b"newer");
        assert_eq!(fs::read_dir(to.path()).unwrap().count(), 1);
    }
}
