//! JSON that people write: a `--config` file, or a request's body.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ramet_protocol::limits::MAX_VMM_REQUEST_BYTES;
use ramet_protocol::text;
use ramet_protocol::vmm::Boot;
use ramet_snapshot::Context;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Relative paths in the file start from its directory.
pub fn read(path: &Path) -> Result<Boot> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_VMM_REQUEST_BYTES as u64).read_to_end(&mut bytes));
    read.doing(format_args!("read {}", path.display()))?;
    let mut boot: Boot =
        parse(&bytes).map_err(|error| error.during(format_args!("read {}", path.display())))?;
    for file in [&mut boot.kernel, &mut boot.initrd, &mut boot.disk].into_iter().flatten() {
        *file = path.with_file_name("").join(&file);
    }
    Ok(boot)
}

/// Nothing at all means `{}`.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let json =
        text::decode_utf8(bytes).map_err(|error| Error::bad_request(format_args!("bad JSON: {error}")))?;
    let json = if matches!(json.trim_ascii(), "" | "null") { "{}" } else { json };
    serde_json::from_str(json).map_err(|error| Error::bad_request(format_args!("bad JSON: {error}")))
}

#[cfg(test)]
mod tests {
    use ramet_protocol::size::{GIB, Size};

    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("vm.json");
        std::fs::write(&path, "\u{feff}{\r\n\"kernel\": \"vmlinux\",\r\n\"memory\": \"2gb\"\r\n}\r\n")
            .unwrap();
        let boot = read(&path).unwrap();
        assert_eq!((boot.kernel, boot.memory), (Some(directory.path().join("vmlinux")), Some(Size(2 * GIB))));
    }

    #[test]
    fn an_unknown_field_is_named_with_its_line() {
        let message = parse::<Boot>(b"{\n\"vcpus\": 2}").unwrap_err().to_string();
        assert!(message.contains("`vcpus`") && message.contains("line 2"), "{message}");
    }
}
