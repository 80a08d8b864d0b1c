//! The fields of SFTP's packets: draft-ietf-secsh-filexfer-02, section 3.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::buffer::spare_capacity;

/// What is left of a request.
pub struct Fields<'a>(pub &'a [u8]);

/// A packet being built. Its length field is filled in last.
pub struct Packet(Vec<u8>);

impl<'a> Fields<'a> {
    fn take(&mut self, count: usize) -> io::Result<&'a [u8]> {
        self.0
            .split_off(..count)
            .ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "the request is cut short"))
    }

    fn number(&mut self, bytes: usize) -> io::Result<u64> {
        Ok(self.take(bytes)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    pub fn u8(&mut self) -> io::Result<u8> {
        Ok(self.number(1)? as u8)
    }

    pub fn u32(&mut self) -> io::Result<u32> {
        Ok(self.number(4)? as u32)
    }

    pub fn u64(&mut self) -> io::Result<u64> {
        self.number(8)
    }

    pub fn bytes(&mut self) -> io::Result<&'a [u8]> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    /// A path may hold any bytes, as in Linux.
    pub fn path(&mut self) -> io::Result<&'a Path> {
        Ok(Path::new(OsStr::from_bytes(self.bytes()?)))
    }
}

impl Packet {
    pub fn new(kind: u8, id: u32) -> Self {
        Self(vec![0, 0, 0, 0, kind]).u32(id)
    }

    pub fn u32(mut self, number: u32) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub fn u64(mut self, number: u64) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let mut packet = self.u32(bytes.as_ref().len() as u32);
        packet.0.extend_from_slice(bytes.as_ref());
        packet
    }

    /// Adds, as a string, what one read of at most `length` bytes gives. Also returns how many that were.
    pub fn read_from(self, file: &File, offset: u64, length: usize) -> io::Result<(Self, usize)> {
        let Self(mut bytes) = self.u32(0);
        let start = bytes.len();
        bytes.reserve_exact(length);
        // The buffer may have more room than was asked for.
        let count = rustix::io::pread(file, spare_capacity(&mut bytes), offset)?.min(length);
        bytes.truncate(start + count);
        bytes[start - 4..start].copy_from_slice(&(count as u32).to_be_bytes());
        Ok((Self(bytes), count))
    }

    pub fn finish(mut self) -> Vec<u8> {
        let length = self.0.len() as u32 - 4;
        self.0[..4].copy_from_slice(&length.to_be_bytes());
        self.0
    }
}
