//! A CPU that every host of one level and maker can show. It is built up from nothing, so a feature
//! that is not listed here stays hidden, however new.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Entry};
use ramet_protocol::cpu::CpuBaseline::{self, Host, V2, V3, V4};

use super::cpuid::Register::{Eax, Ebx, Ecx, Edx};
use super::cpuid::{KVM_FEATURES, Word, is_intel, read, update};
use super::layout;
use crate::{Error, Result};

/// Some bits of a word, each with its name.
type Bits = &'static [(u32, &'static str)];

/// What each level adds: the features of the x86-64 psABI, section 3.1.1; what every x86-64 CPU has
/// for its kernel; and what KVM provides on any CPU.
#[rustfmt::skip]
const FEATURES: &[(CpuBaseline, Word, Bits)] = &[
    (V2, (1, 0, Edx), &[
        (0, "an FPU"), (2, "DE"), (3, "PSE"), (4, "a TSC"), (5, "MSRs"), (6, "PAE"), (7, "MCE"), (8, "CMPXCHG8B"),
        (9, "an APIC"), (11, "SYSENTER"), (12, "MTRRs"), (13, "PGE"), (14, "MCA"), (15, "CMOV"), (16, "PAT"),
        (17, "PSE36"), (19, "CLFLUSH"), (23, "MMX"), (24, "FXSAVE"), (25, "SSE"), (26, "SSE2"),
    ]),
    (V2, (0x8000_0001, 0, Edx), &[(11, "SYSCALL"), (20, "NX"), (29, "long mode")]),
    (V2, (1, 0, Ecx), &[
        (0, "SSE3"), (9, "SSSE3"), (13, "CMPXCHG16B"), (19, "SSE4.1"), (20, "SSE4.2"), (23, "POPCNT"),
        (21, "x2APIC"), (24, "the TSC deadline timer"), (31, "a hypervisor"),
    ]),
    (V2, (0x8000_0001, 0, Ecx), &[(0, "LAHF")]),
    (V2, (6, 0, Eax), &[(2, "an APIC timer that always runs")]),
    (V2, KVM_FEATURES, &[
        (0, "kvm-clock"), (1, "KVM's I/O delay"), (3, "kvm-clock"), (6, "KVM's EOI"), (7, "KVM's spin locks"),
        (11, "KVM's IPIs"), (24, "a stable kvm-clock"),
    ]),
    (V3, (1, 0, Ecx), &[(28, "AVX"), (12, "FMA"), (22, "MOVBE"), (26, "XSAVE"), (29, "F16C")]),
    (V3, (7, 0, Ebx), &[(5, "AVX2"), (3, "BMI1"), (8, "BMI2")]),
    (V3, (0x8000_0001, 0, Ecx), &[(5, "LZCNT")]),
    (V3, (0xd, 0, Eax), &[(0, "XSAVE for x87"), (1, "XSAVE for SSE"), (2, "XSAVE for AVX")]),
    (V4, (7, 0, Ebx), &[(16, "AVX-512F"), (17, "AVX-512DQ"), (28, "AVX-512CD"), (30, "AVX-512BW"), (31, "AVX-512VL")]),
    (V4, (0xd, 0, Eax), &[(5, "XSAVE for AVX-512"), (6, "XSAVE for AVX-512"), (7, "XSAVE for AVX-512")]),
];

/// The maker, the sizes of the caches, and KVM's name. No program depends on a cache staying as it was.
const HOST_LEAVES: [u32; 7] = [0, 2, 4, 0x4000_0000, 0x8000_0000, 0x8000_0005, 0x8000_0006];
/// Haswell-EP and the first EPYC. Linux uses Intel's fast string instructions only on family 6, and
/// turns on few mitigations for a model that it does not know.
const INTEL_SIGNATURE: u32 = 0x0003_06f2;
const AMD_SIGNATURE: u32 = 0x0080_0f12;
/// Shown where the host has them: ERMS and FSRM. They only say that string instructions are fast.
const HINTS: [(Word, u32); 2] = [((7, 0, Ebx), 1 << 9), ((7, 0, Edx), 1 << 4)];
/// In leaf 1: a cache line has 64 bytes.
const CLFLUSH_SIZE: u32 = 8 << 8;
/// The legacy area and the header.
const LEAST_XSAVE_BYTES: u32 = 576;
/// No x86-64 CPU has fewer.
const LEAST_ADDRESS_BITS: u32 = 36;
const VIRTUAL_ADDRESS_BITS: u32 = 48;

