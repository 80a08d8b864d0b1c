//! Larger kernel buffers for a stream that turns out to carry much data.
//!
//! Each time that a buffer fills or empties costs a switch of processes, or an exit and an interrupt. Most
//! streams carry little, and keep the small buffers that Linux gives them.

use std::os::fd::{AsFd, AsRawFd};

use ramet_protocol::limits::{VSOCK_BULK_THRESHOLD_BYTES, VSOCK_BULK_WINDOW_BYTES};

/// Two frames, or two SFTP packets.
const PIPE_BYTES: usize = 512 << 10;
/// From `linux/vm_sockets.h`.
const SO_VM_SOCKETS_BUFFER_SIZE: libc::c_int = 0;
const SO_VM_SOCKETS_BUFFER_MAX_SIZE: libc::c_int = 2;

/// Counts the bytes that one socket or pipe has carried.
#[derive(Default)]
pub struct Traffic(usize);

impl Traffic {
    pub fn is_bulk(&self) -> bool {
        self.0 >= VSOCK_BULK_THRESHOLD_BYTES as usize
    }

    /// The credit window grows in both directions. Anything but a vsock stays as it is.
    #[allow(unsafe_code)]
    pub fn count_on_socket(&mut self, socket: impl AsFd, bytes: usize) {
        if !self.becomes_bulk(bytes) {
            return;
        }
        let fd = socket.as_fd().as_raw_fd();
        let size = u64::from(VSOCK_BULK_WINDOW_BYTES);
        for option in [SO_VM_SOCKETS_BUFFER_MAX_SIZE, SO_VM_SOCKETS_BUFFER_SIZE] {
            // SAFETY: the pointer and the length describe `size`, which outlives the call.
            unsafe {
                libc::setsockopt(
                    fd,
                    libc::AF_VSOCK,
                    option,
                    (&raw const size).cast(),
                    size_of_val(&size) as _,
                )
            };
        }
    }

    /// A terminal stays as it is, and so does a pipe that its program has made larger.
    pub fn count_on_pipe(&mut self, pipe: impl AsFd, bytes: usize) {
        if self.becomes_bulk(bytes)
            && rustix::pipe::fcntl_getpipe_size(&pipe).is_ok_and(|size| size < PIPE_BYTES)
        {
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, PIPE_BYTES);
        }
    }

    fn becomes_bulk(&mut self, bytes: usize) -> bool {
        let was_bulk = self.is_bulk();
        self.0 = self.0.saturating_add(bytes);
        self.is_bulk() && !was_bulk
    }
}

#[cfg(test)]
mod tests {
    use rustix::pipe::{fcntl_getpipe_size, pipe};

    use super::*;

    #[test]
    fn a_pipe_grows_only_once_it_has_carried_much() {
        let (reader, _writer) = pipe().unwrap();
        let mut traffic = Traffic::default();
        traffic.count_on_pipe(&reader, VSOCK_BULK_THRESHOLD_BYTES as usize - 1);
        assert!(fcntl_getpipe_size(&reader).unwrap() < PIPE_BYTES);
        traffic.count_on_pipe(&reader, 1);
        assert_eq!(fcntl_getpipe_size(&reader), Ok(PIPE_BYTES));
    }
}
