//! The engine on hosts that are more like hardware than the emulated host is: an AMD one with XSAVE and
//! two CPUs in parallel, and an Intel one with VT-x. Both run Debian's kernels, and Ramet takes them for
//! native. docs/reference/hosts.md says what each has.

mod machine;

use machine::Cpu::{Amd, Intel};
use machine::{Cpu, Disk};
use serde_json::Value;

const OLD_LINUX: &str = "linux-6.1";
const NEW_LINUX: &str = "linux-6.12";

/// With ERMS or FSRM, memory is copied by an instruction that QEMU emulates a byte at a time.
const QEMU_MAX: Cpu = Amd("max,la57=off,erms=off,fsrm=off");
/// Another family, with no AVX2 and no protection keys.
const OPTERON: Cpu = Amd("Opteron_G5,svm=on,npt=on,xsaveopt=on,phys-bits=38");
const TIGER_LAKE: Cpu = Intel("tigerlake", 400);
const FASTER_ICE_LAKE: Cpu = Intel("corei7_icelake_u", 600);
const HASWELL: Cpu = Intel("corei7_haswell_4770", 400);

fn self_test(cpu: Cpu, linux: &str, registers: &str, kvm: &[&str]) {
    let output = Disk::new().run(cpu, linux, "ramet --json doctor --self-test --rounds 1");
    let report: Value = serde_json::from_str(&output).unwrap();
    let facts = &report["selfTest"]["facts"];
    let errors = &report["selfTest"]["bootErrors"];
    eprintln!("{facts:#}");
    assert!(report["selfTest"]["passed"] == true && report["emulated"] == false, "{report:#}");
    assert_eq!(errors.as_array().unwrap().len(), 0, "{errors:#}");

    let fact = |name: &str| facts[name].as_str().unwrap();
    assert!(fact("host kernel").starts_with(&format!("{}.", linux.trim_start_matches("linux-"))));
    assert!(kvm.iter().all(|setting| fact("host KVM").contains(setting)));
    assert_eq!(fact("guest registers"), registers);
    assert!(fact("guest mitigates").contains("spectre_v2"));
}

/// Boots a VM that is named after its baseline, and starts the load in it.
fn boot(baseline: &str) -> String {
    format!(
        "ramet vm create --name {baseline} --cpu-baseline {baseline} --cpus 2 --memory 128M --disk 64M >&2
         ramet vm exec {baseline} 'ramet-guest load verify'\n"
    )
}

/// Prints one more than the last time for the VM, and the same for a fork of it.
fn go_on(vm: &str) -> String {
    format!(
        "fork=$(ramet vm fork {vm})
         for vm in {vm} $fork; do ramet vm exec $vm 'ramet-guest load verify && grep -qx 0 /proc/sys/kernel/tainted'; done
         ramet vm delete $fork; ramet vm suspend {vm}\n"
    )
}

fn refused(vm: &str, cause: &str) -> String {
    format!("ramet vm start {vm} 2>&1 | tee /dev/console | grep -q '{cause}'\n")
}

/// Boots a VM at each baseline, and leaves them suspended.
fn disk_with_vms(cpu: Cpu, linux: &str, baselines: &[&str]) -> Disk {
    let disk = Disk::new();
    let script: String =
        baselines.iter().map(|name| format!("{}ramet vm suspend {name}\n", boot(name))).collect();
    assert_eq!(disk.run(cpu, linux, &script), vec!["1"; baselines.len()].join("\n"));
    disk
}

#[test]
fn amd_passes_the_self_test_with_linux_6_1() {
    self_test(QEMU_MAX, OLD_LINUX, "general x87 SSE AVX PKRU", &["npt=Y"]);
}

#[test]
fn amd_passes_the_self_test_with_linux_6_12() {
    self_test(QEMU_MAX, NEW_LINUX, "general x87 SSE AVX PKRU", &["npt=Y"]);
}

#[test]
fn intel_passes_the_self_test_with_linux_6_1() {
    self_test(TIGER_LAKE, OLD_LINUX, "general x87 SSE AVX AVX-512 PKRU", &["ept=Y", "pml=Y", "vpid=Y"]);
}

#[test]
fn intel_passes_the_self_test_with_linux_6_12() {
    self_test(TIGER_LAKE, NEW_LINUX, "general x87 SSE AVX AVX-512 PKRU", &["ept=Y", "pml=Y", "vpid=Y"]);
}

#[test]
fn amd_guests_move_to_a_newer_kernel_and_at_a_baseline_to_an_older_cpu_and_kernel() {
    let [host, v3, v2] = ["host", "x86-64-v3", "x86-64-v2"];
    let disk = disk_with_vms(QEMU_MAX, OLD_LINUX, &[host, v3, v2]);
    assert_eq!(disk.run(QEMU_MAX, NEW_LINUX, &[host, v3, v2].map(go_on).concat()), "2\n2\n2\n2\n2\n2");
    let script = [refused(host, "which this CPU lacks"), refused(v3, "x86-64-v3 needs"), go_on(v2)];
    assert_eq!(disk.run(OPTERON, OLD_LINUX, &script.concat()), "3\n3");
}

#[test]
fn intel_guests_move_to_a_newer_kernel_and_at_a_baseline_to_older_cpus_and_another_tsc_rate() {
    let [host, v4, v3] = ["host", "x86-64-v4", "x86-64-v3"];
    let disk = disk_with_vms(TIGER_LAKE, OLD_LINUX, &[host, v4, v3]);
    let has_fast_strings =
        format!("ramet vm exec {v3} 'grep -m1 ^flags /proc/cpuinfo | grep -w rep_good | grep -cw erms'");
    assert_eq!(disk.run(TIGER_LAKE, NEW_LINUX, &(go_on(host) + &has_fast_strings)), "2\n2\n1");
    assert_eq!(disk.run(FASTER_ICE_LAKE, NEW_LINUX, &[v4, v3].map(go_on).concat()), "2\n2\n2\n2");
    let script = [refused(host, "which this CPU lacks"), refused(v4, "needs AVX-512"), go_on(v3)];
    assert_eq!(disk.run(HASWELL, OLD_LINUX, &script.concat()), "3\n3");
}
