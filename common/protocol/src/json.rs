//! Bounding what a JSON text would cost before it is parsed.

/// About how many values a parser would make. A small one takes a hundred times its text's size in memory.
pub fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut rest = json;
    while let Some(byte) = rest.split_off_first() {
        match byte {
            b'"' => rest = after_string(rest),
            b'{' | b'[' | b',' => count += 1,
            _ => {}
        }
    }
    count
}

/// Skips a string whose opening quote has been read. It may hold a whole file.
fn after_string(mut rest: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', rest) {
        if rest[at] == b'"' {
            return &rest[at + 1..];
        }
        rest = rest.get(at + 2..).unwrap_or_default();
    }
    &[]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_inside_a_string_counts() {
        assert_eq!(count_values(br#"{"a,[": ["\",{", "\\", 1]}"#), 4);
        assert_eq!(count_values(br#"["cut short, \"#), 1);
    }
}
