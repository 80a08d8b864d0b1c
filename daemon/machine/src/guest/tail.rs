//! The output of one of Ramet's own commands: as text for whoever watches, and its end for an error.

use ramet_protocol::limits::MAX_QUOTED_OUTPUT_CHARS;

const QUOTED_LINES: usize = 8;

#[derive(Default)]
pub struct OutputTail {
    /// The start of a character whose end has not come yet.
    unfinished: Vec<u8>,
    last: String,
}

impl OutputTail {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend(bytes);
        let is_cut = |end: &&[u8]| str::from_utf8(end).is_err_and(|error| error.error_len().is_none());
        let cut = self.unfinished.utf8_chunks().last().map(|chunk| chunk.invalid()).filter(is_cut);
        let whole = self.unfinished.len() - cut.map_or(0, <[u8]>::len);
        let text = String::from_utf8_lossy(self.unfinished.drain(..whole).as_slice()).into_owned();
        self.last += &text;
        if let Some((start, _)) = self.last.char_indices().nth_back(MAX_QUOTED_OUTPUT_CHARS - 1) {
            self.last.drain(..start);
        }
        text
    }

    /// The last lines, joined into one that can end an error message. Empty if there was no output.
    pub fn quote(&self) -> String {
        let lines: Vec<_> =
            self.last.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).collect();
        match &lines[lines.len().saturating_sub(QUOTED_LINES)..] {
            [] => String::new(),
            last => format!(": {}", last.join(" | ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_that_comes_in_pieces_is_whole() {
        let mut output = OutputTail::default();
        let bytes = ["é€🌱".as_bytes(), b"\xff!"].concat();
        assert_eq!(bytes.chunks(1).map(|byte| output.push(byte)).collect::<String>(), "é€🌱\u{fffd}!");
    }

    #[test]
    fn an_error_quotes_only_the_end() {
        let mut output = OutputTail::default();
        assert_eq!(output.quote(), "");
        output.push("é".repeat(100_000).as_bytes());
        assert_eq!(output.quote().chars().count(), MAX_QUOTED_OUTPUT_CHARS + 2);
        output.push(b"\n1\n2\n3\r\n\n4\n5\n6\n7\n8\n");
        assert_eq!(output.quote(), ": 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8");
    }
}
