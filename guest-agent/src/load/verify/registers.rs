//! Holds random values in every register file of the CPU while it spins, so that a pause is likely to
//! find them there.
//!
//! The values go in and out as an XSAVE area (Intel SDM, volume 1, chapter 13), so no register needs
//! an instruction of its own. A CPU without XSAVE has just the first 512 bytes, by FXSAVE.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::_xgetbv;
use std::io;
use std::ops::Range;

use ramet_protocol::cpu::host_cpuid;

use crate::load::random_below;

const SPINS: u64 = 2_000_000;

const X87_CONTROL: Range<usize> = 0..2;
const X87_TAGS: usize = 4;
const MXCSR: Range<usize> = 24..28;
const X87_REGISTERS: usize = 32;
const XMM_REGISTERS: Range<usize> = 160..416;
const XSTATE_BV: Range<usize> = 512..520;

const LEGACY_COMPONENTS: u64 = 0b11;
const PKRU: u32 = 9;
/// The components after the header, each with its bit in XCR0. Any value is valid for them.
const EXTENDED: [(u32, &str); 6] = [
    (2, "the upper halves of YMM"),
    (5, "the AVX-512 masks"),
    (6, "the upper halves of ZMM"),
    (7, "ZMM16 to ZMM31"),
    (PKRU, "PKRU"),
    (19, "R16 to R31"),
];

#[derive(Clone)]
#[repr(align(64))]
struct Area([u8; 4096]);

/// What [`hold`] puts in the registers, or finds there.
#[derive(Clone)]
struct Values {
    area: Area,
    /// R8 to R15.
    general: [u64; 8],
}

pub struct Registers {
    /// Each register file, and where it is in an area.
    files: Vec<(&'static str, Range<usize>)>,
    components: u64,
    random: u64,
}

/// The bits of XCR0 whose registers are held, or 0 if there is no XSAVE.
pub fn held_components() -> u64 {
    if !is_x86_feature_detected!("xsave") {
        return 0;
    }
    let known = EXTENDED.iter().fold(LEGACY_COMPONENTS, |all, (bit, _)| all | 1 << bit);
    // SAFETY: the CPU has XSAVE, and the kernel has turned it on.
    known & unsafe { _xgetbv(0) }
}

impl Registers {
    pub fn new(seed: u64) -> Self {
        let components = held_components();
        let mut files = vec![("XMM", XMM_REGISTERS)];
        // Each has 10 bytes in a slot of 16.
        files.extend((X87_REGISTERS..).step_by(16).take(8).map(|start| ("the x87 stack", start..start + 10)));
        for (bit, name) in EXTENDED.into_iter().filter(|(bit, _)| components >> bit & 1 == 1) {
            let [size, offset, ..] = host_cpuid(0xd, bit);
            let length = if bit == PKRU { 4 } else { size };
            files.push((name, offset as usize..(offset + length) as usize));
        }
        Self { files, components, random: seed }
    }

    pub fn pass(&mut self) -> io::Result<()> {
        let wanted = self.draw();
        self.compare(&wanted, &hold(&wanted, self.components))
    }

    fn draw(&mut self) -> Values {
        let mut next = |bound| random_below(&mut self.random, bound);
        let mut area = [0; 4096];
        for (name, place) in &self.files {
            area[place.clone()].fill_with(|| next(256) as u8);
            if *name == "PKRU" {
                // All of this program's memory has key 0, which must stay open.
                area[place.start] &= !0b11;
            }
        }
        // Only the rounding and the flags vary: every exception stays masked.
        area[X87_CONTROL].copy_from_slice(&(0x037f | (next(4) as u16) << 10).to_le_bytes());
        area[MXCSR].copy_from_slice(&(0x1f80 | (next(4) as u32) << 13 | next(64) as u32).to_le_bytes());
        area[X87_TAGS] = 0xff;
        area[XSTATE_BV].copy_from_slice(&self.components.to_le_bytes());
        Values { area: Area(area), general: [(); 8].map(|()| next(u64::MAX)) }
    }

    fn compare(&self, wanted: &Values, found: &Values) -> io::Result<()> {
        let changed = |name| Err(io::Error::other(format!("the values in {name} changed")));
        let controls = [("the x87 control word", X87_CONTROL), ("MXCSR", MXCSR)];
        for (name, place) in self.files.iter().chain(&controls) {
            if wanted.area.0[place.clone()] != found.area.0[place.clone()] {
                return changed(*name);
            }
        }
        if wanted.general != found.general { changed("the general registers") } else { Ok(()) }
    }
}

/// Loads `wanted`, spins, and returns what the registers then hold.
fn hold(wanted: &Values, components: u64) -> Values {
    let mut own = Area([0; 4096]);
    let mut found = Values { area: own.clone(), general: wanted.general };
    let [r8, r9, r10, r11, r12, r13, r14, r15] = &mut found.general;
    macro_rules! hold_with {
        ($save:literal, $restore:literal) => {
            asm!(
                concat!($save, " [rsi]"),
                concat!($restore, " [rdi]"),
                "mov edi, {spins}",
                "2: dec edi",
                "jnz 2b",
                concat!($save, " [rcx]"),
                concat!($restore, " [rsi]"),
                spins = const SPINS,
                in("eax") components as u32,
                in("edx") 0,
                in("rsi") &raw mut own,
                in("rcx") &raw mut found.area,
                inout("rdi") &raw const wanted.area => _,
                inout("r8") *r8, inout("r9") *r9, inout("r10") *r10, inout("r11") *r11,
                inout("r12") *r12, inout("r13") *r13, inout("r14") *r14, inout("r15") *r15,
                options(nostack),
            )
        };
    }
    // SAFETY: each area is aligned, and large enough for these components. `wanted` has valid values and
    // leaves this program's memory open, and the last instruction puts back what the registers held.
    unsafe {
        if components == 0 { hold_with!("fxsave64", "fxrstor64") } else { hold_with!("xsave64", "xrstor64") }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_come_back_and_a_changed_bit_in_any_file_is_named() {
        let mut registers = Registers::new(7);
        let wanted = registers.draw();
        let found = hold(&wanted, registers.components);
        registers.compare(&wanted, &found).unwrap();
        for (name, place) in &registers.files {
            let mut changed = found.clone();
            changed.area.0[place.end - 1] ^= 1;
            assert!(registers.compare(&wanted, &changed).unwrap_err().to_string().contains(name));
        }
    }
}
