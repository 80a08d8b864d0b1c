//! Linux's 64-bit boot protocol (Documentation/arch/x86/boot.rst).

use std::io::Seek;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use ramet_devices::GuestRam;
use ramet_protocol::vmm::kernel_args;
use ramet_snapshot::{Context, Machine, PAGE_SIZE, Pages};
use vm_memory::{Bytes, GuestAddress};

use super::layout::{self, Slot};
use super::{acpi, kernel};
use crate::{Error, Result};

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
/// The `initrd_addr_max` of every 64-bit kernel, plus one.
const INITRD_LIMIT: u64 = 2 << 30;
const UNKNOWN_LOADER: u8 = 0xff;

/// Flat segments: 64-bit code at selector 0x10 and data at 0x18, as the protocol asks.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;
const CR0_PROTECTED_PAGING: u64 = 1 << 31 | 1 << 4 | 1;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 10 | 1 << 8;

/// Where Linux puts itself, and about how much of it a small kernel fills.
pub const KERNEL_IMAGE: Pages = Pages::inside(16 << 20, 16 << 20);

/// The pages that Linux is sure to fill as it boots: its own image, and at the top of memory its
/// early tables and 64 bytes for every page.
pub fn filled_at_boot(memory_pages: u64) -> [Pages; 2] {
    let tables = memory_pages / 64 + (4 << 20) / PAGE_SIZE;
    [KERNEL_IMAGE, Pages::new(memory_pages - tables, memory_pages)]
}

/// Puts the kernel and all that it reads at boot into memory, and returns its entry point.
pub fn load(ram: &GuestRam, machine: &Machine, slots: &[Slot], is_emulated: bool) -> Result<GuestAddress> {
    let kernel = kernel::load(ram, machine.kernel.file())?;
    let banks: Vec<_> =
        layout::banks(machine.memory_pages).map(|(start, pages)| (start.0, pages.bytes())).collect();
    let low_end = banks[0].1;
    let initrd_length = machine.initrd.as_ref().map_or(0, |initrd| initrd.length());
    let initrd_start = low_end.min(INITRD_LIMIT).saturating_sub(initrd_length) / PAGE_SIZE * PAGE_SIZE;
    if initrd_start < kernel.end {
        return Err(Error::bad_request("the kernel and its initrd do not fit in this memory"));
    }

    let mut params =
        boot_params { hdr: kernel.header, acpi_rsdp_addr: layout::ACPI_TABLES.0, ..Default::default() };
    params.hdr.type_of_loader = UNKNOWN_LOADER;
    params.hdr.cmd_line_ptr = layout::COMMAND_LINE.0 as u32;
    let root = if let Some(initrd) = &machine.initrd {
        initrd.file().rewind().doing("load the initrd")?;
        let read = ram.read_exact_volatile_from(
            GuestAddress(initrd_start),
            &mut initrd.file(),
            initrd_length as usize,
        );
        read.map_err(|error| Error::internal(error).during("load the initrd"))?;
        params.hdr.ramdisk_image = initrd_start as u32;
        params.hdr.ramdisk_size = initrd_length as u32;
        ""
    } else if slots.contains(&Slot::Block) {
        " root=/dev/vda rw"
    } else {
        ""
    };
    let firmware = layout::FIRMWARE.0;
    let high = layout::HIGH_MEMORY.0;
    let low = [
        (0, firmware, E820_RAM),
        (firmware, high - firmware, E820_RESERVED),
        (high, low_end - high, E820_RAM),
    ];
    let map = low.into_iter().chain(banks[1..].iter().map(|&(start, bytes)| (start, bytes, E820_RAM)));
    for (index, (addr, size, r#type)) in map.enumerate() {
        params.e820_table[index] = boot_e820_entry { addr, size, r#type };
        params.e820_entries += 1;
    }

    // One entry in each of the two upper levels, then the first GiB in large pages.
    let mut tables = [0; 3 * 512];
    tables[0] = (layout::PAGE_TABLES.0 + PAGE_SIZE) | PRESENT_WRITABLE;
    tables[512] = (layout::PAGE_TABLES.0 + 2 * PAGE_SIZE) | PRESENT_WRITABLE;
    tables[1024..]
        .iter_mut()
        .zip(0u64..)
        .for_each(|(entry, index)| *entry = index << 21 | LARGE_PAGE | PRESENT_WRITABLE);

    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let own_args = kernel_args(is_emulated, machine.cpu_baseline);
    let pieces = [
        (layout::COMMAND_LINE, format!("{own_args}{root} {}\0", machine.args).into_bytes()),
        (layout::ACPI_TABLES, acpi::tables(machine.cpus, slots)),
        (layout::PAGE_TABLES, words(&tables)),
        (layout::GDT, words(&GDT)),
    ];
    let written = pieces.iter().try_for_each(|(address, bytes)| ram.write_slice(bytes, *address));
    let written = written.and_then(|()| ram.write_obj(params, layout::BOOT_PARAMS));
    written.map_err(|error| Error::internal(error).during("write the boot tables"))?;
    Ok(kernel.entry)
}

/// Sets the boot vCPU up to enter the kernel. The kernel starts the others.
pub fn enter(vcpu: &VcpuFd, entry: GuestAddress) -> Result<()> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut sregs = vcpu.get_sregs().doing("read the boot vCPU's registers")?;
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    sregs.ds = data;
    sregs.es = data;
    sregs.fs = data;
    sregs.gs = data;
    sregs.ss = data;
    sregs.gdt.base = layout::GDT.0;
    sregs.gdt.limit = size_of_val(&GDT) as u16 - 1;
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) =
        (CR0_PROTECTED_PAGING, layout::PAGE_TABLES.0, CR4_PAE, EFER_LONG_MODE);
    let regs = kvm_regs {
        rip: entry.0,
        rsi: layout::BOOT_PARAMS.0,
        rsp: layout::BOOT_STACK.0,
        rflags: 2,
        ..Default::default()
    };
    Ok(vcpu.set_sregs(&sregs).and_then(|()| vcpu.set_regs(&regs)).doing("set the boot vCPU's registers")?)
}
