//! Whether this host's KVM lets a restored guest's page tables be filled ahead.
//!
//! With AVIC on and no x2AVIC, as on AMD's CPUs before Zen 4, the first run of a vCPU in x2APIC mode
//! deletes the memory slot of the APIC's page. That drops all page tables, so the work is in vain. On
//! Linux 6.11 to 6.14 the call that fills them also retries for ever, and the vCPU waits for that call.

use std::fs;

use crate::cpu::host_cpuid;

const PARAMETER: &str = "/sys/module/kvm_amd/parameters/avic";
const SVM_LEAF: u32 = 0x8000_000a;
const AVIC: u32 = 1 << 13;
const X2AVIC: u32 = 1 << 18;

pub fn may_pre_fault() -> bool {
    let parameter = fs::read_to_string(PARAMETER).ok();
    decide(parameter.as_deref(), || {
        let [last_leaf, ..] = host_cpuid(0x8000_0000, 0);
        let [.., features] = host_cpuid(SVM_LEAF, 0);
        if last_leaf >= SVM_LEAF { features } else { 0 }
    })
}

fn decide(parameter: Option<&str>, svm_features: impl Fn() -> u32) -> bool {
    match parameter.map(str::trim) {
        Some("N" | "0") => true,
        Some(_) => svm_features() & X2AVIC != 0,
        // An Intel host, or a container that hides /sys.
        None => svm_features() & (AVIC | X2AVIC) != AVIC,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_filled_ahead_where_avic_may_be_on_without_x2avic() {
        let on = |parameter| [0, AVIC, AVIC | X2AVIC].map(|features| decide(parameter, || features));
        assert_eq!(on(Some("N\n")), [true, true, true]);
        // `force_avic` turns it on where the CPU does not show it.
        assert_eq!(on(Some("Y\n")), [false, false, true]);
        assert_eq!(on(None), [true, false, true]);
    }
}
