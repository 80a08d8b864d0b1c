//! A file that is verified and rewritten past the page cache. Only memory knows what it should hold,
//! so a disk from another moment than its memory shows too.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::pattern::{PAGE_BYTES, Page};
use crate::cannot;
use crate::load::random_below;

const DIRECTORY: &str = "/var/tmp";
const PAGES: u32 = 32;
const WRITES_PER_PASS: u32 = 8;

pub struct Disk {
    file: File,
    versions: [u32; PAGES as usize],
    random: u64,
}

impl Disk {
    pub fn new() -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_DIRECT | libc::O_TMPFILE);
        let file = options.open(DIRECTORY).map_err(cannot("make a file for direct I/O"))?;
        let mut disk = Self { file, versions: [0; PAGES as usize], random: 1 };
        (0..PAGES).try_for_each(|number| disk.rewrite(number))?;
        Ok(disk)
    }

    pub fn pass(&mut self) -> io::Result<()> {
        let mut page = Page::new(0, 0);
        for (number, version) in (0..).zip(self.versions) {
            self.file.read_exact_at(&mut page.0, offset(number)).map_err(cannot("read its file"))?;
            page.verify(number, version, "disk")?;
        }
        for _ in 0..WRITES_PER_PASS {
            // Some pages change much less often than others.
            let bound = random_below(&mut self.random, PAGES.into()) + 1;
            let number = random_below(&mut self.random, bound);
            self.rewrite(number as u32)?;
        }
        Ok(())
    }

    fn rewrite(&mut self, number: u32) -> io::Result<()> {
        let version = &mut self.versions[number as usize];
        *version = version.wrapping_add(1);
        self.file
            .write_all_at(&Page::new(number, *version).0, offset(number))
            .map_err(cannot("write its file"))
    }
}

fn offset(number: u32) -> u64 {
    u64::from(number) * PAGE_BYTES as u64
}
