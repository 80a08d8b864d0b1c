//! Finds where the messages of one direction of an HTTP/1 connection begin and end (RFC 9112).
//!
//! A guest may have thousands of connections, so this keeps only the start of one line. An HTTP library
//! would hold each whole head.

/// Enough for a method, a status, a chunk's size, and the two headers that frame a body.
const KEPT_LINE_BYTES: usize = 64;

pub struct NotHttp;

pub enum Event {
    Request { method: Vec<u8> },
    Answer { status: u16 },
    End,
}

#[derive(Default)]
pub struct Reader {
    part: Part,
    line: Vec<u8>,
    /// The bytes of a body or a chunk that come before the next line.
    to_skip: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    FirstLine,
    Headers(Framing),
    Body,
    ChunkSize,
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    /// The message has no body, whatever its headers say.
    NoBody,
    Length(u64),
    Chunked,
    UntilClose,
}

impl Reader {
    /// Takes from `bytes` up to the next event, or else all of them.
    pub fn read(&mut self, bytes: &mut &[u8]) -> Result<Option<Event>, NotHttp> {
        loop {
            let skipped = self.to_skip.min(bytes.len() as u64);
            *bytes = &bytes[skipped as usize..];
            self.to_skip -= skipped;
            if self.part == Part::Body && self.to_skip == 0 {
                self.part = Part::FirstLine;
                return Ok(Some(Event::End));
            }
            let end = bytes.iter().position(|byte| *byte == b'\n');
            let piece = &bytes[..end.unwrap_or(bytes.len())];
            self.line.extend(piece.iter().take(KEPT_LINE_BYTES - self.line.len()));
            // Every method starts with a capital, as does `HTTP`. This need not wait for the line's end.
            if self.is_in_first_line() && !self.line[0].is_ascii_uppercase() {
                return Err(NotHttp);
            }
            let Some(end) = end else { return Ok(None) };
            *bytes = &bytes[end + 1..];
            let line = std::mem::take(&mut self.line);
            if let Some(event) = self.take_line(String::from_utf8_lossy(&line).trim_end())? {
                return Ok(Some(event));
            }
        }
    }

    /// Call it right after an answer's first line.
    pub fn expect_no_body(&mut self) {
        self.part = Part::Headers(Framing::NoBody);
    }

    pub fn is_in_first_line(&self) -> bool {
        self.part == Part::FirstLine && !self.line.is_empty()
    }

    fn take_line(&mut self, line: &str) -> Result<Option<Event>, NotHttp> {
        match self.part {
            Part::FirstLine => return self.begin(line).map(Some),
            Part::Headers(framing) if line.is_empty() => match framing {
                Framing::NoBody => self.part = Part::Body,
                Framing::Length(length) => (self.part, self.to_skip) = (Part::Body, length),
                Framing::Chunked => self.part = Part::ChunkSize,
                Framing::UntilClose => (self.part, self.to_skip) = (Part::Body, u64::MAX),
            },
            Part::Headers(framing) => self.part = Part::Headers(framing.with_header(line)?),
            Part::ChunkSize => {
                let size = line.split(';').next().unwrap_or_default().trim();
                match u64::from_str_radix(size, 16).map_err(|_| NotHttp)? {
                    // Trailers are written as headers are.
                    0 => self.expect_no_body(),
                    size => self.to_skip = size.saturating_add("\r\n".len() as u64),
                }
            }
            // `read` has skipped all of a body, or of its input, before it looks for a line.
            Part::Body => {}
        }
        Ok(None)
    }

    fn begin(&mut self, line: &str) -> Result<Event, NotHttp> {
        let (first, rest) = line.split_once(' ').ok_or(NotHttp)?;
        if first.starts_with("HTTP/1.") {
            self.part = Part::Headers(Framing::UntilClose);
            let status = rest.get(..3).and_then(|digits| digits.parse().ok());
            return Ok(Event::Answer { status: status.ok_or(NotHttp)? });
        }
        // A long target pushes the version out of what is kept.
        if !rest.contains(" HTTP/1.") && line.len() < KEPT_LINE_BYTES - 1 {
            return Err(NotHttp);
        }
        self.part = Part::Headers(Framing::Length(0));
        Ok(Event::Request { method: first.into() })
    }
}

impl Framing {
    fn with_header(self, line: &str) -> Result<Self, NotHttp> {
        let (name, value) = line.split_once(':').unwrap_or_default();
        Ok(match (self, name.to_ascii_lowercase().as_str(), value.trim()) {
            (Self::NoBody | Self::Chunked, ..) => self,
            (_, "content-length", length) => Self::Length(length.parse().map_err(|_| NotHttp)?),
            (_, "transfer-encoding", coding) if coding.eq_ignore_ascii_case("chunked") => Self::Chunked,
            (_, "transfer-encoding", _) => return Err(NotHttp),
            _ => self,
        })
    }
}
