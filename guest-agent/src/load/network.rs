//! TCP work. The server knows what to expect, so nothing but the data is sent.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

const BLOCK_BYTES: usize = 256 << 10;

/// Reads to the stream's end, which must come after `bytes`.
pub fn download(server: SocketAddr, bytes: u64) -> io::Result<()> {
    let (mut stream, mut block, mut total) = (TcpStream::connect(server)?, vec![0; BLOCK_BYTES], 0);
    while let count @ 1.. = stream.read(&mut block)? {
        total += count as u64;
    }
    if total == bytes { Ok(()) } else { Err(io::Error::other(format!("the server sent {total} bytes"))) }
}

/// Returns once the server has closed too.
pub fn upload(server: SocketAddr, bytes: u64) -> io::Result<()> {
    let (mut stream, block) = (TcpStream::connect(server)?, vec![0xa5; BLOCK_BYTES]);
    for done in (0..bytes).step_by(BLOCK_BYTES) {
        stream.write_all(&block[..BLOCK_BYTES.min((bytes - done) as usize)])?;
    }
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut Vec::new()).map(drop)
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
