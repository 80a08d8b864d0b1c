//! What KVM counts of a vCPU (Documentation/virt/kvm/api.rst, `KVM_GET_STATS_FD`; from Linux 5.14).
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use kvm_bindings::KVMIO;
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::{_IOC_NONE, ioctl_expr};

const KVM_GET_STATS_FD: libc::Ioctl = ioctl_expr(_IOC_NONE, KVMIO, 0xce, 0);
/// A `kvm_stats_desc` up to its name, and where in it the place of the value is.
const DESCRIPTOR_BYTES: usize = 16;
const VALUE_OFFSET: usize = 8;

/// Each counter's name here, and in KVM.
pub const COUNTERS: [(&str, &str); 2] = [("vcpu.exits", "exits"), ("vcpu.pageFaults", "pf_taken")];

pub struct Stats {
    file: File,
    places: OnceLock<[Option<u64>; COUNTERS.len()]>,
}

impl Stats {
    pub fn of(vcpu: &VcpuFd) -> Option<Self> {
        // SAFETY: the request takes no argument.
        let descriptor = unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_GET_STATS_FD) };
        // SAFETY: it has returned a new descriptor.
        let file = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })?;
        Some(Self { file, places: OnceLock::new() })
    }

    /// The value of `COUNTERS[index]`.
    pub fn read(&self, index: usize) -> Option<u64> {
        let place = self.places.get_or_init(|| COUNTERS.map(|(_, name)| self.find(name)))[index]?;
        let mut value = [0; 8];
        self.file.read_exact_at(&mut value, place).ok().map(|()| u64::from_le_bytes(value))
    }

    fn find(&self, name: &str) -> Option<u64> {
        let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let mut header = [0; 24];
        self.file.read_exact_at(&mut header, 0).ok()?;
        let size = DESCRIPTOR_BYTES + word(&header, 4)? as usize;
        let count = word(&header, 8)? as usize;
        let mut descriptors = vec![0; size * count];
        self.file.read_exact_at(&mut descriptors, word(&header, 16)?.into()).ok()?;
        let is_named =
            |one: &&[u8]| one[DESCRIPTOR_BYTES..].split(|byte| *byte == 0).next() == Some(name.as_bytes());
        let offset = word(descriptors.chunks(size).find(is_named)?, VALUE_OFFSET)?;
        Some(u64::from(word(&header, 20)?) + u64::from(offset))
    }
}
