//! Disk work that goes past the guest's page cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use super::aio::{self, Direction};
use super::memory::ask_for_huge_pages;
use super::random_below;

const FILE: &str = "/tmp/ramet-load";
const SMALL_BLOCK: usize = 4 << 10;
const LARGE_BLOCK: usize = 1 << 20;
const HUGE_PAGE: usize = 2 << 20;

pub enum Pattern {
    Sequential,
    /// Within what sequential writes have made of the file.
    Random,
}

/// Keeps its queue and its buffers, so that only the first transfer pays for them.
#[derive(Default)]
pub struct Disk {
    queue: Option<aio::Queue>,
    room: Vec<u8>,
}

impl Disk {
    /// Keeps `depth` requests under way. Writing ends with a flush.
    pub fn transfer(
        &mut self,
        direction: Direction,
        pattern: Pattern,
        bytes: u64,
        depth: usize,
    ) -> io::Result<()> {
        if !(1..=aio::MAX_DEPTH).contains(&depth) {
            return Err(io::Error::other(format!("1 to {} requests can be under way", aio::MAX_DEPTH)));
        }
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).custom_flags(libc::O_DIRECT).open(FILE)?;
        let block = match pattern {
            Pattern::Sequential => LARGE_BLOCK,
            Pattern::Random => SMALL_BLOCK,
        };
        let buffers = buffers(&mut self.room, block * depth);

        let mut state = 1;
        let block_bytes = block as u64;
        let blocks = file.metadata()?.len() / block_bytes;
        let offsets = (0..bytes.div_ceil(block_bytes)).map(|step| match pattern {
            Pattern::Sequential => step * block_bytes,
            Pattern::Random => random_below(&mut state, blocks) * block_bytes,
        });
        let queue = match self.queue.take() {
            Some(queue) => queue,
            None => aio::Queue::new()?,
        };
        self.queue = Some(queue.run(&file, direction, buffers, block, offsets)?);
        match direction {
            Direction::Read => Ok(()),
            Direction::Write => file.sync_data(),
        }
    }
}

/// In a huge page, a block is one piece of the guest's memory. Else it is as many as chance has it, and
/// each is a request of its own to a device that takes only one piece at a time.
fn buffers(room: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    let whole_pages = bytes.next_multiple_of(HUGE_PAGE);
    let is_new = room.len() < whole_pages + HUGE_PAGE;
    if is_new {
        *room = vec![0; whole_pages + HUGE_PAGE];
    }
    let aligned = room.as_ptr().align_offset(HUGE_PAGE);
    let pages = &mut room[aligned..][..whole_pages];
    if is_new {
        ask_for_huge_pages(pages);
        pages.fill(0xa5);
    }
    &mut pages[..bytes]
}
