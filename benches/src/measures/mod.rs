//! What is measured, and against which target.

mod compile;
mod depth;
mod fleet;
mod fork;
mod network;
mod space;
mod spec;
mod speed;
mod start;
mod steps;

use anyhow::{Result, bail};

use crate::lab::Lab;
use crate::products::Product;
use crate::products::firecracker::Snapshots;
use crate::report::{Row, Target};

const FIRECRACKER: Product = Product::Firecracker(Snapshots::Untracked);
const LEVEL: Target = Target::RatioAtMost(1.1);

pub struct Measure {
    /// Several where they share their guests; `run` then asks which are wanted.
    pub names: &'static [&'static str],
    pub run: fn(&Lab) -> Vec<Row>,
}

pub const ALL: &[Measure] = &[
    Measure { names: &["qemu-boot"], run: start::boot_beside_qemu },
    Measure { names: &["qemu-resume"], run: start::resume_beside_qemu },
    Measure { names: &["qemu-fork"], run: fork::beside_qemu },
    Measure { names: &["size-resume"], run: start::resume_by_size },
    Measure { names: &["size-fork"], run: fork::by_size },
    Measure { names: &["daemon"], run: start::through_daemon },
    Measure { names: &["spec"], run: spec::run },
    Measure { names: &["fleet"], run: fleet::run },
    Measure { names: &["boot"], run: start::boot },
    Measure { names: &["resume"], run: start::resume },
    Measure { names: &["cold-resume"], run: start::cold_resume },
    Measure { names: &["first-fork"], run: fork::first },
    Measure { names: &fork::LATER_NAMES, run: fork::later },
    Measure { names: &["pause"], run: fork::pause_by_change },
    Measure { names: &["depth"], run: depth::run },
    Measure { names: &["idle-forks"], run: space::idle_forks },
    Measure { names: &["speed"], run: speed::after_fork },
    Measure { names: &["parallel"], run: speed::two_at_once },
    Measure { names: &["snapshot"], run: space::snapshot },
    Measure { names: &["checkpoints"], run: compile::run },
    Measure { names: &["free-booted", "free-forked"], run: space::free },
    Measure { names: &["disk"], run: speed::disk },
    Measure { names: &["net-nat"], run: network::nat },
    Measure { names: &["net-tap"], run: network::tap },
];

pub fn names() -> Vec<&'static str> {
    ALL.iter().flat_map(|measure| measure.names).copied().collect()
}

/// Whether `word` is the measure's name, or the first words of it.
pub fn selects(word: &str, name: &str) -> bool {
    name.strip_prefix(word).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}

pub fn check_selection(words: &[String]) -> Result<()> {
    match words.iter().find(|word| !names().iter().any(|name| selects(word, name))) {
        Some(word) => bail!("there is no measure {word:?}; choose from {}", names().join(", ")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_first_words_select_a_family_of_measures() {
        let selected = |word| names().into_iter().filter(|name| selects(word, name)).collect::<Vec<_>>();
        assert_eq!(selected("size"), ["size-resume", "size-fork"]);
        assert_eq!(selected("boot"), ["boot"]);
        for word in ["", "siz", "fork"] {
            assert!(check_selection(&[word.to_owned()]).is_err(), "{word}");
        }
    }
}