/// What a guest with this much memory is shown of `offered`, or the first thing that this host lacks.
pub fn apply(offered: Vec<Entry>, level: CpuBaseline, memory_pages: u64) -> Result<Vec<Entry>> {
    if level == Host {
        return Ok(offered);
    }
    let lacks = |what: &str| {
        Error::bad_request(format_args!("its CPU baseline {level} needs {what}, which this CPU lacks"))
    };
    let plain = |function| Entry { function, ..Entry::default() };
    let indexed =
        |function, index| Entry { index, flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX, ..plain(function) };
    let mut shown: Vec<_> =
        offered.iter().copied().filter(|entry| HOST_LEAVES.contains(&entry.function)).collect();
    shown.extend([1, 6, 0x4000_0001, 0x8000_0001, 0x8000_0008].map(plain));
    shown.extend([(7, 0), (0xb, 0), (0xd, 0), (0xd, 1)].map(|(leaf, subleaf)| indexed(leaf, subleaf)));
    for &(_, word, bits) in FEATURES.iter().filter(|(since, _, _)| *since <= level) {
        for (bit, name) in bits {
            if read(&offered, word) >> bit & 1 == 0 {
                return Err(lacks(name));
            }
            update(&mut shown, word, |word| word | 1 << bit);
        }
    }
    for (word, bits) in HINTS {
        update(&mut shown, word, |value| value | read(&offered, word) & bits);
    }

    // Each component has its size and its offset, which all CPUs of one maker share.
    let components = read(&shown, (0xd, 0, Eax));
    let mut xsave_bytes = if components == 0 { 0 } else { LEAST_XSAVE_BYTES };
    for index in (2..32).filter(|index| components >> index & 1 == 1) {
        let [size, offset] = [Eax, Ebx].map(|register| read(&offered, (0xd, index, register)));
        shown.push(Entry { eax: size, ebx: offset, ..indexed(0xd, index) });
        xsave_bytes = xsave_bytes.max(offset + size);
    }

    let end = layout::banks(memory_pages).map(|(start, pages)| start.0 + pages.bytes()).max().unwrap_or(0);
    let address_bits = end.next_power_of_two().ilog2().max(LEAST_ADDRESS_BITS);
    if read(&offered, (0x8000_0008, 0, Eax)) & 0xff < address_bits {
        return Err(lacks(&format!("{address_bits} address bits for its memory")));
    }
    for (word, value) in [
        ((0, 0, Eax), 0xd),
        ((1, 0, Eax), if is_intel(&offered) { INTEL_SIGNATURE } else { AMD_SIGNATURE }),
        ((1, 0, Ebx), CLFLUSH_SIZE),
        ((0xd, 0, Ebx), xsave_bytes),
        ((0xd, 0, Ecx), xsave_bytes),
        ((0x8000_0000, 0, Eax), 0x8000_0008),
        ((0x8000_0008, 0, Eax), VIRTUAL_ADDRESS_BITS << 8 | address_bits),
    ] {
        update(&mut shown, word, |_| value);
    }
    let name = format!("{:\0<48}", format!("Ramet {level}"));
    let words: Vec<_> = name.as_bytes().as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    for (&[eax, ebx, ecx, edx], leaf) in words.as_chunks().0.iter().zip(0x8000_0002..) {
        shown.push(Entry { eax, ebx, ecx, edx, ..plain(leaf) });
    }
    Ok(shown)
}

/// The bits of `XSTATE_BV` that a guest can have set.
pub fn xsave_components(level: CpuBaseline) -> u32 {
    match level {
        V2 => 0b11,
        V3 => 0b111,
        V4 => 0b1110_0111,
        Host => !0,
    }
}

/// Whether an MSR that KVM lists is part of a guest's state. The others belong to features that it is
/// not shown, or describe the host, and another host would refuse their values.
pub fn has_msr(level: CpuBaseline, index: u32) -> bool {
    level == Host
        || matches!(
            index,
            // The TSC and its deadline; SYSENTER; SYSCALL and the kernel's GS.
            0x10 | 0x6e0 | 0x174..=0x176 | 0xc000_0081..=0xc000_0084 | 0xc000_0102
            // Machine checks, MISC_ENABLE and PAT; CPUID faulting, which KVM provides itself.
            | 0x17a | 0x17b | 0x1a0 | 0x277 | 0xce | 0x140
            // kvm-clock, old and new, and KVM's EOI.
            | 0x11 | 0x12 | 0x4b56_4d00 | 0x4b56_4d01 | 0x4b56_4d04
        )
}

#[cfg(test)]
mod tests {
    use super::super::cpuid::{check, for_vcpu};
    use super::*;

    const PAGES: u64 = 1 << 18;

