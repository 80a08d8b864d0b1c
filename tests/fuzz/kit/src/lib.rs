//! What the bodies of the fuzz targets share. `tests/fuzz/README.md` says how they are run.

mod input;

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

pub use input::Input;
pub use tempfile::TempDir;

/// How many spoiled seeds a replay tries.
const VARIANTS: usize = 200;
/// Unlike a length, it survives the insertion of a byte.
const SEPARATOR: &[u8] = b"\xf5PART\xf5";

pub struct Target {
    /// That of its program, and of its folder in `tests/fuzz/failures`.
    pub name: &'static str,
    /// Panics at a fault. Says whether the input got past the code's checks.
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Runs each input that once failed, the seeds, and the same variants of them each time. Returns
    /// the share of the seeds that got past the code's checks.
    pub fn replay(&self) -> f64 {
        let run = |input: &[u8]| {
            catch_unwind(|| (self.run)(input)).unwrap_or_else(|_| panic!("of b\"{}\"", input.escape_ascii()))
        };
        let failures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../failures").join(self.name);
        for file in fs::read_dir(failures).into_iter().flatten() {
            run(&fs::read(file.unwrap().path()).unwrap());
        }
        let seeds = (self.seeds)();
        for (seed, choices) in seeds.iter().cycle().zip(noise(VARIANTS, 16)) {
            let mut variant = seed.clone();
            Input::new(&choices).spoil(&mut variant);
            run(&variant);
        }
        seeds.iter().filter(|seed| run(seed)).count() as f64 / seeds.len() as f64
    }

    pub fn write_seeds(&self, directory: &Path) {
        for (index, seed) in (self.seeds)().iter().enumerate() {
            fs::write(directory.join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

/// Seeds for a target that reads its input as choices. They are the same each time.
pub fn noise(count: usize, length: usize) -> Vec<Vec<u8>> {
    let mut state = 1u64;
    let mut byte = || {
        // Knuth's generator for MMIX.
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 56) as u8
    };
    (0..count).map(|_| (0..length).map(|_| byte()).collect()).collect()
}

/// One input from several messages.
pub fn join(parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
    parts.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(SEPARATOR)
}

/// The reverse of [`join`]. There is at least one part.
pub fn split(mut input: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(at) = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR) {
        parts.push(&input[..at]);
        input = &input[at + SEPARATOR.len()..];
    }
    parts.push(input);
    parts
}

/// In RAM where it can be.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
