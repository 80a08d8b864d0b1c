//! Unix sockets at paths of any length.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

/// What fits in `sun_path`, less its final zero.
const MAX_PATH_BYTES: usize = 107;

pub fn connect(path: &Path) -> io::Result<UnixStream> {
    with_short_path(path, |path| UnixStream::connect(path))
}

pub fn bind(path: &Path) -> io::Result<UnixListener> {
    with_short_path(path, |path| UnixListener::bind(path))
}

/// Reaches a long path through a descriptor of its directory.
pub fn with_short_path<T>(path: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if path.as_os_str().len() > MAX_PATH_BYTES => {
            let directory = File::open(parent)?;
            action(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
        }
        _ => action(path),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_socket_under_a_long_path_is_reached() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("long name ".repeat(20));
        std::fs::create_dir(&directory).unwrap();
        let listener = super::bind(&directory.join("s")).unwrap();
        let _client = super::connect(&directory.join("s")).unwrap();
        assert!(listener.accept().is_ok());
    }
}
