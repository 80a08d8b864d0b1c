//! The guest's parts as a package brings them. Neither dpkg nor a container's layers keep a file's
//! holes, and the default image is 8 GiB of little else. So the images come in a sparse archive, which
//! is unpacked into the user's cache on first use.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use ramet_protocol::parts::{self, GUEST_DIR_VARIABLE};

const ARCHIVE: &str = "images.tar";

/// If the parts are packed, runs this command line again in this process, with them unpacked.
pub fn restart_unpacked() -> Result<()> {
    let packed = parts::guest_dir();
    if !packed.join(ARCHIVE).exists() {
        return Ok(());
    }
    let cache = cache().context("cannot find a directory for the guest's images; set RAMET_CACHE")?;
    let unpacked = unpack(&packed, &cache).with_context(|| {
        format!("cannot unpack {} into {}", packed.join(ARCHIVE).display(), cache.display())
    })?;
    let mut again = Command::new(env::current_exe().context("cannot find this program's file")?);
    Err(again.args(env::args_os().skip(1)).env(GUEST_DIR_VARIABLE, unpacked).exec())
        .context("cannot run this program again")
}

fn cache() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path::absolute(variable("RAMET_CACHE").or_else(|| Some(caches()?.join("ramet")))?).ok()
}

/// Returns a directory that has the archive's files, and a link to each of the other parts.
fn unpack(packed: &Path, cache: &Path) -> Result<PathBuf> {
    let archive = packed.join(ARCHIVE);
    let mut others = packed.read_dir()?.map(|part| Ok(part?.file_name())).collect::<io::Result<Vec<_>>>()?;
    others.retain(|name| name != ARCHIVE);
    others.sort();
    let file = fs::metadata(&archive)?;
    let mut key = DefaultHasher::new();
    (packed, &others, file.len(), file.modified()?).hash(&mut key);
    let unpacked = cache.join(format!("parts-{:016x}", key.finish()));
    if unpacked.exists() {
        return Ok(unpacked);
    }

    fs::create_dir_all(cache)?;
    let draft = tempfile::tempdir_in(cache)?;
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--no-same-owner", "--file=-"]).current_dir(&draft);
    let tar = tar.stdin(File::open(&archive)?).output().context("cannot run tar")?;
    ensure!(tar.status.success(), "{}", String::from_utf8_lossy(&tar.stderr).lines().next().unwrap_or("tar"));
    for image in draft.path().read_dir()? {
        File::open(image?.path())?.sync_all()?;
    }
    others.iter().try_for_each(|name| symlink(packed.join(name), draft.path().join(name)))?;
    match fs::rename(&draft, &unpacked) {
        Err(error) if !unpacked.exists() => Err(error.into()),
        // Perhaps by another command, which was faster.
        _ => Ok(unpacked),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    fn pack(packed: &Path, text: &str) {
        let image = File::create(packed.join("default.img")).unwrap();
        image.write_all_at(text.as_bytes(), 1 << 30).unwrap();
        let arguments = ["--create", "--sparse", "--remove-files", "--file", ARCHIVE, "default.img"];
        assert!(Command::new("tar").args(arguments).current_dir(packed).status().unwrap().success());
    }

    #[test]
    fn images_are_unpacked_with_their_holes_and_again_only_for_a_new_archive() {
        let packed = tempfile::tempdir().unwrap();
        let cache = tempfile::tempdir().unwrap();
        fs::write(packed.path().join("vmlinux"), "kernel").unwrap();
        let unpacked = || unpack(packed.path(), cache.path()).unwrap();
        let image = || fs::metadata(unpacked().join("default.img")).unwrap();

        pack(packed.path(), "old");
        assert_eq!(fs::read(unpacked().join("vmlinux")).unwrap(), b"kernel");
        assert!(!unpacked().join(ARCHIVE).exists());
        assert!(image().blocks() * 512 < 1 << 20);
        assert_eq!(image().ino(), image().ino());

        pack(packed.path(), &"n".repeat(1 << 16));
        assert_eq!(image().len(), (1 << 30) + (1 << 16));
    }

    #[test]
    fn a_damaged_archive_leaves_nothing_in_the_cache() {
        let packed = tempfile::tempdir().unwrap();
        let cache = tempfile::tempdir().unwrap();
        fs::write(packed.path().join(ARCHIVE), [7; 10240]).unwrap();
        assert!(unpack(packed.path(), cache.path()).is_err());
        assert_eq!(cache.path().read_dir().unwrap().count(), 0);
    }
}
