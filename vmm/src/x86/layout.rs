//! Where everything is. A saved guest remembers all of this, so nothing here may move.

use ramet_snapshot::{PAGE_SIZE, Pages};
use vm_memory::GuestAddress;

pub const GDT: GuestAddress = GuestAddress(0x500);
pub const BOOT_PARAMS: GuestAddress = GuestAddress(0x7000);
pub const BOOT_STACK: GuestAddress = GuestAddress(0x8ff0);
/// Three pages.
pub const PAGE_TABLES: GuestAddress = GuestAddress(0x9000);
pub const COMMAND_LINE: GuestAddress = GuestAddress(0x2_0000);
/// From here to [`HIGH_MEMORY`] is the firmware's.
pub const FIRMWARE: GuestAddress = GuestAddress(0x9_f000);
pub const GENERATION_ID: GuestAddress = GuestAddress(0xd_f000);
pub const ACPI_TABLES: GuestAddress = GuestAddress(0xe_0000);
pub const HIGH_MEMORY: GuestAddress = GuestAddress(0x10_0000);
/// Linux leaves [`WARM_RESET`] in this word of the BIOS data area before a warm reset.
pub const RESET_FLAG: GuestAddress = GuestAddress(0x472);
pub const WARM_RESET: u16 = 0x1234;

/// RAM leaves the last GiB below 4 GiB to devices, and goes on above it.
const HOLE_START: u64 = 3 << 30;
const HOLE_END: u64 = 4 << 30;
const VIRTIO_START: u64 = 0xd000_0000;
pub const VIRTIO_WINDOW: u64 = 0x1000;
pub const IOAPIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel CPUs.
pub const KVM_TSS: usize = 0xfffb_d000;

pub const SERIAL_PORT: u16 = 0x3f8;
pub const SERIAL_PORTS: u16 = 8;
pub const SLEEP_PORT: u16 = 0x600;
/// What the guest writes to [`SLEEP_PORT`] to power off: SLP_EN, and SLP_TYP 5 (ACPI 6.5, 4.8.3.7).
pub const SLEEP_POWER_OFF: u8 = 1 << 5 | 5 << 2;
/// The keyboard controller's reset command, which Linux also falls back on before it knows ACPI.
pub const RESET_PORT: u16 = 0x64;
pub const RESET_VALUE: u8 = 0xfe;

pub const SERIAL_IRQ: u32 = 4;
pub const GENERATION_IRQ: u32 = 5;
const FIRST_VIRTIO_IRQ: u32 = 6;

/// The place of a virtio device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Block = 0,
    Vsock = 1,
    Entropy = 2,
    Balloon = 3,
    Net = 4,
}

impl Slot {
    pub fn address(self) -> u64 {
        VIRTIO_START + self as u64 * VIRTIO_WINDOW
    }

    pub fn irq(self) -> u32 {
        FIRST_VIRTIO_IRQ + self as u32
    }

    /// The offset of `address` in this slot's registers.
    pub fn offset_of(self, address: u64) -> Option<u64> {
        address.checked_sub(self.address()).filter(|offset| *offset < VIRTIO_WINDOW)
    }
}

/// Where the guest sees which pages of its memory.
pub fn banks(memory_pages: u64) -> impl Iterator<Item = (GuestAddress, Pages)> {
    let low = memory_pages.min(HOLE_START / PAGE_SIZE);
    let banks =
        [(GuestAddress(0), Pages::new(0, low)), (GuestAddress(HOLE_END), Pages::new(low, memory_pages))];
    banks.into_iter().filter(|(_, pages)| !pages.is_empty())
}

/// The offset in memory of a guest address that is RAM.
pub fn memory_offset(address: GuestAddress) -> u64 {
    if address.0 >= HOLE_END { address.0 - (HOLE_END - HOLE_START) } else { address.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_beyond_the_hole_goes_on_at_4_gib() {
        let banks: Vec<_> = banks((5 << 30) / PAGE_SIZE).collect();
        assert_eq!(banks.len(), 2);
        assert_eq!((banks[1].0, banks[1].1.bytes()), (GuestAddress(4 << 30), 2 << 30));
        assert_eq!(memory_offset(banks[1].0), banks[1].1.offset());
    }
}