    /// About what KVM offers on a model: its signature, the words 1.ECX, 7.EBX and 7.ECX, its XSAVE
    /// components and its address bits.
    fn host(
        signature: u32,
        [one_ecx, seven_ebx, seven_ecx]: [u32; 3],
        components: u32,
        bits: u32,
    ) -> Vec<Entry> {
        let entry = |function, index, [eax, ebx, ecx, edx]: [u32; 4]| {
            let flags = if matches!(function, 7 | 0xd) { KVM_CPUID_FLAG_SIGNIFCANT_INDEX } else { 0 };
            Entry { function, index, flags, eax, ebx, ecx, edx, ..Entry::default() }
        };
        let [genu, inei, ntel] = [b"Genu", b"ineI", b"ntel"].map(|word| u32::from_le_bytes(*word));
        let mut entries = vec![
            entry(0, 0, [bits / 2, genu, ntel, inei]),
            entry(1, 0, [signature, 0x0010_0800, one_ecx, 0x0f8b_fbff]),
            entry(6, 0, [4, 0, 0, 0]),
            entry(7, 0, [0, seven_ebx, seven_ecx, 0xac00_0400]),
            entry(0xd, 0, [components, 2696, 2696, 0]),
            entry(0xd, 1, [components >> 5 & 0xf | 1, 0, 0, 0]),
            entry(0x4000_0001, 0, [0x0100_3aeb, 0, 0, 0]),
            entry(0x8000_0000, 0, [0x8000_0008, 0, 0, 0]),
            entry(0x8000_0001, 0, [0, 0, if seven_ebx & 1 << 5 == 0 { 1 } else { 0x121 }, 0x2c10_0800]),
            entry(0x8000_0008, 0, [0x3000 | bits, 0x0100_d000, 0, 0]),
        ];
        let layout = [(2, 256, 576), (5, 64, 1088), (6, 512, 1152), (7, 1024, 1664), (9, 8, 2688)];
        let present = layout.into_iter().filter(|(index, _, _)| components >> index & 1 == 1);
        entries.extend(present.map(|(index, size, offset)| entry(0xd, index, [size, offset, 0, 0])));
        entries
    }

    /// Sandy Bridge, Haswell, Skylake-SP and Ice Lake-SP, each with its level.
    fn hosts() -> [(CpuBaseline, Vec<Entry>); 4] {
        [
            (V2, host(0x206a7, [0x97ba_2203, 0x2, 0], 0x7, 36)),
            (V3, host(0x306c3, [0xf7fa_3203, 0x7ab, 0], 0x7, 39)),
            (V4, host(0x50654, [0xf7fa_3203, 0xd19f_07ab, 0xc], 0x2e7, 46)),
            (V4, host(0x606a6, [0xf7fa_3203, 0xf1bf_07ab, 0x0041_5f4e], 0x2e7, 52)),
        ]
    }

    #[test]
    fn every_host_of_a_level_restores_the_guests_of_every_other() {
        for level in [V2, V3, V4] {
            let able: Vec<_> = hosts().into_iter().filter(|(own, _)| *own >= level).collect();
            let shown: Vec<_> =
                able.iter().map(|(_, host)| apply(host.clone(), level, PAGES).unwrap()).collect();
            assert!(shown.len() > 1, "{level}");
            for (from, to) in shown.iter().flat_map(|from| shown.iter().map(move |to| (from, to))) {
                assert!(check(&for_vcpu(from, 1, 2), to).is_ok(), "{level}");
            }
        }
        let [.., (_, older), (_, newer)] = hosts();
        assert!(check(&apply(newer, Host, PAGES).unwrap(), &older).is_err());
    }

    #[test]
    fn an_intel_guest_keeps_its_fast_strings() {
        let shown = apply(hosts()[2].1.clone(), V3, PAGES).unwrap();
        let family = read(&shown, (1, 0, Eax)) >> 8 & 0xf;
        assert_eq!((family, read(&shown, (7, 0, Ebx)) >> 9 & 1), (6, 1));
    }

    #[test]
    fn a_host_below_the_baseline_is_told_what_it_lacks() {
        let refusal =
            |host: usize, level, pages| apply(hosts()[host].1.clone(), level, pages).unwrap_err().to_string();
        assert_eq!(refusal(0, V3, PAGES), "its CPU baseline x86-64-v3 needs FMA, which this CPU lacks");
        assert!(refusal(1, V4, PAGES).contains("needs AVX-512F"));
        assert!(refusal(0, V2, 64 * PAGES).contains("needs 37 address bits"));
    }

    #[test]
    fn xsave_holds_just_the_components_of_the_level() {
        for (level, components, bytes) in [(V2, 0, 0), (V3, 0x7, 832), (V4, 0xe7, 2688)] {
            let shown = apply(hosts()[3].1.clone(), level, PAGES).unwrap();
            assert_eq!([Eax, Ecx].map(|register| read(&shown, (0xd, 0, register))), [components, bytes]);
            assert_eq!(xsave_components(level), components | 0b11);
            assert_eq!([(0xd, 1, Eax), (0xd, 9, Eax), (7, 0, Ecx)].map(|word| read(&shown, word)), [0; 3]);
        }
    }

    #[test]
    fn the_msrs_that_describe_a_host_are_not_saved() {
        // The microcode's revision, ARCH_CAPABILITIES and SPEC_CTRL.
        for index in [0x8b, 0x10a, 0x48] {
            assert!(has_msr(Host, index) && !has_msr(V4, index));
        }
    }
}
