//! Updating the small files that tell a guest who it is.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

use crate::cannot;

/// Writes in place, which needs no free space and waits for no disk.
pub fn overwrite(path: impl AsRef<Path>, text: &str) -> io::Result<()> {
    let path = path.as_ref();
    let write = || {
        let file = fs::OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
        file.write_all_at(text.as_bytes(), 0)?;
        if file.metadata()?.len() > text.len() as u64 { file.set_len(text.len() as u64) } else { Ok(()) }
    };
    write().map_err(cannot(format_args!("write {}", path.display())))
}
