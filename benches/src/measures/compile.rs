//! A compile in the guest, and what it takes in a fork.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::steps::{self, contestants};
use super::targets::{API, FIRECRACKER, NO_SLOWER};
use crate::lab::Lab;
use crate::products::vm::Vm;
use crate::race::race;
use crate::report::Row;
use crate::{files, host, process};

const SOURCES: usize = 8;
const FUNCTIONS: usize = 25;

/// Each run has a new fork of a guest that has compiled before.
pub fn in_a_fork(lab: &Lab) -> Vec<Row> {
    if !has_compiler(lab) {
        return Vec::new();
    }
    let mut contestants = contestants(lab, &[API, FIRECRACKER], |product| {
        let parent = steps::standard_guest(lab, product, "0")?;
        install(lab, &*parent)?;
        Ok(parent)
    });
    let [times] = race(lab.long_runs(), &mut contestants, |parent| {
        let child = steps::fork(lab, &mut **parent)?.child;
        Ok([compile(lab, &*child, host::scale())?])
    });
    vec![Row::times("a compile in a fork", &times, 1, NO_SLOWER)]
}

pub fn has_compiler(lab: &Lab) -> bool {
    let is_there = output("gcc", "--version").is_ok();
    if !is_there {
        lab.note("The compiles are left out: gcc is not on PATH.");
    }
    is_there
}

/// Copies the compiler and the sources into the guest, and compiles one of them.
pub fn install(lab: &Lab, vm: &dyn Vm) -> Result<()> {
    let root = files::scratch_in(lab.scratch())?;
    stage(root.path())?;
    vm.connect()?.copy_in(root.path(), "/build")?;
    compile(lab, vm, 1)?;
    vm.shell("sync").map(drop)
}

/// Compiles `count` files, one after another, and returns the time by the host's clock.
pub fn compile(lab: &Lab, vm: &dyn Vm, count: u64) -> Result<f64> {
    let script = format!(
        "for n in $(seq {count}); do chroot /build /usr/bin/gcc -nostdinc -O2 -g -c /$((n % {SOURCES})).c -o /$n.o || exit; done"
    );
    Ok(steps::observe(lab, vm, &format!("compile {count}"), || vm.shell(&script))?.0)
}

/// The host's own compiler and assembler, with their libraries, and sources that need no headers.
fn stage(root: &Path) -> Result<()> {
    let programs =
        ["/usr/bin/gcc".to_owned(), "/usr/bin/as".to_owned(), output("gcc", "-print-prog-name=cc1")?];
    for program in &programs {
        let libraries = output("ldd", program)?;
        let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
        for file in libraries.chain([program.as_str()]) {
            let copy = root.join(file.trim_start_matches('/'));
            fs::create_dir_all(copy.parent().unwrap_or(root))?;
            fs::copy(file, copy).with_context(|| format!("cannot copy {file}"))?;
        }
    }
    fs::create_dir(root.join("tmp"))?;
    (0..SOURCES).try_for_each(|index| Ok(fs::write(root.join(format!("{index}.c")), source(index))?))
}

fn output(program: &str, argument: &str) -> Result<String> {
    Ok(String::from_utf8(process::output(Command::new(program).arg(argument))?)?.trim().to_owned())
}

fn source(seed: usize) -> String {
    let mut text = "struct node { struct node *left, *right; long key, sums[8]; };\n".to_owned();
    for n in (0..FUNCTIONS).map(|n| seed * FUNCTIONS + n + 3) {
        let _ = writeln!(
            text,
            "long walk{n}(struct node *at, long key, long *out, int size) {{
                 long total = {n};
                 for (; at; at = key < at->key ? at->left : at->right)
                     for (int i = 0; i < size; i++)
                         switch ((at->key + i) % 4) {{
                         case 0: total += at->sums[i & 7] * {n}; break;
                         case 1: out[i] = total / {n} ^ key; break;
                         case 2: at->sums[total & 7] -= out[i] >> 3; break;
                         default: if (total > key) total = out[size - i - 1] % {n};
                         }}
                 return total;
             }}"
        );
    }
    text
}
