//! What is measured, and against which target.

mod burst;
mod checkpoints;
mod commit;
mod compile;
mod depth;
mod disk;
mod fleet;
mod fork;
mod later;
mod network;
mod overhead;
mod restore;
pub mod seal;
mod small_files;
mod space;
mod spec;
mod speed;
mod start;
mod steps;
mod targets;
mod transfer;

use anyhow::{Result, bail};

use crate::lab::Lab;
use crate::options::Selection;
use crate::report::{Row, Table};

/// The word that selects both tables of targets.
pub const TARGETS: &str = "targets";
/// What `--quick` measures.
pub const QUICK: [&str; 4] = ["resume", "create-snapshot", "later-16-contiguous", "later-256-contiguous"];

pub struct Measure {
    pub table: Table,
    /// Several where they share their guests; `run` then asks which are wanted.
    pub names: &'static [&'static str],
    pub run: fn(&Lab) -> Vec<Row>,
}

const fn measure(table: Table, names: &'static [&'static str], run: fn(&Lab) -> Vec<Row>) -> Measure {
    Measure { table, names, run }
}

pub const ALL: &[Measure] = &[
    measure(Table::Firecracker, &["resume", "rollback", "create-snapshot"], restore::from_saved_state),
    measure(Table::Firecracker, &["create-default"], restore::create_default),
    measure(Table::Firecracker, &["create-debian"], restore::create_debian),
    measure(Table::Firecracker, &["burst-snapshot", "burst-fork"], burst::run),
    measure(Table::Firecracker, &["first-fork", "first-touch", "later-new"], fork::of_new_guests),
    measure(Table::Firecracker, later::NAMES, later::run),
    measure(Table::Firecracker, &["compile"], compile::in_a_fork),
    measure(Table::Firecracker, &["disk"], disk::run),
    measure(Table::Ramet, &["overhead-resume", "overhead-fork"], overhead::run),
    measure(Table::Ramet, &["flushes"], commit::run),
    measure(Table::Ramet, transfer::NAMES, transfer::run),
    measure(Table::Ramet, &["small-files"], small_files::run),
    measure(Table::Ramet, &["checkpoints"], checkpoints::run),
    measure(Table::Ramet, &[seal::NAME], seal::run),
    measure(Table::Ramet, &["idle-forks"], space::idle_forks),
    measure(Table::Ramet, &["depth"], depth::run),
    measure(Table::Ramet, &["cold-resume"], start::cold_resume),
    measure(Table::Other, &["qemu-boot"], start::boot_beside_qemu),
    measure(Table::Other, &["qemu-resume"], start::resume_beside_qemu),
    measure(Table::Other, &["qemu-fork"], fork::beside_qemu),
    measure(Table::Other, &["size-resume"], start::resume_by_size),
    measure(Table::Other, &["size-fork"], fork::by_size),
    measure(Table::Other, &["daemon"], start::through_daemon),
    measure(Table::Other, &["spec"], spec::run),
    measure(Table::Other, &["fleet"], fleet::run),
    measure(Table::Other, &["boot"], start::boot),
    measure(Table::Other, &["later-256-writing"], later::while_writing),
    measure(Table::Other, &["pause"], later::pause_by_change),
    measure(Table::Other, &["speed"], speed::after_fork),
    measure(Table::Other, &["parallel"], speed::two_at_once),
    measure(Table::Other, &["snapshot"], space::snapshot),
    measure(Table::Other, &["free-booted", "free-forked"], space::free),
    measure(Table::Other, &["net-nat"], network::nat),
    measure(Table::Other, &["net-tap"], network::tap),
];

pub fn names() -> Vec<&'static str> {
    ALL.iter().flat_map(|measure| measure.names).copied().collect()
}

/// The measures that the words of `--only` choose. No words choose all.
pub fn select(words: &[String]) -> Selection {
    let is_chosen = |name: &&str| words.is_empty() || words.iter().any(|word| selects(word, name));
    Selection {
        measures: names().into_iter().filter(is_chosen).collect(),
        has_other_rows: words.is_empty() || !words.iter().all(|word| is_table(word)),
    }
}

/// Whether `word` names the measure, or the table of targets that it is in.
fn selects(word: &str, name: &str) -> bool {
    let is_in_table = |measure: &Measure| measure.names.contains(&name) && selects_table(word, measure.table);
    begins(word, name) || ALL.iter().any(is_in_table)
}

fn is_table(word: &str) -> bool {
    ALL.iter().any(|measure| selects_table(word, measure.table))
}

fn selects_table(word: &str, table: Table) -> bool {
    match table {
        Table::Firecracker => begins(word, &format!("{TARGETS}-firecracker")),
        Table::Ramet => begins(word, &format!("{TARGETS}-ramet")),
        Table::Other => false,
    }
}

/// Whether `word` is the name, or the first words of it.
fn begins(word: &str, name: &str) -> bool {
    name.strip_prefix(word).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}

pub fn check_selection(words: &[String]) -> Result<()> {
    match words.iter().find(|word| !names().iter().any(|name| selects(word, name))) {
        Some(word) => bail!("there is no measure {word:?}; choose from {TARGETS}, {}", names().join(", ")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_set_names_measures() {
        assert!(QUICK.iter().all(|name| names().contains(name)));
    }

    #[test]
    fn one_word_selects_both_tables_of_targets_and_nothing_else() {
        for measure in ALL {
            for name in measure.names {
                assert_eq!(selects(TARGETS, name), measure.table != Table::Other, "{name}");
                assert_eq!(selects("targets-ramet", name), measure.table == Table::Ramet, "{name}");
            }
        }
    }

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
