//! A command's text, as a history shows it.

use ramet_base::mask::Mask;
use ramet_machine::guest::session::{TERMINAL_SHELL, USERS_SHELL};
use ramet_protocol::agent::Program;
use ramet_protocol::limits::MAX_RECORDED_COMMAND_CHARS;

const CUT: char = '…';

pub fn of(program: &Program, mask: &Mask) -> String {
    let text = match program {
        Program::Shell(script) if [TERMINAL_SHELL, USERS_SHELL].contains(&script.as_str()) => "$SHELL".into(),
        Program::Shell(script) => mask.apply(script),
        Program::Argv(words) => {
            let mut text = String::new();
            for word in words {
                if text.chars().count() > MAX_RECORDED_COMMAND_CHARS {
                    break;
                }
                text.extend((!text.is_empty()).then_some(' '));
                // Mask first, since quoting could split a secret.
                text += &quoted(mask.apply(word));
            }
            text
        }
    };
    match text.char_indices().nth(MAX_RECORDED_COMMAND_CHARS) {
        Some(_) => text.chars().take(MAX_RECORDED_COMMAND_CHARS - 1).chain([CUT]).collect(),
        None => text,
    }
}

fn quoted(word: String) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "%+,-./:=@_".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use ramet_protocol::agent::Exec;

    use super::*;

    fn text(exec: Exec) -> String {
        of(&exec.command, &Mask::new(["it's-secret\n", "secret-too", " "], Vec::new()))
    }

    #[test]
    fn no_part_of_a_secret_is_left() {
        assert_eq!(text(Exec::shell("a it's-secret b secret-too")), "a *** b ***");
        assert_eq!(text(Exec::shell("é it's-secret-too!")), "é ***!");
        assert_eq!(text(Exec::argv(["echo", "k=it's-secret", "it's", ""])), r"echo 'k=***' 'it'\''s' ''");
        for lead in MAX_RECORDED_COMMAND_CHARS - 12..MAX_RECORDED_COMMAND_CHARS + 2 {
            assert!(!text(Exec::shell("é".repeat(lead) + "secret-too")).contains('s'));
        }
    }

    #[test]
    fn a_long_command_is_cut_and_says_so() {
        for exec in [Exec::shell("é".repeat(1 << 20)), Exec::argv(vec!["a"; 100_000])] {
            let text = text(exec);
            assert_eq!((text.chars().count(), text.ends_with(CUT)), (MAX_RECORDED_COMMAND_CHARS, true));
        }
        assert_eq!(text(Exec::shell(USERS_SHELL)), "$SHELL");
    }
}
