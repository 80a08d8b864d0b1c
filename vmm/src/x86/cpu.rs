//! Setting up, saving and restoring one vCPU. The order of the calls matters throughout.

use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_MAX_MSR_ENTRIES, KVM_PMU_CAP_DISABLE, Msrs, kvm_cpuid_entry2,
    kvm_debugregs, kvm_enable_cap, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{VcpuFd, VmFd};
use ramet_protocol::cpu::CpuBaseline;
use ramet_snapshot::Context;
use serde::{Deserialize, Serialize};

use super::raw::Raw;
use super::{baseline, msr};
use crate::{Error, Result};

const MSR_TSC: u32 = 0x10;
const MSR_MISC_ENABLE: u32 = 0x1a0;
const MSR_TSC_DEADLINE: u32 = 0x6e0;
const FAST_STRINGS: u64 = 1;
const MTRR_ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;

/// The low half of `XSTATE_BV`, which follows the 512 bytes of the legacy area.
const XSAVE_COMPONENTS_WORD: usize = 512 / 4;

/// An index and a value.
type Msr = (u32, u64);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CpuState {
    mp_state: Raw<kvm_mp_state>,
    regs: Raw<kvm_regs>,
    sregs: Raw<kvm_sregs>,
    xsave: Raw<kvm_xsave>,
    xcrs: Raw<kvm_xcrs>,
    debug_regs: Raw<kvm_debugregs>,
    lapic: Raw<kvm_lapic_state>,
    msrs: Vec<Msr>,
    events: Raw<kvm_vcpu_events>,
}

/// Comes before the vCPUs. On AMD, KVM gives a guest four performance counters whatever its CPUID says.
pub fn turn_counters_off(vm: &VmFd) -> Result<()> {
    // The capability is absent before Linux 5.18, and where the host has turned them off itself.
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
        let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
        let request = kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() };
        vm.enable_cap(&request).doing("turn the performance counters off")?;
    }
    Ok(())
}

/// Comes first: KVM checks the rest of a vCPU's state against it.
pub fn set_cpuid(vcpu: &VcpuFd, entries: &[kvm_cpuid_entry2]) -> Result<()> {
    let cpuid =
        CpuId::from_entries(entries).map_err(|_| Error::bad_request("the CPU has too many CPUID leaves"))?;
    Ok(vcpu.set_cpuid2(&cpuid).doing("set a vCPU's features")?)
}

/// Sets the registers as firmware would have left them.
pub fn reset(vcpu: &VcpuFd) -> Result<()> {
    let misc = read_msrs(vcpu, &[MSR_MISC_ENABLE])?.first().map_or(0, |(_, value)| *value);
    write_msrs(vcpu, &[(MSR_MISC_ENABLE, misc | FAST_STRINGS), (msr::MTRR_DEFAULT, MTRR_ENABLED_WRITE_BACK)])
}

/// The vCPU must have finished its last port or MMIO exit.
pub fn save(vcpu: &VcpuFd, msr_list: &[u32]) -> Result<CpuState> {
    Ok(CpuState {
        // First, since reading it makes the vCPU accept a pending INIT or SIPI.
        mp_state: Raw(vcpu.get_mp_state().doing("save a vCPU's run state")?),
        regs: Raw(vcpu.get_regs().doing("save a vCPU's registers")?),
        sregs: Raw(vcpu.get_sregs().doing("save a vCPU's system registers")?),
        xsave: Raw(vcpu.get_xsave().doing("save a vCPU's vector registers")?),
        xcrs: Raw(vcpu.get_xcrs().doing("save a vCPU's extended control registers")?),
        debug_regs: Raw(vcpu.get_debug_regs().doing("save a vCPU's debug registers")?),
        lapic: Raw(vcpu.get_lapic().doing("save a vCPU's APIC")?),
        msrs: read_msrs(vcpu, msr_list)?,
        // Last, since the calls above can queue events.
        events: Raw(vcpu.get_vcpu_events().doing("save a vCPU's pending events")?),
    })
}

impl CpuState {
    /// The vector registers and the MSRs as KVM is to get them.
    pub fn checked(&self, level: CpuBaseline) -> (kvm_xsave, Vec<Msr>) {
        // This also guards against a forged state: KVM lets a VMM write what it would refuse a guest.
        let msrs: Vec<_> = self.msrs.iter().copied().filter(|(index, _)| !msr::is_hidden(*index)).collect();
        // Some kernels mark their host's components as saved, which another host's would refuse.
        let mut xsave = kvm_xsave { region: self.xsave.0.region, ..Default::default() };
        xsave.region[XSAVE_COMPONENTS_WORD] &= baseline::xsave_components(level);
        (xsave, in_restore_order(&msrs))
    }
}

