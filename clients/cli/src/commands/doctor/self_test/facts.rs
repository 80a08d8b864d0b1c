//! What someone who reads a bug report needs to know of the host and its guests.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;

use super::lab::Lab;

const KVM_PARAMETERS: [(&str, &[&str]); 3] = [
    ("kvm", &["tdp_mmu", "nx_huge_pages", "enable_pmu"]),
    ("kvm_intel", &["ept", "eptad", "vpid", "pml", "enable_apicv", "unrestricted_guest"]),
    ("kvm_amd", &["npt", "avic", "nrips", "tsc_scaling", "vnmi"]),
];
/// The register files that the load can hold, by their bits in XCR0.
const REGISTER_FILES: [(u32, &str); 4] = [(2, "AVX"), (5, "AVX-512"), (9, "PKRU"), (19, "APX")];

pub fn of_host(home: &Path) -> BTreeMap<&'static str, String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let is_nested = field(&cpuinfo, "flags").split(' ').any(|flag| flag == "hypervisor");
    let cpus = std::thread::available_parallelism().map_or(0, usize::from);
    let parameters = KVM_PARAMETERS.iter().flat_map(|(module, names)| {
        names.iter().filter_map(move |name| {
            let value = fs::read_to_string(format!("/sys/module/{module}/parameters/{name}")).ok()?;
            Some(format!("{name}={}", value.trim()))
        })
    });
    let file_system = rustix::fs::statfs(home).map_or(0, |found| found.f_type);
    BTreeMap::from([
        ("ramet", env!("CARGO_PKG_VERSION").to_owned()),
        ("host CPU", format!("{cpus} x {}{}", model(&cpuinfo), if is_nested { ", in a VM" } else { "" })),
        ("host kernel", rustix::system::uname().release().to_string_lossy().into_owned()),
        ("host KVM", parameters.collect::<Vec<_>>().join(" ")),
        ("host file system", format!("type {file_system:#x}")),
    ])
}

pub fn of_guest(lab: &Lab, vm: &str) -> Result<[(&'static str, String); 5]> {
    let script = "uname -r; cat /sys/devices/system/clocksource/*/current_clocksource; ramet-guest load registers
        grep -c Mitigation /sys/devices/system/cpu/vulnerabilities/* | sed -n 's|.*/\\(.*\\):1$|\\1|p' | xargs echo
        cat /proc/cpuinfo";
    let answer = lab.exec(vm, script)?;
    let mut lines = answer.lines().map(str::to_owned);
    let [kernel, clock, components, mitigated] = [(); 4].map(|()| lines.next().unwrap_or_default());
    let components: u64 = components.parse()?;
    let extended = REGISTER_FILES.into_iter().filter(|(bit, _)| components >> bit & 1 == 1);
    let registers: Vec<_> =
        ["general", "x87", "SSE"].into_iter().chain(extended.map(|(_, name)| name)).collect();
    Ok([
        ("guest CPU", model(&answer)),
        ("guest kernel", kernel),
        ("guest clock", clock),
        ("guest registers", registers.join(" ")),
        ("guest mitigates", if mitigated.is_empty() { "nothing".to_owned() } else { mitigated }),
    ])
}

fn model(cpuinfo: &str) -> String {
    let [name, family, model, stepping, microcode] =
        ["model name", "cpu family", "model", "stepping", "microcode"].map(|name| field(cpuinfo, name));
    format!("{name} (family {family}, model {model}, stepping {stepping}, microcode {microcode})")
}

fn field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("unknown", |(_, value)| value.trim())
}
