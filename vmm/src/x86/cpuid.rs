//! The CPU that a guest is shown, and whether this host can show it again.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2 as Entry};
use kvm_ioctls::{Cap, Kvm};
use ramet_protocol::cpu::host_cpuid;
use ramet_snapshot::Context;

use super::withdrawn;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}
use Register::{Eax, Ebx, Ecx, Edx};

/// A leaf, a subleaf and a register.
pub(super) type Word = (u32, u32, Register);

pub(super) const KVM_FEATURES: Word = (0x4000_0001, 0, Eax);
const L1_CACHE_LEAF: u32 = 0x8000_0005;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MANY_CORES: u32 = 1 << 28;

/// What a guest never sees, because a snapshot would not carry it or could not leave the host.
const HIDDEN: &[(Word, u32)] = &[
    // Nested virtualization (VMX, SVM), and performance counters (PDCM, DTES64, DS, PerfCtrExtCore).
    ((1, 0, Ecx), 1 << 5 | 1 << 15 | 1 << 2),
    ((1, 0, Edx), 1 << 21),
    ((0x8000_0001, 0, Ecx), 1 << 2 | 1 << 23),
    // SGX; shadow stacks and branch tracking; AMX, whose state outgrows the 4 KiB XSAVE area.
    ((7, 0, Ebx), 1 << 2),
    ((7, 0, Ecx), 1 << 7 | 1 << 30),
    ((7, 0, Edx), 1 << 20 | 1 << 22 | 1 << 24 | 1 << 25),
    ((7, 1, Eax), 1 << 21),
    ((0xd, 1, Ecx), 1 << 11 | 1 << 12),
    // Without an invariant TSC, Linux keeps time by kvm-clock, which follows a change of rate.
    ((0x8000_0007, 0, Edx), 1 << 8),
    // Asynchronous page faults: a task would wait in a fork for a page that only its parent is told of.
    (KVM_FEATURES, 1 << 4 | 1 << 10 | 1 << 14),
];
/// Steal time, and the TLB flush that is asked for through its page.
const STEAL_TIME: u32 = 1 << 5 | 1 << 9;
const HIDDEN_LEAVES: [u32; 5] = [0xa, 0x12, 0x8000_000a, 0x8000_001f, 0x8000_0022];
/// Where KVM looks for the interfaces of Hyper-V and Xen, and for its own at another base.
const OTHER_HYPERVISORS: std::ops::Range<u32> = 0x4000_0002..0x5000_0000;

/// The words of instruction-set features, with the bits that follow a guest's own settings left out.
const FEATURES: &[(Word, u32)] = &[
    ((1, 0, Ecx), !(1 << 27)),
    ((1, 0, Edx), !MANY_CORES),
    ((7, 0, Ebx), !0),
    ((7, 0, Ecx), !(1 << 4)),
    ((7, 0, Edx), !0),
    ((7, 1, Eax), !0),
    ((7, 1, Edx), !0),
    ((7, 2, Edx), !0),
    ((0xd, 0, Eax), !0),
    ((0xd, 1, Eax), !0),
    ((0x8000_0001, 0, Ecx), !0),
    ((0x8000_0001, 0, Edx), !0),
    ((0x8000_0008, 0, Ebx), !0),
    ((0x8000_0021, 0, Eax), !0),
    (KVM_FEATURES, !0),
];

const NAMES: &[(Word, u32, &str)] = &[
    ((7, 0, Ebx), 16, "AVX-512"),
    ((7, 0, Ebx), 5, "AVX2"),
    ((1, 0, Ecx), 28, "AVX"),
    ((7, 0, Ebx), 29, "the SHA extensions"),
    ((7, 0, Ecx), 3, "protection keys"),
    ((7, 0, Ecx), 16, "5-level paging"),
    ((1, 0, Ecx), 21, "x2APIC"),
    ((1, 0, Ecx), 24, "the TSC deadline timer"),
];

