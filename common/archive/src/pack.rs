//! From a file or tree to an archive.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::buffer::Buffered;
use crate::sparse::{self, Extents, TAR_BLOCK_BYTES};
use crate::{at, invalid};

/// A path that can be packed. Its last part is not followed if it is a link.
pub struct Source(PathBuf);

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        match entry_type(&path.symlink_metadata().map_err(at(path))?) {
            Some(_) => Ok(Self(path.to_owned())),
            None => Err(at(path)(invalid("a device or socket cannot be copied"))),
        }
    }

    /// `output` needs no buffer of its own.
    pub fn pack(self, output: impl Write) -> io::Result<()> {
        let mut output = Buffered::new(output);
        // A dropped builder writes the archive's end, which after an error could pass for a file's rest.
        let mut builder = ManuallyDrop::new(Builder::new(&mut output));
        let mut packer = Packer { builder: &mut builder, links: HashMap::new() };
        let mut todo = vec![(PathBuf::from(top_name(&self.0)), self.0)];
        while let Some((name, path)) = todo.pop() {
            let children = packer.add(&name, &path).map_err(at(&path))?;
            todo.extend(children.into_iter().map(|child| (name.join(&child), path.join(&child))));
        }
        builder.finish()?;
        output.flush()
    }
}

/// The name of the top entry in the archive of `path`.
pub(crate) fn top_name(path: &Path) -> &OsStr {
    let last = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    match last {
        None | Some(b"..") => OsStr::new("."),
        Some(name) => OsStr::from_bytes(name),
    }
}

fn entry_type(metadata: &Metadata) -> Option<EntryType> {
    match metadata.file_type() {
        kind if kind.is_file() => Some(EntryType::Regular),
        kind if kind.is_dir() => Some(EntryType::Directory),
        kind if kind.is_symlink() => Some(EntryType::Symlink),
        kind if kind.is_fifo() => Some(EntryType::Fifo),
        _ => None,
    }
}

struct Packer<'a, 'b, W: Write> {
    builder: &'a mut Builder<&'b mut Buffered<W>>,
    /// The first name of each file that has several, by device and inode.
    links: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<'_, '_, W> {
    /// Returns the names in a directory.
    fn add(&mut self, name: &Path, path: &Path) -> io::Result<Vec<PathBuf>> {
        let metadata = path.symlink_metadata()?;
        let Some(kind) = entry_type(&metadata) else { return Ok(Vec::new()) };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().max(0) as u64);
        header.set_uid(metadata.uid().into());
        header.set_gid(metadata.gid().into());
        header.set_size(0);
        match kind {
            EntryType::Regular => self.add_file(header, name, path, &metadata)?,
            EntryType::Symlink => self.add_link(header, name, &fs::read_link(path)?)?,
            _ => self.builder.append_data(&mut header, name, io::empty())?,
        }
        if !metadata.is_dir() {
            return Ok(Vec::new());
        }
        fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().into())).collect()
    }

    fn add_file(
        &mut self,
        mut header: Header,
        name: &Path,
        path: &Path,
        metadata: &Metadata,
    ) -> io::Result<()> {
        if metadata.nlink() > 1 {
            let first = self.links.entry((metadata.dev(), metadata.ino())).or_insert_with(|| name.to_owned());
            if first != name {
                let first = first.clone();
                header.set_entry_type(EntryType::Link);
                return self.add_link(header, name, &first);
            }
        }
        let file = File::open(path)?;
        let Some(extents) = sparse::find_extents(&file, metadata)? else {
            header.set_size(metadata.len());
            let whole = std::iter::once(0..metadata.len()).collect();
            return self.add_content(header, name, &[], Extents(file, whole));
        };
        let further = sparse::describe(&mut header, &extents, metadata.len());
        self.add_content(header, name, &further, Extents(file, extents.into()))
    }

    /// The library writes only the headers, since it would copy the content 8 KiB at a time.
    fn add_content(
        &mut self,
        mut header: Header,
        name: &Path,
        further_headers: &[u8],
        content: Extents,
    ) -> io::Result<()> {
        self.builder.append_data(&mut header, name, further_headers)?;
        let output = self.builder.get_mut();
        let length = output.copy_from(content)?;
        let padding = length.next_multiple_of(TAR_BLOCK_BYTES as u64) - length;
        output.write_all(&[0; TAR_BLOCK_BYTES][..padding as usize])
    }

    fn add_link(&mut self, mut header: Header, name: &Path, target: &Path) -> io::Result<()> {
        // `append_link` tidies a target that fits in the header, which changes what a link says.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.builder.append_data(&mut header, name, io::empty()),
            Err(_) => self.builder.append_link(&mut header, name, target),
        }
    }
}
