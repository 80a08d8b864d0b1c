//! Keeps docs/reference/cli.md equal to what `--help` prints.

use std::process::Command;
use std::{env, fs};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/cli.md");
const UPDATE: &str = "RAMET_UPDATE_OPENAPI";
const INTRODUCTION: &str = "# The `ramet` command

This is what `--help` prints for each command. `make docs` writes this page, so change the help and not the page.
";

fn help(command: &[&str]) -> String {
    // The help shows the values of some variables, and others turn colours on.
    let output = Command::new(env!("CARGO_BIN_EXE_ramet")).args(command).arg("--help").env_clear().output();
    let output = output.unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The names in the list under "Commands:".
fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    help.lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !name.is_empty() && *name != "help")
}

/// Adds a section for `command`, and one for each command below it.
fn describe(command: &[&str], page: &mut String) {
    let help = help(command);
    let level = if command.len() < 2 { "##" } else { "###" };
    let title = [&["ramet"][..], command].concat().join(" ");
    let text: Vec<_> = help.trim_end().lines().map(str::trim_end).collect();
    page.push_str(&format!("\n{level} {title}\n\n```text\n{}\n```\n", text.join("\n")));
    for name in subcommands(&help) {
        describe(&[command, &[name][..]].concat(), page);
    }
}

#[test]
fn the_checked_in_description_of_the_commands_is_current() {
    let mut current = INTRODUCTION.to_owned();
    describe(&[], &mut current);
    assert!(current.contains("\n### ramet vm fork\n"), "the subcommands were not found:\n{current}");
    if env::var_os(UPDATE).is_some() {
        fs::write(FILE, &current).unwrap();
    }
    assert!(
        fs::read_to_string(FILE).is_ok_and(|file| file == current),
        "docs/reference/cli.md is out of date; rewrite it with `make docs`"
    );
}