/// All that this host can show.
pub fn offered(kvm: &Kvm) -> Result<Vec<Entry>> {
    let mut entries = kvm
        .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
        .doing("ask KVM for its CPU features")?
        .as_slice()
        .to_vec();
    // KVM reports this timer as a capability, and not in CPUID (api.rst, KVM_GET_SUPPORTED_CPUID).
    let timer = if kvm.check_extension(Cap::TscDeadlineTimer) { TSC_DEADLINE } else { 0 };
    update(&mut entries, (1, 0, Ecx), |word| word | timer | HYPERVISOR);
    // Before Linux 6.6, KVM leaves this leaf empty. On AMD's family 15h, Linux divides by a part of it.
    let empty = |entry: &&mut Entry| entry.function == L1_CACHE_LEAF && entry.edx == 0;
    if let Some(entry) = entries.iter_mut().find(empty) {
        [entry.eax, entry.ebx, entry.ecx, entry.edx] = host_cpuid(L1_CACHE_LEAF, 0);
    }
    for &(word, bits) in HIDDEN {
        update(&mut entries, word, |word| word & !bits);
    }
    for entry in entries.iter_mut().filter(|entry| HIDDEN_LEAVES.contains(&entry.function)) {
        entry.eax = 0;
        entry.ebx = 0;
        entry.ecx = 0;
        entry.edx = 0;
    }
    Ok(entries)
}

/// Before Linux 5.16, which also brought the attributes of a vCPU, KVM pins the page of a guest's steal time and
/// goes on writing to it after a seal has made it part of a layer.
pub fn without_pinned_steal_time(kvm: &Kvm, mut entries: Vec<Entry>) -> Vec<Entry> {
    if kvm.check_extension_raw(kvm_bindings::KVM_CAP_VCPU_ATTRIBUTES.into()) <= 0 {
        update(&mut entries, KVM_FEATURES, |word| word & !STEAL_TIME);
    }
    entries
}

/// `offered`, as vCPU `id` of one package with `cpus` cores of one thread each.
pub fn for_vcpu(offered: &[Entry], id: u32, cpus: u32) -> Vec<Entry> {
    let ids = cpus.next_power_of_two();
    let mut entries = Vec::new();
    for mut entry in offered.iter().copied() {
        // The last level of cache is the package's, and the others each core's own.
        let sharing = if entry.eax >> 5 & 7 == 3 { ids - 1 } else { 0 };
        match entry.function {
            1 => {
                entry.ebx = id << 24 | ids << 16 | entry.ebx & 0xffff;
                entry.edx = entry.edx & !MANY_CORES | if cpus > 1 { MANY_CORES } else { 0 };
            }
            4 if entry.eax != 0 => entry.eax = (ids - 1) << 26 | sharing << 14 | entry.eax & 0x3fff,
            0x8000_001d if entry.eax != 0 => entry.eax = sharing << 14 | entry.eax & 0x3fff,
            0x8000_0008 => entry.ecx = ids.ilog2() << 12 | (cpus - 1),
            0x8000_001e => (entry.eax, entry.ebx, entry.ecx) = (id, id, 0),
            0xb | 0x1f => {
                let flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX;
                let level = |index, eax, ebx, kind: u32| Entry {
                    index,
                    flags,
                    eax,
                    ebx,
                    ecx: kind << 8 | index,
                    edx: id,
                    ..entry
                };
                if entry.index == 0 {
                    entries.extend([level(0, 0, 1, 1), level(1, ids.ilog2(), cpus, 2), level(2, 0, 0, 0)]);
                }
                continue;
            }
            _ => {}
        }
        entries.push(entry);
    }
    entries
}

