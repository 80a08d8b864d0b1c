//! Disk work that goes past the guest's page cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::memory::ask_for_huge_pages;
use super::random_below;

const FILE: &str = "/tmp/ramet-load";
const SMALL_BLOCK: usize = 4 << 10;
const LARGE_BLOCK: usize = 1 << 20;
const HUGE_PAGE: usize = 2 << 20;

pub enum Direction {
    Read,
    /// Ends with a flush.
    Write,
}

pub enum Pattern {
    Sequential,
    /// Within what sequential writes have made of the file.
    Random,
}

pub fn transfer(direction: Direction, pattern: Pattern, bytes: u64) -> io::Result<()> {
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).custom_flags(libc::O_DIRECT).open(FILE)?;
    let block = match pattern {
        Pattern::Sequential => LARGE_BLOCK,
        Pattern::Random => SMALL_BLOCK,
    };
    // In a huge page, a block is one piece of the guest's memory. Else it is as many as chance has
    // it, and each is a request of its own to a device that takes only one piece at a time.
    let mut room = vec![0; 2 * HUGE_PAGE];
    let aligned = room.as_ptr().align_offset(HUGE_PAGE);
    ask_for_huge_pages(&mut room[aligned..][..HUGE_PAGE]);
    let buffer = &mut room[aligned..][..block];
    buffer.fill(0xa5);

    let (mut state, block) = (1, block as u64);
    let blocks = file.metadata()?.len() / block;
    for step in 0..bytes.div_ceil(block) {
        let index = match pattern {
            Pattern::Sequential => step,
            Pattern::Random => random_below(&mut state, blocks),
        };
        match direction {
            Direction::Read => file.read_exact_at(buffer, index * block)?,
            Direction::Write => file.write_all_at(buffer, index * block)?,
        }
    }
    match direction {
        Direction::Read => Ok(()),
        Direction::Write => file.sync_data(),
    }
}
