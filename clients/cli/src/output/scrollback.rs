//! Old output, made fit to be shown again.

const ESC: u8 = 0x1b;
const BELL: u8 = 7;

/// Drops the questions that programs asked of an earlier terminal. The user's would answer them, and
/// so type into whatever runs now.
pub fn without_queries(mut rest: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(rest.len());
    while let Some(first) = rest.first() {
        match query_length(rest) {
            Some(length) => rest = &rest[length..],
            None => {
                kept.push(*first);
                rest = &rest[1..];
            }
        }
    }
    kept
}

/// The forms are those of ECMA-48, sections 5.4 and 5.6.
fn query_length(bytes: &[u8]) -> Option<usize> {
    let [ESC, opener, body @ ..] = bytes else { return None };
    let (length, is_query) = match opener {
        b'[' => {
            let end = body.iter().position(|byte| !(0x20..0x40).contains(byte))?;
            // Status, attributes and the window; then a mode, the version, and the keyboard's flags.
            (
                end + 1,
                matches!(
                    body[..=end],
                    [.., b'n' | b'c' | b't'] | [.., b'$', b'p'] | [b'>', .., b'q'] | [b'?', b'u']
                ),
            )
        }
        b']' | b'P' => {
            let end = body.iter().position(|byte| matches!(*byte, BELL | ESC))?;
            let length = if body[end..].starts_with(b"\x1b\\") {
                end + 2
            } else {
                end + usize::from(body[end] == BELL)
            };
            (length, matches!(body[..end], [.., b';', b'?'] | [b'$' | b'+', b'q', ..]))
        }
        _ => return None,
    };
    is_query.then_some(2 + length)
}

#[cfg(test)]
mod tests {
    #[test]
    fn questions_are_dropped_and_all_else_is_kept() {
        let plain = "\x1b[1;32mé\x1b[0m\x1b]0;title\x07\x1b[?2004h\x1b[2 q";
        for query in
            ["\x1b[6n", "\x1b[>c", "\x1b]11;?\x07", "\x1b]52;c;?\x1b\\", "\x1b[?12$p", "\x1bP+q544e\x1b\\"]
        {
            let shown = super::without_queries(format!("{plain}{query}{plain}\x1b[").as_bytes());
            assert_eq!(shown, format!("{plain}{plain}\x1b[").as_bytes(), "{query:?}");
        }
    }
}
