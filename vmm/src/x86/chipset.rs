//! What all vCPUs share: the interrupt controllers and the clock.

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use ramet_snapshot::Context;
use serde::{Deserialize, Serialize};

use super::layout;
use super::raw::Raw;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChipsetState {
    pic_master: Raw<kvm_irqchip>,
    pic_slave: Raw<kvm_irqchip>,
    ioapic: Raw<kvm_irqchip>,
    clock_nanos: u64,
}

/// Comes before the vCPUs. There is no PIT: a hardware-reduced machine needs none.
pub fn create(vm: &VmFd) -> Result<()> {
    vm.set_tss_address(layout::KVM_TSS).doing("place KVM's task segment")?;
    vm.create_irq_chip().doing("create the interrupt controllers")?;
    // Such a guest knows nothing of the PICs either, so it never masks them. An interrupt that came
    // early in its boot, as that of a restore does, would reach it as an exception.
    for chip_id in [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE] {
        let mut chip = kvm_irqchip { chip_id, ..Default::default() };
        vm.get_irqchip(&mut chip).doing("read a PIC")?;
        chip.chip.pic.imr = u8::MAX;
        vm.set_irqchip(&chip).doing("mask a PIC")?;
    }
    Ok(())
}

/// One edge on a pin of the IOAPIC.
pub fn pulse(vm: &VmFd, irq: u32) -> Result<()> {
    Ok([true, false]
        .into_iter()
        .try_for_each(|level| vm.set_irq_line(irq, level))
        .doing("raise an interrupt")?)
}

pub fn save(vm: &VmFd) -> Result<ChipsetState> {
    let chip = |chip_id| {
        let mut chip = kvm_irqchip { chip_id, ..Default::default() };
        vm.get_irqchip(&mut chip).map(|()| Raw(chip)).doing("save an interrupt controller")
    };
    Ok(ChipsetState {
        pic_master: chip(KVM_IRQCHIP_PIC_MASTER)?,
        pic_slave: chip(KVM_IRQCHIP_PIC_SLAVE)?,
        ioapic: chip(KVM_IRQCHIP_IOAPIC)?,
        clock_nanos: vm.get_clock().doing("save the clock")?.clock,
    })
}

/// Comes after the vCPUs, since the IOAPIC delivers what is pending to their APICs.
pub fn restore(vm: &VmFd, state: &ChipsetState) -> Result<()> {
    for chip in [&state.pic_master, &state.pic_slave, &state.ioapic] {
        vm.set_irqchip(&chip.0).doing("restore an interrupt controller")?;
    }
    // With KVM_CLOCK_REALTIME among the flags, the time asleep would count as time run.
    Ok(vm
        .set_clock(&kvm_clock_data { clock: state.clock_nanos, ..Default::default() })
        .doing("restore the clock")?)
}

/// Gives a restored vCPU the TSC rate that its guest measured at boot. Comes before its MSRs.
pub fn restore_tsc_rate(vm: &VmFd, vcpu: &VcpuFd, saved_khz: u32) -> Result<()> {
    let host_khz = vcpu.get_tsc_khz().doing("read the TSC's rate")?;
    if needs_scaling(saved_khz, host_khz, vm.check_extension(Cap::TscControl))? {
        vcpu.set_tsc_khz(saved_khz).doing("set the TSC's rate")?;
    }
    Ok(())
}

fn needs_scaling(saved_khz: u32, host_khz: u32, can_scale: bool) -> Result<bool> {
    // kvm-clock stays exact at any rate. Only delays and timer deadlines are off, by this much.
    if can_scale || saved_khz.abs_diff(host_khz) <= host_khz / 20 {
        return Ok(can_scale && saved_khz != host_khz);
    }
    Err(Error::bad_request(format_args!(
        "its snapshot needs a TSC of {saved_khz} kHz, and this CPU's is fixed at {host_khz}"
    )))
}

#[cfg(test)]
mod tests {
    use super::needs_scaling;

    #[test]
    fn another_tsc_rate_is_scaled_borne_or_refused() {
        assert!(!needs_scaling(3_000_000, 3_000_000, true).unwrap());
        assert!(needs_scaling(2_000_000, 3_000_000, true).unwrap());
        assert!(!needs_scaling(3_001_000, 3_000_000, false).unwrap());
        assert!(needs_scaling(2_000_000, 3_000_000, false).is_err());
    }
}
