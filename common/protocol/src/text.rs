//! Showing text that a user or a guest chose, so that it cannot command a terminal, forge a line or
//! reorder its neighbours.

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
