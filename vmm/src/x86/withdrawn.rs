//! The CPUID bits that a host may stop offering while its guests can go on as before.
//!
//! An update of the kernel or of the microcode can withdraw a bit from a CPU that has not changed. To
//! refuse the saved guests of that host would lose all their processes. They go on as they did before
//! the update, and are shown the new CPUID when they next boot.

use kvm_bindings::kvm_cpuid_entry2 as Entry;

use super::cpuid::Register::{Eax, Ebx, Ecx, Edx};
use super::cpuid::{Word, is_intel, read};

type Table = &'static [(Word, u32)];

/// No instruction or register depends on these, so a guest can lose them on any CPU.
const HINTS: Table = &[
    // That string instructions are fast: ERMS, FSRM, Intel's FZRM, FSRS and FSRC, and AMD's last two.
    ((7, 0, Ebx), 1 << 9),
    ((7, 0, Edx), 1 << 4),
    ((7, 1, Eax), 1 << 10 | 1 << 11 | 1 << 12),
    ((0x8000_0021, 0, Eax), 1 << 10 | 1 << 11),
    // The debug store (DS, DTES64), which is of no use without performance counters.
    ((1, 0, Edx), 1 << 21),
    ((1, 0, Ecx), 1 << 2),
];

/// What is withdrawn from Intel's CPUs, and does not fault on a model that once had it.
const INTEL: Table = &[
    // HLE and RTM. With TSX off every transaction aborts, which each program must expect.
    ((7, 0, Ebx), 1 << 4 | 1 << 11),
    // What the CPU says of its own flaws: SRBDS_CTRL, MD_CLEAR, RTM_ALWAYS_ABORT and TSX_FORCE_ABORT.
    ((7, 0, Edx), 1 << 9 | 1 << 10 | 1 << 11 | 1 << 13),
];

/// The same for AMD's, where KVM has no way to trap these instructions.
const AMD: Table = &[
    // RDRAND (families 15h and 16h), RDSEED (Zen 5), and XSAVES (Zen 1 and 2).
    ((1, 0, Ecx), 1 << 30),
    ((7, 0, Ebx), 1 << 18),
    ((0xd, 1, Eax), 1 << 3),
    // What the CPU says of its own flaws: SSB_NO, BTC_NO and IBPB_RET; VERW_CLEAR, IBPB_BRTYPE,
    // SRSO_NO and SRSO_USER_KERNEL_NO.
    ((0x8000_0008, 0, Ebx), 1 << 26 | 1 << 29 | 1 << 30),
    ((0x8000_0021, 0, Eax), 1 << 5 | 1 << 28 | 1 << 29 | 1 << 30),
];

/// The bits of `word` that a guest which was `shown` them does not need to be `offered` again.
pub(super) fn bits(word: Word, shown: &[Entry], offered: &[Entry]) -> u32 {
    // The lowest four bits are the stepping.
    let model = |entries| read(entries, (1, 0, Eax)) >> 4;
    let of_this_model = if model(shown) != model(offered) {
        &[]
    } else if is_intel(offered) {
        INTEL
    } else {
        AMD
    };
    let entries = HINTS.iter().chain(of_this_model).filter(|(own, _)| *own == word);
    entries.fold(0, |all, (_, bits)| all | bits)
}

#[cfg(test)]
mod tests {
    use super::super::cpuid::check;
    use super::*;

    const ZEN_4: u32 = 0x00a1_0f11;
    const ZEN_5: u32 = 0x00b0_0f21;
    const ERMS: u32 = 1 << 9;
    const BMI2: u32 = 1 << 8;
    const RTM: u32 = 1 << 11;
    const RDSEED: u32 = 1 << 18;

    fn cpu(maker: &[u8; 4], signature: u32, features: u32) -> [Entry; 3] {
        let entry = |function, eax, ebx| Entry { function, eax, ebx, ..Entry::default() };
        [entry(0, 7, u32::from_le_bytes(*maker)), entry(1, signature, 0), entry(7, 0, features)]
    }

    #[test]
    fn a_bit_that_an_update_withdraws_strands_no_guest_of_that_model() {
        let resumes = |maker, from, feature| check(&cpu(maker, from, feature), &cpu(maker, ZEN_5, 0)).is_ok();
        assert!(resumes(b"Auth", ZEN_5, RDSEED) && resumes(b"Auth", ZEN_5 - 1, RDSEED));
        assert!(!resumes(b"Auth", ZEN_4, RDSEED));
        assert!(!resumes(b"Auth", ZEN_5, BMI2));
        // There KVM would make the instruction fault.
        assert!(!resumes(b"Genu", ZEN_5, RDSEED));
        assert!(resumes(b"Genu", ZEN_5, RTM) && !resumes(b"Genu", ZEN_4, RTM));
        assert!(resumes(b"Genu", ZEN_4, ERMS));
    }
}
