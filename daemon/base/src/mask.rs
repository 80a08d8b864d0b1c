//! Keeps the values of a VM's secrets out of the text that the daemon stores or sends about that VM.
//!
//! Text is masked where it enters the daemon, before it is cut or escaped: a guest's calls, its agent's
//! replies, excerpts of its console, and commands. Every event is masked once more, so that none depends
//! on its source to do so.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ramet_protocol::agent::{Command, Reply};
use ramet_protocol::limits::{LISTED_COMMAND_CHARS, MAX_MASKED_TEXT_BYTES, MIN_MASKED_LINE_BYTES};

const STARS: &str = "***";

/// The default hides nothing.
#[derive(Clone, Default)]
pub struct Mask {
    /// Each way in which a present value may be written. None is empty.
    spellings: Arc<[String]>,
    /// Programs that started before a secret was replaced or deleted still have these.
    former: Arc<[FormerValue]>,
    /// Set if the secrets could not be read.
    hides_all: bool,
}

/// Enough to recognize a value that is no longer stored.
#[derive(Clone, PartialEq, Eq)]
pub struct FormerValue {
    pub bytes: usize,
    /// The sum of its bytes. A rolling sum rules out most positions in a text without hashing them.
    pub sum: u8,
    pub hash: [u8; 32],
}

impl FormerValue {
    pub fn of(value: &str) -> Self {
        let sum = value.bytes().fold(0, u8::wrapping_add);
        Self { bytes: value.len(), sum, hash: blake3::hash(value.as_bytes()).into() }
    }
}

/// The ways in which a value turns up in text: plain, quoted, or one line at a time.
pub fn spellings(value: &str) -> Vec<String> {
    // A value that was read from a file ends in a newline, and is typed without it.
    let value = value.trim();
    let quoted = [value.escape_debug().to_string().replace(r"\'", "'"), value.replace('\'', r"'\''")];
    let lines = value.lines().map(str::trim).filter(|line| line.len() >= MIN_MASKED_LINE_BYTES);
    let mut all: Vec<_> = lines.chain([value]).map(str::to_owned).chain(quoted).collect();
    all.retain(|spelling| !spelling.is_empty());
    all.sort();
    all.dedup();
    all
}

