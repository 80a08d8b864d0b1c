//! Shell completions and man pages, made from the definitions of the commands.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;

use crate::output::Output;

#[derive(Args)]
pub struct Completions {
    /// The shell that is to read the script
    shell: Shell,
}

#[derive(Args)]
pub struct ManPages {
    /// Where to write them
    directory: PathBuf,
}

pub fn completions(Completions { shell }: Completions, ramet: Command, output: Output) -> Result<()> {
    // The generators would offer the hidden commands too.
    let mut shown = Command::new("ramet")
        .version(env!("CARGO_PKG_VERSION"))
        .args(ramet.get_arguments())
        .subcommands(ramet.get_subcommands().filter(|command| !command.is_hide_set()));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, "ramet", &mut script);
    let script = String::from_utf8(script)?;
    output.result(&script, || script.clone())
}

pub fn man_pages(ManPages { directory }: ManPages, ramet: Command) -> Result<()> {
    fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(ramet, &directory))
        .with_context(|| format!("cannot write the man pages to {}", directory.display()))
}
