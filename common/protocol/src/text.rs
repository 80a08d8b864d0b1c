//! Text from outside: decoding a file that a person saved, and escaping what a user or a guest chose so
//! that it cannot command a terminal, forge a line or reorder its neighbours.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotText {
    /// `line` has the first invalid byte, and counts from 1.
    #[error("it is not UTF-8; save it as that")]
    Utf8 { line: usize },
    #[error("it is not valid UTF-16")]
    Utf16,
}

/// A file's text, without its byte-order mark. The file is UTF-8, or UTF-16 if the mark says so.
/// Line ends stay as they are.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    match Encoding::for_bom(bytes) {
        Some((utf16, mark)) if utf16 != UTF_8 => {
            utf16.decode_without_bom_handling_and_without_replacement(&bytes[mark..]).ok_or(NotText::Utf16)
        }
        _ => decode_utf8(bytes).map(Cow::Borrowed),
    }
}

/// As [`decode`], for a format that must be UTF-8.
pub fn decode_utf8(bytes: &[u8]) -> Result<&str, NotText> {
    match str::from_utf8(bytes) {
        Ok(text) => Ok(without_bom(text)),
        Err(error) => {
            let line = 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
            Err(NotText::Utf8 { line })
        }
    }
}

/// For a file's text that arrives already decoded, as in a JSON string.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// Unicode's control characters, its separators of lines and paragraphs, and its `Bidi_Control` ones.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line, with each control character as an escape such as `\n` or `\u{1b}`. A backslash stays as it is,
/// so text that is escaped twice does not change again.
pub fn escape(text: &str) -> String {
    escape_all_but(text, &[])
}

/// As [`escape`], for text whose line ends and tabs are its own layout.
pub fn escape_lines(text: &str) -> String {
    escape_all_but(text, &['\n', '\r', '\t'])
}

fn escape_all_but(text: &str, kept: &[char]) -> String {
    replace_controls(text, kept, |c| c.escape_default().to_string())
}

/// The same JSON value, without the control characters that JSON allows in a string, such as C1's.
pub fn escape_json(json: &str) -> String {
    replace_controls(json, &['\n'], |c| format!("\\u{:04x}", u32::from(c)))
}

fn replace_controls(text: &str, kept: &[char], escape: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) && !kept.contains(&c) {
            shown += &escape(c);
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\\ 👩‍💻\n\t\x1b[2J\x7f\u{9b}\u{2028}\u{202e}\u{2066}";

    #[test]
    fn a_file_reads_the_same_in_each_encoding() {
        let marked = "\u{feff}é\r\n";
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
        for bytes in ["é\r\n".into(), marked.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode(&bytes).unwrap(), "é\r\n");
        }
        assert_eq!(decode_utf8(&utf16(u16::to_le_bytes)), Err(NotText::Utf8 { line: 1 }));
    }

    #[test]
    fn invalid_bytes_are_refused() {
        assert_eq!(decode(b"a\ncaf\xe9"), Err(NotText::Utf8 { line: 2 }));
        for bytes in [&b"\xff\xfea"[..], b"\xff\xfe\x00\xd8"] {
            assert_eq!(decode(bytes), Err(NotText::Utf16));
        }
    }

    #[test]
    fn control_characters_become_escapes_once_and_other_text_stays() {
        let shown = r"é\ 👩‍💻\n\t\u{1b}[2J\u{7f}\u{9b}\u{2028}\u{202e}\u{2066}";
        assert_eq!([escape(HOSTILE), escape(shown)], [shown; 2]);
        assert_eq!(escape_lines("a\r\n\tb\x07"), "a\r\n\tb\\u{7}");
    }

    #[test]
    fn escaped_json_has_the_same_value() {
        let json = escape_json(&serde_json::to_string_pretty(&[HOSTILE]).unwrap());
        assert!(!json.replace('\n', "").contains(is_control), "{json}");
        assert_eq!(serde_json::from_str::<[String; 1]>(&json).unwrap(), [HOSTILE]);
    }
}
