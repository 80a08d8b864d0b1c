//! Linux's native asynchronous I/O, with which one thread keeps several requests under way.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

pub const MAX_DEPTH: usize = 64;

/// With the values of `IOCB_CMD_PREAD` and `IOCB_CMD_PWRITE`.
#[derive(Clone, Copy)]
pub enum Direction {
    Read = 0,
    Write = 1,
}

/// `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    data: u64,
    request: u64,
    result: i64,
    second_result: i64,
}

pub struct Queue(libc::c_ulong);

impl Queue {
    pub fn new() -> io::Result<Self> {
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes only to `context`.
        checked(unsafe { libc::syscall(libc::SYS_io_setup, MAX_DEPTH, &raw mut context) })?;
        Ok(Self(context))
    }

    /// Transfers a block at each offset, with a request under way for each block of `buffers`. After a
    /// failure the queue is dropped, which waits for the requests that still use those.
    pub fn run(
        self,
        file: &File,
        direction: Direction,
        buffers: &mut [u8],
        block: usize,
        mut offsets: impl Iterator<Item = u64>,
    ) -> io::Result<Self> {
        let mut free: Vec<u64> =
            buffers.chunks_exact_mut(block).map(|buffer| buffer.as_mut_ptr() as u64).collect();
        let depth = free.len();
        loop {
            let mut requests = Vec::new();
            while let Some(&buffer) = free.last()
                && let Some(offset) = offsets.next()
            {
                free.pop();
                // SAFETY: it consists of integers.
                let mut request: libc::iocb = unsafe { mem::zeroed() };
                request.aio_data = buffer;
                request.aio_lio_opcode = direction as u16;
                request.aio_fildes = file.as_raw_fd().cast_unsigned();
                request.aio_buf = buffer;
                request.aio_nbytes = block as u64;
                request.aio_offset = offset.cast_signed();
                requests.push(request);
            }
            // SAFETY: each request has a block of `buffers` to itself, and none outlasts this function.
            unsafe { self.submit(&mut requests) }?;
            if free.len() == depth {
                return Ok(self);
            }
            for event in self.completions(&mut [Event::default(); MAX_DEPTH])? {
                match event.result {
                    error @ ..0 => return Err(io::Error::from_raw_os_error(-error as i32)),
                    bytes if bytes as usize != block => return Err(io::ErrorKind::UnexpectedEof.into()),
                    _ => free.push(event.data),
                }
            }
        }
    }

    /// # Safety
    ///
    /// Nothing else may use a request's buffer until that has completed, or the queue is dropped.
    unsafe fn submit(&self, requests: &mut [libc::iocb]) -> io::Result<()> {
        let pointers: Vec<*mut libc::iocb> = requests.iter_mut().map(ptr::from_mut).collect();
        let mut rest = &pointers[..];
        while !rest.is_empty() {
            // SAFETY: the kernel copies the requests, and the caller answers for their buffers.
            let taken = unsafe { libc::syscall(libc::SYS_io_submit, self.0, rest.len(), rest.as_ptr()) };
            rest = &rest[checked(taken)?..];
        }
        Ok(())
    }

    /// Waits for one at least.
    fn completions<'a>(&self, events: &'a mut [Event]) -> io::Result<&'a [Event]> {
        let no_timeout = ptr::null::<libc::timespec>();
        // SAFETY: the kernel writes at most as many events as there is room for.
        let count = unsafe {
            libc::syscall(
                libc::SYS_io_getevents,
                self.0,
                1_usize,
                events.len(),
                events.as_mut_ptr(),
                no_timeout,
            )
        };
        Ok(&events[..checked(count)?])
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the context is this value's own.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.0) };
    }
}

fn checked(result: libc::c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_offset_gets_one_block_and_a_read_past_the_end_fails() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let run = |direction, offsets: &[u64]| {
            Queue::new()?.run(file.as_file(), direction, &mut [b'x'; 4], 2, offsets.iter().copied()).map(drop)
        };
        run(Direction::Write, &[6, 0, 3]).unwrap();
        assert_eq!(std::fs::read(file.path()).unwrap(), b"xx\0xx\0xx");
        assert_eq!(run(Direction::Read, &[0, 7]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