impl Mask {
    pub fn new<'a>(values: impl IntoIterator<Item = &'a str>, former: Vec<FormerValue>) -> Self {
        let spellings = values.into_iter().flat_map(spellings).collect();
        Self { spellings, former: former.into(), hides_all: false }
    }

    /// For when the secrets cannot be read.
    pub fn hiding_all() -> Self {
        Self { hides_all: true, ..Self::default() }
    }

    /// `text`, with `***` for each value in it. No part of one is left where two overlap.
    pub fn apply(&self, text: &str) -> String {
        self.hide(text, false)
    }

    /// As [`Self::apply`], for text whose end was cut off, perhaps in the middle of a value.
    pub fn apply_to_start(&self, text: &str) -> String {
        self.hide(text, true)
    }

    /// As [`Self::apply`], which cuts long text, for all of a log. It may take long enough to block.
    pub fn apply_to_log(&self, log: &str) -> String {
        self.replace(log, self.find(log))
    }

    /// Masks an agent's errors, and the commands that it lists.
    pub fn apply_to_reply(&self, mut reply: Reply) -> Reply {
        match &mut reply {
            Reply::Failed(failure) => failure.message = self.apply(&failure.message),
            Reply::Commands { commands } => {
                for Command { command: text, .. } in commands {
                    *text = self.hide(text, text.chars().count() >= LISTED_COMMAND_CHARS);
                }
            }
            _ => {}
        }
        reply
    }

    /// Whether a program's output has a present value in it.
    pub fn finds_in(&self, output: &str) -> bool {
        self.hides_all || self.spellings.iter().any(|spelling| output.contains(spelling))
    }

    fn hide(&self, whole: &str, was_cut: bool) -> String {
        let end = (0..=whole.len().min(MAX_MASKED_TEXT_BYTES)).rfind(|at| whole.is_char_boundary(*at));
        let text = &whole[..end.unwrap_or(0)];
        let mut found = self.find(text);
        if was_cut || text.len() < whole.len() {
            found.extend(self.find_unfinished(text));
        }
        self.replace(text, found)
    }

    fn replace(&self, text: &str, mut found: Vec<Range<usize>>) -> String {
        if self.hides_all {
            return STARS.to_owned();
        }
        found.sort_by_key(|range| range.start);
        let mut shown = String::new();
        let mut done = 0;
        for range in found {
            if range.start >= done {
                shown += &text[done..range.start];
                shown += STARS;
            }
            done = done.max(range.end);
        }
        shown + &text[done..]
    }

    fn find(&self, text: &str) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        for spelling in self.spellings.iter() {
            found.extend(text.match_indices(spelling).map(|(at, _)| at..at + spelling.len()));
        }
        // They are sorted by length, so each piece of the text is hashed at most once for each length.
        for alike in self.former.chunk_by(|a, b| a.bytes == b.bytes) {
            let length = alike[0].bytes;
            let mut sum = 0u8;
            for (index, byte) in text.bytes().enumerate() {
                sum = sum.wrapping_add(byte);
                let Some(start) = (index + 1).checked_sub(length) else { continue };
                let is_former = |piece: &str| alike.contains(&FormerValue::of(piece));
                if alike.iter().any(|value| value.sum == sum)
                    && text.get(start..=index).is_some_and(is_former)
                {
                    found.push(start..index + 1);
                }
                sum = sum.wrapping_sub(text.as_bytes()[start]);
            }
        }
        found
    }

    /// The longest suffix of `text` that is the start of a value.
    fn find_unfinished(&self, text: &str) -> Option<Range<usize>> {
        let begins_value = |at: &usize| self.spellings.iter().any(|value| value.starts_with(&text[*at..]));
        text.char_indices().map(|(at, _)| at).find(begins_value).map(|at| at..text.len())
    }
}

impl fmt::Debug for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mask")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    const KEY: &str = "-----BEGIN KEY-----\nMIIEvQIBADANBg\nab==\n-----END KEY-----\n";

    #[test]
    fn a_value_is_found_whole_quoted_and_line_by_line() {
        let mask = Mask::new([KEY, "it's \"so\"", " "], Vec::new());
        assert_eq!(mask.apply(&format!("key {KEY}.")), "key ***\n.");
        assert_eq!(mask.apply(&format!("no user {KEY:?}")), "no user \"***\\n\"");
        assert_eq!(mask.apply("line MIIEvQIBADANBg ab=="), "line *** ab==");
        assert_eq!(mask.apply(r#"echo 'it'\''s "so"' "it's \"so\"""#), r#"echo '***' "***""#);
    }

    #[test]
    fn a_cut_leaves_no_start_of_a_value() {
        let mask = Mask::new(["hunter2"], Vec::new());
        assert_eq!(mask.apply("go hunt"), "go hunt");
        assert_eq!(mask.apply_to_start("go hunt"), "go ***");
        let long = "é".repeat(MAX_MASKED_TEXT_BYTES / 2 - 2) + "hunter2 and more";
        assert!(mask.apply(&long).ends_with("é***"));
        assert!(mask.apply_to_log(&long).ends_with("é*** and more"));
    }

    #[test]
    fn the_commands_that_an_agent_lists_are_masked_up_to_their_cut() {
        let padding = " ".repeat(LISTED_COMMAND_CHARS - 4);
        let listed = |texts: [String; 2]| Reply::Commands {
            commands: texts.map(|text| from_value(json!({"id": "a", "command": text})).unwrap()).into(),
        };
        let reply = listed(["login hunter2 hunt".into(), format!("{padding}hunt")]);
        let masked = listed(["login *** hunt".into(), format!("{padding}***")]);
        assert_eq!(Mask::new(["hunter2"], Vec::new()).apply_to_reply(reply), masked);
    }
}
