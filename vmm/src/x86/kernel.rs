//! Recognising a kernel image and loading it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use linux_loader::loader::bootparam::setup_header;
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use ramet_devices::GuestRam;
use ramet_snapshot::Context;
use vm_memory::GuestAddress;

use super::layout;
use crate::{Error, Result};

const SETUP_MAGIC: &[u8; 4] = b"HdrS";
/// A bzImage's 64-bit entry point, from its load address (boot.rst, "64-bit Boot Protocol").
const ENTRY_64: u64 = 0x200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Vmlinux,
    BzImage,
}

pub struct Loaded {
    pub entry: GuestAddress,
    /// The end of what the kernel needs before it has read its memory map.
    pub end: u64,
    pub header: setup_header,
}

/// Tells a kernel from any other file, by its first page.
pub fn recognise(file: &File) -> Result<Format> {
    let length = file.metadata().doing("examine the kernel")?.len();
    let mut head = [0; 4096];
    let not_a_kernel = || Error::bad_request("it is neither an x86-64 vmlinux nor a 64-bit bzImage");
    file.read_exact_at(&mut head, 0).map_err(|_| not_a_kernel())?;
    let number = |at: u64, size: usize| {
        let bytes = head.get(at as usize..).and_then(|rest| rest.get(..size)).unwrap_or_default();
        bytes.iter().rev().fold(0u64, |value, byte| value << 8 | u64::from(*byte))
    };
    let (format, needed) = if head.starts_with(b"\x7fELF\x02") && number(18, 2) == 62 {
        // A program is an ELF file too, but is not linked into the top half of the address space.
        let segments = || (0..number(56, 2)).map(|index| number(32, 4) + index * number(54, 2));
        if !segments().any(|segment| number(segment + 16, 8) >> 63 == 1) {
            return Err(not_a_kernel());
        }
        let ends = segments().map(|segment| number(segment + 8, 8).saturating_add(number(segment + 32, 8)));
        (Format::Vmlinux, ends.max().unwrap_or(0))
    } else if head[0x202..].starts_with(SETUP_MAGIC) && number(0x236, 2) & 1 == 1 {
        // `syssize` is rounded up to 16 bytes.
        (Format::BzImage, (number(0x1f1, 1) + 1) * 512 + number(0x1f4, 4).saturating_sub(1) * 16)
    } else {
        return Err(not_a_kernel());
    };
    if length < needed {
        return Err(Error::bad_request(format_args!("it is cut short, at {length} of {needed} bytes")));
    }
    Ok(format)
}

pub fn load(ram: &GuestRam, mut file: &File) -> Result<Loaded> {
    let format = recognise(file)?;
    let loaded = match format {
        Format::Vmlinux => Elf::load(ram, None, &mut file, Some(layout::HIGH_MEMORY)),
        Format::BzImage => BzImage::load(ram, None, &mut file, Some(layout::HIGH_MEMORY)),
    };
    let loaded = loaded.map_err(|error| {
        Error::bad_request(format_args!("cannot load the kernel into this memory: {error}"))
    })?;
    Ok(match loaded.setup_header {
        Some(header) => Loaded {
            entry: GuestAddress(loaded.kernel_load.0 + ENTRY_64),
            end: header.pref_address.saturating_add(header.init_size.into()).max(loaded.kernel_end),
            header,
        },
        None => {
            let header = setup_header {
                boot_flag: 0xaa55,
                header: u32::from_le_bytes(*SETUP_MAGIC),
                ..Default::default()
            };
            Loaded { entry: loaded.kernel_load, end: loaded.kernel_end, header }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_or_a_text_is_no_kernel() {
        let program = File::open(std::env::current_exe().unwrap()).unwrap();
        for file in [program, tempfile::tempfile().unwrap()] {
            assert!(recognise(&file).unwrap_err().to_string().contains("neither"));
        }
    }

    #[test]
    fn a_cut_bzimage_is_refused() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(8192).unwrap();
        file.write_all_at(SETUP_MAGIC, 0x202).unwrap();
        file.write_all_at(&[1], 0x236).unwrap();
        assert_eq!(recognise(&file).unwrap(), Format::BzImage);
        file.write_all_at(&4096u32.to_le_bytes(), 0x1f4).unwrap();
        assert!(recognise(&file).unwrap_err().to_string().contains("cut short"));
    }
}
