//! TCP work. The server knows what to expect, so nothing but the data is sent.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

const BLOCK_BYTES: usize = 256 << 10;

pub fn download(server: SocketAddr, bytes: u64) -> io::Result<()> {
    receive(&TcpStream::connect(server)?, bytes)
}

pub fn upload(server: SocketAddr, bytes: u64) -> io::Result<()> {
    send(&TcpStream::connect(server)?, bytes)
}

/// Returns once the file is on the disk.
pub fn download_file(server: SocketAddr, path: &str) -> io::Result<()> {
    let file = File::create(path)?;
    copy(&TcpStream::connect(server)?, &file)?;
    file.sync_all()
}

pub fn upload_file(server: SocketAddr, path: &str) -> io::Result<()> {
    let stream = TcpStream::connect(server)?;
    copy(File::open(path)?, &stream)?;
    close(&stream)
}

pub fn sink(address: SocketAddr, bytes: u64) -> io::Result<()> {
    serve_one(address, move |mut stream| receive(stream, bytes).and_then(|()| stream.write_all(b"ok")))
}

pub fn source(address: SocketAddr, bytes: u64) -> io::Result<()> {
    serve_one(address, move |stream| send(stream, bytes))
}

/// Returns once it listens. The client sees a failure as a stream that ends early.
fn serve_one(
    address: SocketAddr,
    serve: impl FnOnce(&TcpStream) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    let work = move || {
        let (stream, _) = listener.accept()?;
        // The next order may want the address before this client has closed.
        drop(listener);
        serve(&stream)
    };
    thread::Builder::new().spawn(work).map(drop)
}

/// Reads to the stream's end, which must come after `bytes`.
fn receive(stream: &TcpStream, bytes: u64) -> io::Result<()> {
    let total = copy(stream, io::sink())?;
    if total == bytes { Ok(()) } else { Err(io::Error::other(format!("the server sent {total} bytes"))) }
}

fn send(mut stream: &TcpStream, bytes: u64) -> io::Result<()> {
    let block = vec![0xa5; BLOCK_BYTES];
    for done in (0..bytes).step_by(BLOCK_BYTES) {
        stream.write_all(&block[..BLOCK_BYTES.min((bytes - done) as usize)])?;
    }
    close(stream)
}

/// Returns once the other side has closed too.
fn close(mut stream: &TcpStream) -> io::Result<()> {
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut Vec::new()).map(drop)
}

/// In larger blocks than `io::copy` takes.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<u64> {
    let mut block = vec![0; BLOCK_BYTES];
    let mut total = 0;
    while let count @ 1.. = from.read(&mut block)? {
        to.write_all(&block[..count])?;
        total += count as u64;
    }
    Ok(total)
}

/// Opens them all, and then has each echo its own four bytes.
pub fn connect(server: SocketAddr, count: u64) -> io::Result<()> {
    let streams = (0..count).map(|_| TcpStream::connect(server)).collect::<io::Result<Vec<_>>>()?;
    let numbered = || streams.iter().zip((0..).map(u32::to_be_bytes));
    numbered().try_for_each(|(mut stream, number)| stream.write_all(&number))?;
    numbered().try_for_each(|(mut stream, number)| {
        let mut echo = [0; 4];
        stream.read_exact(&mut echo)?;
        if echo == number { Ok(()) } else { Err(io::Error::other("a connection echoed another's bytes")) }
    })
}
