//! The host's settings that slow a resume.

use std::fs;
use std::path::Path;

use super::report::{Check, Status};

const NAME: &str = "resume speed";
/// The numbers by which `statfs` tells NFS, SMB, CIFS, Ceph, 9p and FUSE.
const REMOTE_FILE_SYSTEMS: [u32; 6] =
    [0x6969, 0xfe53_4d42, 0xff53_4d42, 0x00c3_6400, 0x0102_1997, 0x6573_5546];

/// One warning for each such setting.
pub fn examine(home: Option<&Path>) -> Vec<Check> {
    let mut found = in_kernel(&|path| fs::read_to_string(path).unwrap_or_default().trim().to_owned());
    if !ramet_protocol::avic::may_pre_fault() {
        found.push((
            "AVIC is on without x2AVIC, so a guest's page tables are not filled ahead",
            "load kvm_amd with avic=0",
        ));
    }
    let kind = home.and_then(|home| home.ancestors().find_map(|path| rustix::fs::statfs(path).ok()));
    if kind.is_some_and(|kind| REMOTE_FILE_SYSTEMS.contains(&(kind.f_type as u32))) {
        found.push((
            "the data directory is on a network or FUSE file system, where each uncached page is a request",
            "set RAMET_HOME to a directory on a local SSD",
        ));
    }
    if found.is_empty() {
        return vec![Check::passed(NAME, "no setting is known to slow it")];
    }
    found.into_iter().map(|(detail, fix)| Check::failed(NAME, Status::Warning, detail, fix)).collect()
}

/// Each setting with its fix. `read` gives a file's text, or none if there is no such file.
fn in_kernel(read: &dyn Fn(&str) -> String) -> Vec<(&'static str, &'static str)> {
    let parameter = |module, name| read(&format!("/sys/module/{module}/parameters/{name}"));
    let is_off = |module, name| matches!(parameter(module, name).as_str(), "N" | "0");
    let cpufreq = |name| read(&format!("/sys/devices/system/cpu/cpu0/cpufreq/{name}"));
    let version: Vec<u32> =
        read("/proc/sys/kernel/osrelease").split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let is_before = |other: [u32; 2]| !version.is_empty() && version[..] < other[..];
    let clock = read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    let settings = [
        (
            is_off("kvm_intel", "ept") || is_off("kvm_amd", "npt"),
            "EPT or NPT is off, so KVM builds each of a guest's page tables again after a resume",
            "load kvm_intel with ept=1, or kvm_amd with npt=1",
        ),
        (
            is_off("kvm", "tdp_mmu"),
            "KVM's TDP MMU is off, so a guest's page faults wait for each other",
            "load kvm with tdp_mmu=1",
        ),
        (
            // Later kernels start that thread without moving it between cgroups.
            is_before([6, 12])
                && parameter("kvm", "nx_huge_pages") != "never"
                && !read("/proc/mounts").contains("favordynmods"),
            "KVM moves a thread into each new VM's cgroup, which can wait for tens of milliseconds",
            "sudo mount -o remount,favordynmods /sys/fs/cgroup, or use Linux 6.12 or later",
        ),
        (
            is_before([6, 11]),
            "this kernel cannot fill a guest's page tables ahead, so the guest faults on each page",
            "use Linux 6.11 or later",
        ),
        (
            parameter("kvm_intel", "vmentry_l1d_flush") == "always",
            "KVM flushes the L1 cache after each of a guest's page faults",
            "load kvm_intel with vmentry_l1d_flush=cond, if your threat model allows",
        ),
        (
            // With the P-state drivers, that name stands for a governor that follows the load.
            cpufreq("scaling_governor") == "powersave"
                && !matches!(cpufreq("scaling_driver").as_str(), "intel_pstate" | "amd-pstate-epp"),
            "the powersave governor keeps the CPUs at their lowest speed",
            "sudo cpupower frequency-set --governor performance",
        ),
        (
            matches!(clock.as_str(), "hpet" | "acpi_pm"),
            "the host does not keep time by the TSC, so a guest makes a system call to read its clock",
            "look in dmesg for why the TSC was marked unstable",
        ),
    ];
    settings.into_iter().filter(|(is_so, ..)| *is_so).map(|(_, detail, fix)| (detail, fix)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each file is named by the end of its path.
    fn fixes(files: &[(&str, &str)]) -> Vec<&'static str> {
        let read = |path: &str| {
            files
                .iter()
                .find(|(end, _)| path.ends_with(end))
                .map_or(String::new(), |(_, text)| text.to_string())
        };
        in_kernel(&read).into_iter().map(|(_, fix)| fix).collect()
    }

    #[test]
    fn a_slow_setting_is_named_and_its_mend_is_noticed() {
        let usual = [("osrelease", "6.12.5-amd64"), ("ept", "Y"), ("scaling_governor", "powersave")];
        assert_eq!(fixes(&[&usual[..], &[("scaling_driver", "intel_pstate")]].concat()), [""; 0]);
        assert!(fixes(&[&usual[..], &[("scaling_driver", "acpi-cpufreq")]].concat())[0].contains("cpupower"));
        assert!(fixes(&[("npt", "N")])[0].contains("npt=1"));

        let old = ("osrelease", "6.1.0-61-amd64");
        assert!(fixes(&[old])[0].contains("favordynmods"));
        for mend in [("nx_huge_pages", "never"), ("mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods")]
        {
            assert_eq!(fixes(&[old, mend]), ["use Linux 6.11 or later"]);
        }
    }
}
