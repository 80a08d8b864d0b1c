//! Where the programs under test and the checkout are.

use std::path::{Path, PathBuf};

/// A file of the checkout.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Where the programs and `guest/` are: `$RAMET_TEST_PROGRAMS`, or else where `make` leaves them.
pub fn programs() -> PathBuf {
    let chosen = std::env::var_os("RAMET_TEST_PROGRAMS").map(PathBuf::from);
    let directory = chosen.unwrap_or_else(|| source("target/x86_64-unknown-linux-gnu/release"));
    assert!(directory.join("guest/initrd").exists(), "{} is not built; run make", directory.display());
    directory
}

pub fn guest_file(name: &str) -> PathBuf {
    programs().join("guest").join(name)
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
