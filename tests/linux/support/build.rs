//! A spec in a file, and what `vm create --spec` says of its layers.

use std::fs;
use std::path::PathBuf;

use ramet_tests::{Ended, Home, Job, Vm, host, text};
use serde_json::Value;
use tempfile::TempDir;

use super::patiently;

/// Prints a word that no other run prints, and so shows whether a step ran again.
pub const UNIQUE: &str = "cat /proc/sys/kernel/random/uuid";

pub struct SpecFile<'a> {
    home: &'a Home,
    path: PathBuf,
    _directory: TempDir,
}

pub struct Built<'a> {
    pub vm: Vm<'a>,
    pub output: String,
}

impl<'a> SpecFile<'a> {
    pub fn named(home: &'a Home, name: &str, content: &str) -> Self {
        let directory = host::scratch();
        let path = directory.path().join(name);
        fs::write(&path, content).unwrap();
        Self { home, path, _directory: directory }
    }

    pub fn json(home: &'a Home, spec: &Value) -> Self {
        Self::named(home, "spec.json", &format!("{spec:#}"))
    }

    pub fn path(&self) -> &str {
        text(&self.path)
    }

    pub fn begin(&self, options: &[&str]) -> Job {
        self.home.start(&[&["vm", "create", "--spec", self.path()], options].concat())
    }

    #[track_caller]
    pub fn attempt(&self, options: &[&str]) -> Ended {
        self.begin(options).finish()
    }

    #[track_caller]
    pub fn finish(&self, create: Job) -> Built<'a> {
        let ended = patiently(create);
        Built { vm: Vm::new(self.home, ended.ok()), output: ended.stderr }
    }

    #[track_caller]
    pub fn create(&self, options: &[&str]) -> Built<'a> {
        self.finish(self.begin(options))
    }
}

impl Built<'_> {
    pub fn layers(&self) -> String {
        layers(&self.output)
    }
}

/// What became of each layer, such as `cached building`.
pub fn layers(output: &str) -> String {
    let words = output.lines().filter_map(|line| line.strip_prefix("layer ")?.split(' ').nth(1));
    words.collect::<Vec<_>>().join(" ")
}