/// Refuses a guest that was shown something which is not `offered` here.
pub fn check(shown: &[Entry], offered: &[Entry]) -> Result<()> {
    // KVM takes an entry without the flag for every subleaf, so a forged one could hide under any index.
    let lacking = |(leaf, subleaf, register): Word| {
        let answers = |entry: &&Entry| {
            entry.function == leaf
                && (entry.index == subleaf || entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX == 0)
        };
        let words = shown.iter().filter(answers).map(|entry| read(&[*entry], (leaf, entry.index, register)));
        let word = (leaf, subleaf, register);
        words.fold(0, |all, word| all | word) & !read(offered, word) & !withdrawn::bits(word, shown, offered)
    };
    let refuse =
        |what: &str| Err(Error::bad_request(format_args!("its snapshot needs {what}, which this CPU lacks")));
    let maker = |entry: &Entry| [entry.ebx, entry.ecx, entry.edx];
    let own = [Ebx, Ecx, Edx].map(|register| read(offered, (0, 0, register)));
    if [Ebx, Ecx, Edx].map(|register| read(shown, (0, 0, register))) != own
        || shown.iter().any(|entry| entry.function == 0 && maker(entry) != own)
    {
        return Err(Error::bad_request("its snapshot is from a CPU of another maker"));
    }
    let is_hidden = |entry: &&Entry| {
        (HIDDEN_LEAVES.contains(&entry.function) || OTHER_HYPERVISORS.contains(&entry.function))
            && entry.eax | entry.ebx | entry.ecx | entry.edx != 0
    };
    if let Some(entry) = shown.iter().find(is_hidden) {
        return Err(Error::bad_request(format_args!(
            "its snapshot needs CPUID leaf {:#x}, which no guest is shown",
            entry.function
        )));
    }
    if let Some((_, _, name)) = NAMES.iter().find(|(word, bit, _)| lacking(*word) >> bit & 1 == 1) {
        return refuse(name);
    }
    match FEATURES.iter().map(|&(word, mask)| (word, lacking(word) & mask)).find(|(_, bits)| *bits != 0) {
        Some(((leaf, subleaf, register), bits)) => refuse(&format!(
            "the feature at CPUID {leaf:#x}.{subleaf} {register:?} bit {}",
            bits.trailing_zeros()
        )),
        None => Ok(()),
    }
}

pub(super) fn is_intel(entries: &[Entry]) -> bool {
    read(entries, (0, 0, Ebx)).to_le_bytes() == *b"Genu"
}

pub(super) fn read(entries: &[Entry], word: Word) -> u32 {
    entries.iter().copied().find_map(|mut entry| select(&mut entry, word).copied()).unwrap_or(0)
}

pub(super) fn update(entries: &mut [Entry], word: Word, change: impl Fn(u32) -> u32) {
    entries.iter_mut().filter_map(|entry| select(entry, word)).for_each(|value| *value = change(*value));
}

fn select(entry: &mut Entry, (leaf, subleaf, register): Word) -> Option<&mut u32> {
    ((entry.function, entry.index) == (leaf, subleaf)).then_some(match register {
        Eax => &mut entry.eax,
        Ebx => &mut entry.ebx,
        Ecx => &mut entry.ecx,
        Edx => &mut entry.edx,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaf(function: u32, ebx: u32) -> Entry {
        Entry { function, ebx, ..Default::default() }
    }

    #[test]
    fn a_missing_feature_is_named() {
        let message = |ebx| check(&[leaf(7, ebx)], &[leaf(7, 1 << 5)]).map_err(|error| error.to_string());
        assert_eq!(message(0), Ok(()));
        assert_eq!(message(1 << 16).unwrap_err(), "its snapshot needs AVX-512, which this CPU lacks");
        assert!(message(1 << 8).unwrap_err().contains("CPUID 0x7.0 Ebx bit 8"));
        assert!(check(&[leaf(0, 1)], &[leaf(0, 2)]).unwrap_err().to_string().contains("another maker"));
    }

    #[test]
    fn a_forged_entry_cannot_turn_on_what_is_hidden() {
        let plain = leaf(1, 0);
        let vmx = Entry { ecx: 1 << 5, ..leaf(1, 0) };
        let maker = Entry { index: 9, ..leaf(0, 1) };
        for forged in [maker, vmx, Entry { index: 9, ..vmx }, leaf(0xa, 1), leaf(0x4000_0100, 1)] {
            assert!(check(&[forged, plain], &[plain]).is_err() && check(&[plain, forged], &[plain]).is_err());
        }
        assert!(check(&[plain, leaf(0xa, 0)], &[plain]).is_ok());
    }

    #[test]
    fn each_vcpu_is_a_core_of_one_package() {
        let offered = [leaf(1, 0x0800), leaf(0xb, 0)];
        let entries = for_vcpu(&offered, 2, 3);
        assert_eq!(read(&entries, (1, 0, Ebx)), 0x0204_0800);
        assert_eq!([Eax, Ebx, Ecx, Edx].map(|register| read(&entries, (0xb, 1, register))), [2, 3, 0x201, 2]);
        assert!(check(&entries, &offered).is_ok());
    }
}
