//! A TAP device, which takes and gives frames just as the guest does.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::frame::VIRTIO_BYTES;
use crate::{Link, Malformed, Offloads};

pub struct Tap {
    device: OwnedFd,
    offloads: Option<Offloads>,
}

impl Tap {
    /// Attaches to a device that exists. This opens a path, so it is for the launcher.
    pub fn open(name: &str) -> io::Result<OwnedFd> {
        let name = CString::new(name).ok().filter(|name| {
            // SAFETY: it reads one string.
            name.count_bytes() < libc::IFNAMSIZ && unsafe { libc::if_nametoindex(name.as_ptr()) } != 0
        });
        let name = name.ok_or(Errno::NODEV)?;
        let device =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
        let mut request = libc::ifreq {
            ifr_name: std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |byte| *byte as _)),
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags as _ },
        };
        let header_bytes = VIRTIO_BYTES as libc::c_int;
        // SAFETY: the first request takes one `ifreq`, and the second one `int`.
        let failed = unsafe {
            libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) != 0
                || libc::ioctl(device.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header_bytes) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(device.into()) }
    }

    /// `device` is from [`Tap::open`].
    pub fn new(device: OwnedFd) -> Self {
        Self { device, offloads: None }
    }
}

impl Link for Tap {
    fn mtu(&self) -> u16 {
        1500
    }

    fn event(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }

    fn poll(&mut self, _: Instant, offloads: Offloads) -> bool {
        if self.offloads.replace(offloads) != Some(offloads) {
            let flag = |wanted, flag| if wanted { libc::c_ulong::from(flag) } else { 0 };
            let flags =
                flag(offloads.checksum, libc::TUN_F_CSUM) | flag(offloads.segmentation, libc::TUN_F_TSO4);
            // SAFETY: the argument is a number. The call fails only if the device has been deleted.
            unsafe { libc::ioctl(self.device.as_raw_fd(), libc::TUNSETOFFLOAD, flags) };
        }
        false
    }

    fn send(&mut self, frame: &[IoSlice]) -> Result<(), Malformed> {
        // Any other error is a device that is down, which loses frames as a cable would.
        if rustix::io::writev(&self.device, frame) == Err(Errno::INVAL) { Err(Malformed) } else { Ok(()) }
    }

    /// Asking costs less than mapping a guest's buffer in vain.
    fn may_have_frames(&self) -> bool {
        poll(&mut [PollFd::new(&self.device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    fn receive(&mut self, room: &mut [IoSliceMut]) -> Option<usize> {
        rustix::io::readv(&self.device, room).ok().filter(|length| *length > 0)
    }
}
