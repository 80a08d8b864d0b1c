//! Which model-specific registers are part of a guest's state.
//!
//! KVM lists every MSR that it knows, also those of features that no guest is shown. Their values
//! describe the host, and another kernel may refuse them: Linux up to 6.12 gives each Intel vCPU its
//! host's `PERF_CAPABILITIES`, and from 6.13 takes that value only with the feature. So they are not
//! saved, and are skipped in a state that has them.

use kvm_ioctls::Kvm;
use ramet_protocol::cpu::CpuBaseline;
use ramet_snapshot::Context;

use super::baseline;
use crate::Result;

pub const MTRR_DEFAULT: u32 = 0x2ff;

/// The MSRs to save on this host.
pub fn list(kvm: &Kvm, level: CpuBaseline) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().doing("ask KVM for its MSRs")?;
    let shown = listed.as_slice().iter().copied();
    let shown = shown.filter(|index| !is_hidden(*index) && baseline::has_msr(level, *index));
    // KVM keeps the MTRRs without listing them.
    let mtrrs = (0x200..=0x20f).chain([0x250, 0x258, 0x259]).chain(0x268..=0x26f).chain([MTRR_DEFAULT]);
    Ok(shown.chain(mtrrs).collect())
}

/// Whether an MSR belongs to a feature that no guest is shown.
pub fn is_hidden(index: u32) -> bool {
    matches!(
        index,
        // Intel's performance counters: the counters, their events and controls, and PERF_CAPABILITIES.
        0xc1..=0xc8 | 0x186..=0x18f | 0x309..=0x30f | 0x345 | 0x38d..=0x392
        // Their sampling (PEBS and its DS area), and the records of the last branch.
        | 0x3f1 | 0x3f2 | 0x600 | 0x1db..=0x1de
        // AMD's performance counters.
        | 0xc001_0000..=0xc001_0007 | 0xc001_0200..=0xc001_020b | 0xc000_0300..=0xc000_0303
        // VMX; SVM's TSC ratio and save area.
        | 0x480..=0x49f | 0xc000_0104 | 0xc001_0117
        // System management mode, which needs firmware.
        | 0x34 | 0x9e
        // SGX, AMX and CET.
        | 0x8c..=0x8f | 0x1c4 | 0x1c5 | 0x6a0..=0x6a8
        // Hyper-V, and KVM's asynchronous page faults.
        | 0x4000_0000..=0x4000_01ff | 0x4b56_4d02 | 0x4b56_4d06 | 0x4b56_4d07
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_register_that_a_guest_runs_on_is_hidden() {
        let ranges = [0..0x2000, 0x4b56_4d00..0x4b56_4d10, 0xc000_0000..0xc001_2000];
        let mut used =
            ranges.into_iter().flatten().filter(|index| baseline::has_msr(CpuBaseline::V2, *index));
        assert!(used.all(|index| !is_hidden(index)));
        // SPEC_CTRL, TSC_ADJUST, TSC_AUX, XSS, and KVM's steal time.
        assert_eq!([0x48, 0x3b, 0xc000_0103, 0xda0, 0x4b56_4d03].map(is_hidden), [false; 5]);
    }
}
