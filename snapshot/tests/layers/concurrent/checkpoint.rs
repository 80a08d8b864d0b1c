//! Sealed stacks, kept together with what they must hold for good.

use std::collections::VecDeque;
use std::os::unix::fs::FileExt;

use ramet_snapshot::{PAGE_SIZE, Stack};

use super::content::{self, Version, ZEROS};

/// How many stacks are kept. It bounds the memory and the open files of a long run.
const KEPT: usize = 12;

/// The result of a seal.
pub struct Checkpoint {
    pub stack: Stack,
    /// The version of each page at the seal's pause.
    pub versions: Vec<Version>,
}

impl Checkpoint {
    /// Reads the layers' files, so that the check does not depend on the code that maps them.
    fn check(&self, place: &str) {
        let mut found = [0; PAGE_SIZE as usize];
        for (piece, layer) in self.stack.pieces(self.stack.all()) {
            for page in piece.start..piece.end {
                let version = self.versions[page as usize];
                match layer {
                    Some(layer) => layer.file().read_exact_at(&mut found, page * PAGE_SIZE).unwrap(),
                    None if version == ZEROS => continue,
                    None => found.fill(0),
                }
                content::check(place, page, version, &found);
            }
        }
    }

    /// Covers the whole file, so it also shows a write to a page that the stack does not use.
    fn newest_layer_hash(&self) -> Option<[u8; 32]> {
        self.stack.layers().last().map(|layer| layer.read_all(|_, _| Ok(())).unwrap())
    }
}

/// Checks each stack when it is new, and again after many more seals.
#[derive(Default)]
pub struct Checkpoints {
    /// Oldest first, each with the hash that its newest layer had at first.
    kept: VecDeque<(Checkpoint, Option<[u8; 32]>)>,
}

impl Checkpoints {
    pub fn add(&mut self, checkpoint: Checkpoint) {
        let hash = checkpoint.newest_layer_hash();
        checkpoint.check("a stack that was just sealed");
        self.kept.push_back((checkpoint, hash));
        self.recheck_all_but(KEPT);
    }

    pub fn newest(&self) -> &Checkpoint {
        &self.kept.back().expect("nothing was sealed yet").0
    }

    pub fn finish(mut self) {
        self.recheck_all_but(0);
    }

    fn recheck_all_but(&mut self, newest: usize) {
        for (checkpoint, hash) in self.kept.drain(..self.kept.len().saturating_sub(newest)) {
            checkpoint.check("a stack that was right when it was sealed");
            assert_eq!(checkpoint.newest_layer_hash(), hash, "a layer has changed since it was sealed");
        }
    }
}
