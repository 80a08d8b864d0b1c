//! Reads the entries of a tar stream.
//!
//! The `tar` crate decodes the headers. Its own reader holds an extended header of any size, and
//! splits it at newlines, which names and binary attributes may contain.

use std::collections::BTreeMap;
use std::io::{self, Read, Take};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

const RECORD: u64 = 512;
const MAX_EXTENSION_BYTES: u64 = 256 << 10;
const MAX_PATH_BYTES: usize = 4095;
const CUT: &str = "the tar archive is cut short";

pub struct Entry {
    pub header: Header,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub size: u64,
    /// The pax records.
    pub records: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub struct Entries<R> {
    /// Ends where the last entry's content does.
    pub content: Take<R>,
    padding: u64,
    /// Where that content starts, or all that was read once there are no more entries.
    pub position: u64,
    size: u64,
}

impl<R: Read> Entries<R> {
    pub fn new(reader: R) -> Self {
        Self { content: reader.take(0), padding: 0, position: 0, size: 0 }
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        let mut records = BTreeMap::new();
        let mut extensions = 0;
        loop {
            let Some(header) = self.header()? else { return Ok(None) };
            let kind = header.entry_type();
            use EntryType::*;
            if !matches!(kind, XHeader | XGlobalHeader | GNULongName | GNULongLink) {
                return self.entry(header, records).map(Some);
            }
            let size = header.entry_size()?;
            extensions = size.saturating_add(extensions + RECORD);
            ensure!(extensions <= MAX_EXTENSION_BYTES, "a tar header is over {MAX_EXTENSION_BYTES} bytes");
            self.expect(size);
            let mut bytes = vec![0; size as usize];
            self.content.read_exact(&mut bytes).context(CUT)?;
            match kind {
                XHeader => parse_records(&bytes, &mut records).context("a pax header is malformed")?,
                XGlobalHeader => {}
                _ => {
                    bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len()));
                    records.insert(if kind == GNULongName { "path" } else { "linkpath" }.into(), bytes);
                }
            }
        }
    }

    fn entry(&mut self, header: Header, mut records: BTreeMap<Vec<u8>, Vec<u8>>) -> Result<Entry> {
        let path = records.remove(&b"path"[..]).unwrap_or_else(|| header.path_bytes().into());
        let link = records.remove(&b"linkpath"[..]).or_else(|| header.link_name_bytes().map(Into::into));
        let mut entry = Entry { path, link: link.unwrap_or_default(), size: 0, header, records };
        for path in [&entry.path, &entry.link] {
            ensure!(path.len() <= MAX_PATH_BYTES, "a path is over {MAX_PATH_BYTES} bytes long");
            ensure!(!path.contains(&0), "a path has a zero byte");
        }
        // The other types have no content, whatever their size says.
        if !(b'1'..=b'6').contains(&entry.header.entry_type().as_byte()) {
            entry.size = entry.number("size", Header::entry_size)?;
        }
        self.expect(entry.size);
        Ok(entry)
    }

    fn expect(&mut self, size: u64) {
        self.content.set_limit(size);
        self.size = size;
        self.padding = size.wrapping_neg() % RECORD;
    }

    fn header(&mut self) -> Result<Option<Header>> {
        io::copy(&mut self.content, &mut io::sink())?;
        ensure!(self.content.limit() == 0, CUT);
        // Some writers end with the last file's last byte, and Docker takes that.
        let mut bytes = Vec::new();
        self.content.get_mut().take(self.padding + RECORD).read_to_end(&mut bytes)?;
        self.position += self.size + bytes.len() as u64;
        let bytes = bytes.get(self.padding as usize..).unwrap_or_default();
        self.expect(0);
        if bytes.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if bytes.len() as u64 == RECORD {
            let header = Header::from_byte_slice(bytes);
            let mut summed = header.clone();
            summed.set_cksum();
            if header.cksum().ok() == summed.cksum().ok() {
                return Ok(Some(header.clone()));
            }
        }
        bail!(if self.position <= RECORD { "it is not a tar archive" } else { "the tar archive is damaged" })
    }
}

impl Entry {
    /// From the pax record of this name, or else from the header, where a blank field is zero.
    pub fn number(&self, name: &str, field: fn(&Header) -> io::Result<u64>) -> Result<u64> {
        match self.text(name) {
            Some(text) => text.parse().with_context(|| format!("its {name} is not a number")),
            None => Ok(field(&self.header).unwrap_or(0)),
        }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.records.get(name.as_bytes())?).ok()
    }
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length is that of it all.
fn parse_records(mut bytes: &[u8], records: &mut BTreeMap<Vec<u8>, Vec<u8>>) -> Option<()> {
    while !bytes.is_empty() {
        let space = bytes.iter().position(|byte| *byte == b' ')?;
        let record;
        (record, bytes) = bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
        let mut parts = record.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |byte| *byte == b'=');
        records.insert(parts.next()?.to_vec(), parts.next()?.to_vec());
    }
    Some(())
}

/// The names in a path, with `.` and `..` worked out. None if it leaves the root.
pub fn names(path: &[u8]) -> Option<Vec<&[u8]>> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()?),
            _ => names.push(name),
        }
    }
    Some(names)
}
