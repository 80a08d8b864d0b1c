//! Files and archives, in and out.

use std::fs::{self, File};
use std::io::{self, BufWriter, Cursor, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use ramet_archive::{Source, Trust, at};
use ramet_protocol::agent::frame::{self, CHUNK_BYTES, Frame, Kind};
use ramet_protocol::agent::{DirectoryEntry, FileKind, Input, Reply};
use ramet_protocol::limits::MAX_DIRECTORY_ENTRIES;
use rustix::io::ioctl_fionbio;

use super::connection::Connection;
use crate::cannot;

#[derive(Clone, Copy)]
pub enum Transfer {
    ReadFile,
    WriteFile,
    Pack,
    Unpack,
}

/// Each thread holds a clone.
#[derive(Default)]
pub struct Transfers(Arc<()>);

impl Transfers {
    pub fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    /// Takes the connection over.
    pub fn start(&self, transfer: Transfer, path: String, connection: &mut Connection) -> io::Result<()> {
        let stream = File::from(connection.duplicate_stream()?);
        if connection.is_serial() {
            // The port is the only way in, so nothing else can be asked meanwhile.
            let _ = transfer.serve(&path, &stream);
            return Ok(ioctl_fionbio(stream, true)?);
        }
        let counted = Arc::clone(&self.0);
        let serve = move || {
            // Failing to reply means that the host is gone, and there is no one to tell.
            let _ = transfer.serve(&path, &stream);
            drop(counted);
        };
        thread::Builder::new().spawn(serve).map_err(cannot("start the copy"))?;
        connection.close();
        Ok(())
    }
}

impl Transfer {
    fn serve(self, path: &str, stream: &File) -> io::Result<()> {
        ioctl_fionbio(stream, false)?;
        let path = Path::new("/").join(path);
        let mut incoming = Incoming { stream, chunk: Cursor::default(), ended: false };
        let result = match self {
            Self::ReadFile if path.is_dir() => list(&path).map_err(at(&path)),
            Self::ReadFile => open_file(&path)
                .and_then(|mut file| send(stream, |output| io::copy(&mut file, output).map(drop)))
                .map_err(at(&path)),
            Self::Pack => Source::open(&path).and_then(|source| send(stream, |output| source.pack(output))),
            Self::WriteFile => incoming.receive(|input| ramet_archive::write_file(&path, input)),
            Self::Unpack => incoming.receive(|input| ramet_archive::unpack(input, &path, Trust::Full)),
        };
        let last = result.and_then(|last| frame::message(&last));
        (&*stream).write_all(&last.or_else(|error| frame::message(&Reply::Failed(error.into())))?)?;
        // Closing with data unread would reset the connection, and could lose that reply.
        if matches!(self, Self::WriteFile | Self::Unpack) { incoming.discard_rest() } else { Ok(()) }
    }
}

fn open_file(path: &Path) -> io::Result<File> {
    // Opening a named pipe must not wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a file or directory"));
    }
    Ok(file)
}

fn list(directory: &Path) -> io::Result<Reply> {
    let describe = |entry: fs::DirEntry| {
        let kind = if entry.path().is_dir() { FileKind::Directory } else { FileKind::File };
        DirectoryEntry { name: entry.file_name().to_string_lossy().into_owned(), kind }
    };
    let entries = fs::read_dir(directory)?.take(MAX_DIRECTORY_ENTRIES + 1).map(|entry| entry.map(describe));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    if entries.len() > MAX_DIRECTORY_ENTRIES {
        let message = format!("it has over {MAX_DIRECTORY_ENTRIES} entries; list it with a command");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    entries.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    Ok(Reply::Directory { entries })
}

fn send<'a>(
    mut stream: &'a File,
    produce: impl FnOnce(&mut BufWriter<Outgoing<'a>>) -> io::Result<()>,
) -> io::Result<Reply> {
    stream.write_all(&frame::message(&Reply::Ready)?)?;
    let mut output = BufWriter::with_capacity(CHUNK_BYTES, Outgoing(stream));
    produce(&mut output)?;
    output.flush().map(|()| Reply::Done)
}

struct Outgoing<'a>(&'a File);

impl Write for Outgoing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(&frame::data(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The host's data. It ends only where the host says so; a lost connection is an error.
struct Incoming<'a> {
    stream: &'a File,
    chunk: Cursor<Vec<u8>>,
    ended: bool,
}

impl Incoming<'_> {
    fn receive(&mut self, consume: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<Reply> {
        self.stream.write_all(&frame::message(&Reply::Ready)?)?;
        consume(self)?;
        self.discard_rest().map(|()| Reply::Done)
    }

    fn discard_rest(&mut self) -> io::Result<()> {
        io::copy(self, &mut io::sink()).map(drop)
    }
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.ended && self.chunk.position() == self.chunk.get_ref().len() as u64 {
            match Frame::read(&mut self.stream)? {
                Frame { kind: Kind::Data, payload } => self.chunk = Cursor::new(payload),
                frame => self.ended = frame.message::<Input>()? == Input::End,
            }
        }
        self.chunk.read(buffer)
    }
}
