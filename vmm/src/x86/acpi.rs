//! The ACPI tables of a hardware-reduced machine (ACPI 6.5, 4.1).

use acpi_tables::Aml;
use acpi_tables::aml::{self, Device, Name, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::layout::{self, Slot};

const OEM: [u8; 6] = *b"RAMET ";
const OEM_TABLE: [u8; 8] = *b"RAMETVM ";
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// The bytes that go to [`layout::ACPI_TABLES`], the root pointer first.
pub fn tables(cpus: u32, slots: &[Slot]) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES.0 + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = place(&dsdt(slots));
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt)));
    xsdt.add_entry(place(&madt(cpus)));
    let mut root = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    let port = |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1).dsdt_64(dsdt);
    // The two button flags say that there is no such fixed button.
    for flag in [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton] {
        fadt = fadt.flag(flag);
    }
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = layout::RESET_VALUE;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.finalize()
}

fn madt(cpus: u32) -> MADT {
    let mut madt = MADT::new(OEM, OEM_TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    madt.add_structure(IoApic::new(0, layout::IOAPIC, 0));
    for id in 0..cpus as u8 {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt
}

fn dsdt(slots: &[Slot]) -> Sdt {
    let edge = |irq| aml::Interrupt::new(true, true, false, false, irq);
    let id = |id: &'static str| Name::new("_HID".into(), &id);
    let resources = |list: Vec<&dyn Aml>| Name::new("_CRS".into(), &ResourceTemplate::new(list));
    let mut body = Vec::new();
    let mut device = |name: &str, parts: Vec<&dyn Aml>| {
        Device::new(format!("\\_SB_.{name}").as_str().into(), parts).to_aml_bytes(&mut body);
    };

    let ports = aml::IO::new(layout::SERIAL_PORT, layout::SERIAL_PORT, 1, layout::SERIAL_PORTS as u8);
    let uart = Name::new("_HID".into(), &aml::EISAName::new("PNP0501"));
    device("COM1", vec![&uart, &resources(vec![&edge(layout::SERIAL_IRQ), &ports])]);

    for &slot in slots {
        let window = aml::Memory32Fixed::new(true, slot.address() as u32, layout::VIRTIO_WINDOW as u32);
        let unique = Name::new("_UID".into(), &(slot as u8));
        device(
            &format!("VIO{}", slot as u8),
            vec![&id("LNRO0005"), &unique, &resources(vec![&window, &edge(slot.irq())])],
        );
    }

    // Linux reseeds its random generator when this device says that the id has changed.
    let address = layout::GENERATION_ID.0 as u32;
    let address = Name::new("ADDR".into(), &aml::Package::new(vec![&address, &aml::ZERO]));
    device("VGEN", vec![&id("VMGENCTR"), &Name::new("_CID".into(), &"VM_Gen_Counter"), &address]);
    let generation = aml::Path::new("\\_SB_.VGEN");
    let notify = aml::Notify::new(&generation, &0x80u8);
    let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    device("GED0", vec![&id("ACPI0013"), &resources(vec![&edge(layout::GENERATION_IRQ)]), &on_event]);

    Name::new("_S5_".into(), &aml::Package::new(vec![&5u8])).to_aml_bytes(&mut body);
    let mut table = Sdt::new(*b"DSDT", 36, 2, OEM, OEM_TABLE, 1);
    table.append_slice(&body);
    table
}
