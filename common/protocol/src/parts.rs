//! Where the guest's parts and the other programs are installed.

use std::env;
use std::path::{Path, PathBuf};

/// Names the directory of the guest's parts, in place of the search.
pub const GUEST_DIR_VARIABLE: &str = "RAMET_GUEST_DIR";
/// The same for the web page's files.
pub const PAGE_DIR_VARIABLE: &str = "RAMET_UI_DIR";

#[derive(Debug, thiserror::Error)]
#[error("{} is missing; {remedy}", path.display())]
pub struct Missing {
    pub path: PathBuf,
    pub remedy: &'static str,
}

/// `$RAMET_GUEST_DIR`, else `guest` beside this executable, else `../lib/ramet/guest` from it.
pub fn guest_dir() -> PathBuf {
    directory(GUEST_DIR_VARIABLE, "guest")
}

/// `$RAMET_UI_DIR`, else `ui` beside this executable, else `../lib/ramet/ui` from it.
pub fn page_dir() -> PathBuf {
    directory(PAGE_DIR_VARIABLE, "ui")
}

/// A file in [`guest_dir`].
pub fn guest_file(name: &str) -> Result<PathBuf, Missing> {
    present(guest_dir().join(name), "run make, or set RAMET_GUEST_DIR to the guest's parts")
}

pub fn kernel() -> Result<PathBuf, Missing> {
    guest_file("vmlinux")
}

pub fn initrd() -> Result<PathBuf, Missing> {
    guest_file("initrd")
}

pub fn default_image() -> Result<PathBuf, Missing> {
    guest_file("default.img")
}

pub fn vmm() -> Result<PathBuf, Missing> {
    present(programs_dir().join("ramet-vmm"), "run make, or install it beside ramet")
}

pub fn fetcher() -> Result<PathBuf, Missing> {
    present(programs_dir().join("ramet-fetch"), "run make, or install it beside ramet")
}

/// The kernel has resolved any symbolic link in the executable's path.
fn programs_dir() -> PathBuf {
    env::current_exe().ok().and_then(|path| Some(path.parent()?.to_owned())).unwrap_or_default()
}

fn directory(variable: &str, name: &str) -> PathBuf {
    match env::var_os(variable).filter(|value| !value.is_empty()) {
        Some(named) => std::path::absolute(&named).unwrap_or_else(|_| named.into()),
        None => search(&programs_dir(), name),
    }
}

fn search(programs: &Path, name: &str) -> PathBuf {
    let beside = programs.join(name);
    let installed = programs.with_file_name("lib").join("ramet").join(name);
    if !beside.is_dir() && installed.is_dir() { installed } else { beside }
}

fn present(path: PathBuf, remedy: &'static str) -> Result<PathBuf, Missing> {
    if path.is_file() { Ok(path) } else { Err(Missing { path, remedy }) }
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn parts_beside_the_executable_come_before_installed_ones() {
        let prefix = tempfile::tempdir().unwrap();
        let programs = prefix.path().join("bin");
        assert_eq!(super::search(&programs, "guest"), programs.join("guest"));
        for directory in [prefix.path().join("lib/ramet/guest"), programs.join("guest")] {
            fs::create_dir_all(&directory).unwrap();
            assert_eq!(super::search(&programs, "guest"), directory);
        }
    }
}