#[allow(unsafe_code)]
pub fn restore(vcpu: &VcpuFd, state: &CpuState, level: CpuBaseline) -> Result<()> {
    let (xsave, msrs) = state.checked(level);
    vcpu.set_mp_state(state.mp_state.0).doing("restore a vCPU's run state")?;
    // Before the events, since this drops a pending exception.
    vcpu.set_regs(&state.regs.0).doing("restore a vCPU's registers")?;
    // Before the APIC, whose base and mode are in here.
    vcpu.set_sregs(&state.sregs.0).doing("restore a vCPU's system registers")?;
    // SAFETY: KVM reads past these 4 KiB only in a process that has asked for AMX, and this never does.
    unsafe { vcpu.set_xsave(&xsave) }.doing("restore a vCPU's vector registers")?;
    vcpu.set_xcrs(&state.xcrs.0).doing("restore a vCPU's extended control registers")?;
    vcpu.set_debug_regs(&state.debug_regs.0).doing("restore a vCPU's debug registers")?;
    // Before the MSRs: the deadline is ignored unless the APIC's timer is in that mode.
    vcpu.set_lapic(&state.lapic.0).doing("restore a vCPU's APIC")?;
    write_msrs(vcpu, &msrs)?;
    Ok(vcpu.set_vcpu_events(&state.events.0).doing("restore a vCPU's pending events")?)
}

/// Comes before any vCPU is restored. KVM takes a TSC within a second of the last one written as a
/// request for the same TSC, which keeps the vCPUs in step (`kvm_synchronize_tsc`).
pub fn prepare_tsc(first: &VcpuFd, spare: Option<&VcpuFd>, state: &CpuState) -> Result<()> {
    let Some(&(_, tsc)) = state.msrs.iter().find(|(index, _)| *index == MSR_TSC) else { return Ok(()) };
    // Before Linux 6.7 the zero of a new vCPU counts too, and would undo a guest's first second.
    write_msrs(first, &[(MSR_TSC, tsc.wrapping_add(1 << 40))])?;
    // The guest gets a stable clock only if all vCPUs agree, also one that never runs.
    if let Some(spare) = spare {
        write_msrs(spare, &[(MSR_TSC, tsc)])?;
    }
    Ok(())
}

/// Moves the timer's deadline after the TSC that it is measured on. A deadline of zero may be one
/// that fired while the state was read; firing it again is harmless, and losing it hangs the guest.
fn in_restore_order(msrs: &[Msr]) -> Vec<Msr> {
    let value = |wanted| msrs.iter().find(|(index, _)| *index == wanted).map(|(_, value)| *value);
    let deadline = value(MSR_TSC_DEADLINE)
        .and_then(|deadline| if deadline == 0 { value(MSR_TSC) } else { Some(deadline) });
    let others = msrs.iter().copied().filter(|(index, _)| *index != MSR_TSC_DEADLINE);
    others.chain(deadline.map(|deadline| (MSR_TSC_DEADLINE, deadline))).collect()
}

/// Leaves out the MSRs that this vCPU does not have; KVM stops a batch at each of them.
fn read_msrs(vcpu: &VcpuFd, mut indexes: &[u32]) -> Result<Vec<Msr>> {
    let mut values = Vec::new();
    while !indexes.is_empty() {
        let mut batch = batch(indexes.iter().map(|index| (*index, 0)))?;
        let read = vcpu.get_msrs(&mut batch).doing("save a vCPU's MSRs")?;
        values.extend(batch.as_slice()[..read].iter().map(|entry| (entry.index, entry.data)));
        indexes = &indexes[batch.as_slice().len().min(read + 1)..];
    }
    Ok(values)
}

fn write_msrs(vcpu: &VcpuFd, mut msrs: &[Msr]) -> Result<()> {
    while !msrs.is_empty() {
        let batch = batch(msrs.iter().copied())?;
        let written = vcpu.set_msrs(&batch).doing("set a vCPU's MSRs")?;
        if let Some(&kvm_msr_entry { index, data, .. }) = batch.as_slice().get(written) {
            // Nothing is lost if it is read-only and right, or absent and was unused.
            if read_msrs(vcpu, &[index])?.first().map_or(0, |(_, value)| *value) != data {
                return Err(Error::bad_request(format_args!(
                    "this host's KVM refuses {data:#x} for MSR {index:#x}"
                )));
            }
        }
        msrs = &msrs[batch.as_slice().len().min(written + 1)..];
    }
    Ok(())
}

/// As many of `msrs` as one call takes.
fn batch(msrs: impl Iterator<Item = Msr>) -> Result<Msrs> {
    let entries =
        msrs.take(KVM_MAX_MSR_ENTRIES - 1).map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    Msrs::from_entries(&entries.collect::<Vec<_>>()).map_err(Error::internal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_is_restored_after_the_tsc() {
        let order = in_restore_order(&[(MSR_TSC_DEADLINE, 900), (MSR_TSC, 500), (7, 7)]);
        assert_eq!(order, [(MSR_TSC, 500), (7, 7), (MSR_TSC_DEADLINE, 900)]);
    }

    #[test]
    fn a_deadline_that_has_fired_fires_again() {
        assert_eq!(
            in_restore_order(&[(MSR_TSC_DEADLINE, 0), (MSR_TSC, 500)]),
            [(MSR_TSC, 500), (MSR_TSC_DEADLINE, 500)]
        );
        assert_eq!(in_restore_order(&[(MSR_TSC, 500)]), [(MSR_TSC, 500)]);
    }
}
