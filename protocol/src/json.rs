//! Bounding what a JSON text would cost before it is parsed.

/// About how many values a parser would make. A small one takes a hundred times its text's size in memory.
pub fn count_values(json: &[u8]) -> usize {
    let (mut count, mut is_quoted, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            b'{' | b'[' | b',' if !is_quoted => count += 1,
            _ => {}
        }
    }
    count
}
