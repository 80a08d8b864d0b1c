//! Runs a script that is longer than the 128 KiB which Linux allows for one argument.
//!
//! The script goes into several environment variables. In its place the interpreter gets a short one, which
//! removes those variables and evaluates their text. So the script's input and arguments stay as they were.

use std::collections::BTreeMap;

/// Leaves room for the variable's name.
const PIECE_BYTES: usize = (128 << 10) - 64;

#[derive(Clone, Copy)]
enum Language {
    Shell,
    Python,
    Node,
}

/// Does nothing unless `argv` gives a long script to an interpreter that is known here.
pub fn move_to_environment(argv: &mut [String], environment: &mut BTreeMap<String, String>) {
    let Some(index) = argv.iter().position(|argument| argument.len() > PIECE_BYTES) else { return };
    let Some((language, start)) = find_script(argv, index) else { return };
    let script = argv[index].split_off(start);
    let mut rest = script.as_str();
    let mut names = Vec::new();
    while !rest.is_empty() {
        let end = (0..=PIECE_BYTES.min(rest.len())).rfind(|end| rest.is_char_boundary(*end));
        let piece;
        (piece, rest) = rest.split_at(end.unwrap_or(rest.len()));
        let name = format!("RAMET_SCRIPT_{}", names.len());
        environment.insert(name.clone(), piece.into());
        names.push(name);
    }
    argv[index] += &match language {
        // Keep this on the script's first line, so that the line numbers in its errors stay right.
        Language::Shell => format!(r#"eval "unset {}; ${}""#, names.join(" "), names.join("$")),
        Language::Python => {
            format!(
                r#"exec(compile("".join(map(__import__("os").environ.pop, {names:?})), "<string>", "exec"))"#
            )
        }
        Language::Node => format!(
            r#"(0, eval)({names:?}.map((name) => [process.env[name], delete process.env[name]][0]).join(""))"#
        ),
    };
}

/// The language, and where in the argument the script starts, if the argument at `index` is one.
fn find_script(argv: &[String], index: usize) -> Option<(Language, usize)> {
    const EVAL: &str = "--eval=";
    let program = argv.first()?.rsplit('/').next()?;
    let option = argv[..index].last()?.as_str();
    let is_c = option.starts_with('-') && !option.starts_with("--") && option.contains('c');
    match program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') {
        "sh" | "bash" | "dash" | "ash" | "ksh" | "zsh" if is_c => Some((Language::Shell, 0)),
        "python" if is_c => Some((Language::Python, 0)),
        "node" if matches!(option, "-e" | "--eval") => Some((Language::Node, 0)),
        "node" if argv[index].starts_with(EVAL) => Some((Language::Node, EVAL.len())),
        _ => None,
    }
}
