//! Keeps the memory for a spec bounded. A parser needs a hundred times the text of a small value, and each
//! step gets a copy of its variables and directory, so the length of the file is no bound by itself.

use ramet_protocol::agent::Program;
use ramet_protocol::json::count_values;
use ramet_protocol::limits::{MAX_JSON_VALUES, MAX_SPEC_STEPS_BYTES, MAX_TOML_TOKENS};
use toml_parser::Source;
use toml_parser::lexer::TokenKind::{Comma, Dot, Equals, LeftCurlyBracket, LeftSquareBracket};

use crate::{Checkout, Error, Layer, Result, Step};

/// About what a string takes beside its bytes, with its place in a list or a map.
const STRING_OVERHEAD: usize = 64;

pub fn check_json(text: &str) -> std::result::Result<(), String> {
    check_values(count_values(text.as_bytes()))
}

/// The lexer allocates nothing, where the parser first lists every token.
pub fn check_toml(text: &str) -> std::result::Result<(), String> {
    let mut values = 0;
    for (count, token) in Source::new(text).lex().enumerate() {
        // Each part of a dotted key makes a table.
        values +=
            usize::from(matches!(token.kind(), Comma | Dot | Equals | LeftCurlyBracket | LeftSquareBracket));
        check_values(values)?;
        if count == MAX_TOML_TOKENS {
            return Err(format!(
                "a spec has at most {MAX_TOML_TOKENS} words, signs and lines outside its strings"
            ));
        }
    }
    Ok(())
}

fn check_values(count: usize) -> std::result::Result<(), String> {
    if count > MAX_JSON_VALUES {
        Err(format!("a spec holds at most {MAX_JSON_VALUES} values"))
    } else {
        Ok(())
    }
}

/// Checks the total size of the build steps. Call it as they are added, and not only at the end.
pub fn check_layers(layers: &[Layer]) -> Result<()> {
    check_steps(layers.iter().flat_map(|layer| &layer.steps))
}

pub fn check_steps<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Result<()> {
    if steps.into_iter().map(bytes).sum::<usize>() > MAX_SPEC_STEPS_BYTES {
        return Err(Error::bad(format!(
            "its steps come to over {MAX_SPEC_STEPS_BYTES} bytes, as each has a copy of env and workdir"
        )));
    }
    Ok(())
}

fn bytes(step: &Step) -> usize {
    let size = |text: &String| text.len() + STRING_OVERHEAD;
    match step {
        Step::Run { title, exec } => {
            let words = match &exec.command {
                Program::Shell(script) => std::slice::from_ref(script),
                Program::Argv(words) => words,
            };
            let variables = exec.env.iter().flat_map(|(name, value)| [name, value]);
            words.iter().chain(variables).chain(&exec.workdir).chain([title]).map(size).sum()
        }
        Step::Write { path, bytes, .. } => size(path) + bytes.len(),
        Step::Checkout(Checkout { url, path, .. }) => size(url) + size(path),
    }
}
