//! A file that an SFTP client has open.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ramet_archive::write_leaving_holes;
use rustix::fs::OFlags;

use crate::durable::sync_file;
use crate::invalid;

pub struct OpenFile {
    file: File,
    flags: OFlags,
    /// Where the client's writes end, if zeros at that end may have been skipped.
    skipped_to: Option<u64>,
}

impl OpenFile {
    pub fn new(file: File, flags: OFlags) -> Self {
        Self { file, flags, skipped_to: None }
    }

    /// Zeros that extend the file become a hole.
    pub fn write(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(bytes.len() as u64).ok_or_else(|| invalid("the offset is too large"))?;
        let status = self.file.metadata()?;
        let extends = status.is_file() && offset >= status.len() && !bytes.is_empty();
        if !extends || !self.is_writable() || self.flags.contains(OFlags::APPEND) {
            return self.file.write_all_at(bytes, offset);
        }
        write_leaving_holes(&self.file, bytes, offset)?;
        self.skipped_to = self.skipped_to.max(Some(end));
        Ok(())
    }

    /// Gives the file the length that the writes so far have asked for.
    pub fn catch_up(&mut self) -> io::Result<()> {
        match self.skipped_to.take() {
            // Setting the length could cut off what another session has just written further on.
            Some(end) if self.file.metadata()?.len() < end => self.file.write_all_at(&[0], end - 1),
            _ => Ok(()),
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Returns once what was written is on disk.
    pub fn close(mut self) -> io::Result<()> {
        self.catch_up()?;
        if self.is_writable() || self.flags.contains(OFlags::CREATE) {
            sync_file(&self.file)?;
        }
        Ok(())
    }

    fn is_writable(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR)
    }
}

/// Handles a session that ends with the file still open.
impl Drop for OpenFile {
    fn drop(&mut self) {
        let _ = self.catch_up();
    }
}
