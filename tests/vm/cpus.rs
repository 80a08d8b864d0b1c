//! What a guest is shown of the CPU, and saved states from hosts whose kernel was another.

use ramet_protocol::environment::is_emulated;
use ramet_tests::saved_state::change_vcpus;
use ramet_tests::shared;

const PERF_CAPABILITIES: u32 = 0x345;
const FIRST_AMD_COUNTER: u32 = 0xc001_0004;
const SMBASE: u32 = 0x9e;

#[test]
fn a_state_with_the_registers_of_hidden_features_restores() {
    let vm = shared().vm();
    let count = vm.start_counter();
    vm.go_through(&["suspend"]);
    change_vcpus(&vm.folder(), |vcpu| {
        for (index, value) in [(PERF_CAPABILITIES, 0x2000), (FIRST_AMD_COUNTER, 7), (SMBASE, 0x30000)] {
            assert!(!vcpu.has_msr(index), "MSR {index:#x} was saved");
            vcpu.set_msr(index, value);
        }
    });
    assert_eq!(vm.count(), count.plus(1));
    assert_eq!(vm.fork().count(), count.plus(2));
}

#[test]
fn a_withdrawn_feature_strands_no_guest_and_one_that_is_lacking_is_named() {
    const ERMS: usize = 9;
    const RDSEED: usize = 18;
    /// Intel's processor trace, which KVM does not offer.
    const TRACE: usize = 25;
    let vm = shared().vm();
    let count = vm.start_counter();
    let is_amd = vm.sh("cat /proc/cpuinfo").contains("AuthenticAMD");
    vm.go_through(&["suspend"]);
    change_vcpus(&vm.folder(), |vcpu| {
        vcpu.show_feature(7, ERMS);
        if is_amd {
            vcpu.show_feature(7, RDSEED);
        }
    });
    assert_eq!(vm.count(), count.plus(1));

    vm.go_through(&["suspend"]);
    change_vcpus(&vm.folder(), |vcpu| vcpu.show_feature(7, TRACE));
    vm.attempt("start", &[]).fails(1, "CPUID 0x7.0 Ebx bit 25");
}

#[test]
fn a_guest_that_may_run_on_hardware_has_its_mitigations_on_and_boots_without_an_error() {
    for (baseline, is_spared) in [("host", is_emulated()), ("x86-64-v2", false)] {
        let vm = shared().boot(&["--cpu-baseline", baseline]);
        let spectre = vm.sh("cat /sys/devices/system/cpu/vulnerabilities/spectre_v2");
        assert_eq!(spectre.starts_with("Vulnerable"), is_spared, "{baseline}: {spectre}");
        assert_eq!(
            vm.sh("dmesg -r | sed -n '/^<[0-3]>/p'; ls /sys/bus/event_source/devices | sed -n /^cpu/p"),
            ""
        );
    }
}
