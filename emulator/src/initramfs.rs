//! Writes an initramfs: an uncompressed cpio archive in the "newc" format, which the kernel's
//! Documentation/driver-api/early-userspace/buffer-format.rst describes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

/// An archive in memory, so that no file is left behind however the supervisor ends.
pub struct Initramfs(File);

impl Initramfs {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("initramfs", MemfdFlags::CLOEXEC)?.into()))
    }

    pub fn add_directory(&mut self, name: &str) -> io::Result<()> {
        self.add(name, libc::S_IFDIR | 0o755, 0, io::empty())
    }

    pub fn add_bytes(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.add(name, libc::S_IFREG | 0o755, bytes.len() as u64, bytes)
    }

    pub fn add_program(&mut self, name: &str, source: &Path) -> io::Result<()> {
        let file = File::open(source)?;
        self.add(name, libc::S_IFREG | 0o755, file.metadata()?.len(), file)
    }

    pub fn finish(mut self) -> io::Result<File> {
        self.add("TRAILER!!!", 0, 0, io::empty())?;
        Ok(self.0)
    }

    fn add(&mut self, name: &str, mode: u32, size: u64, content: impl Read) -> io::Result<()> {
        let size32 = u32::try_from(size).map_err(io::Error::other)?;
        let links = 1;
        let name_size = name.len() as u32 + 1;
        let fields = [0, mode, 0, 0, links, 0, size32, 0, 0, 0, 0, name_size, 0];
        let head = fields.map(|field| format!("{field:08x}")).concat();
        write!(self.0, "070701{head}{name}\0")?;
        self.align()?;
        if io::copy(&mut content.take(size), &mut self.0)? != size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.align()
    }

    fn align(&mut self) -> io::Result<()> {
        let position = self.0.stream_position()? as usize;
        self.0.write_all(&[0; 3][..position.next_multiple_of(4) - position])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_contents_are_padded_to_four_bytes() {
        let mut archive = Initramfs::new().unwrap();
        archive.add_bytes("ab", b"12345").unwrap();
        let mut file = archive.finish().unwrap();
        file.rewind().unwrap();
        let text = io::read_to_string(file).unwrap();
        assert_eq!((&text[14..22], &text[54..62], &text[94..102]), ("000081ed", "00000005", "00000003"));
        assert_eq!(&text[110..130], concat!("ab\0\0\0\0", "12345\0\0\0", "070701"));
        assert!(text.ends_with("TRAILER!!!\0\0\0\0"));
    }
}
