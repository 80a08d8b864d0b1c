//! The host's end of a TCP stream whose other end is `ramet-guest load`.

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::thread;

use anyhow::{Context, Result};

const BLOCK_BYTES: usize = 256 << 10;

/// Runs `server` while `client` does. A server whose client has failed is not waited for.
pub fn serve_during<T>(
    listener: TcpListener,
    server: impl FnOnce(TcpListener) -> io::Result<()> + Send + 'static,
    client: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let server = thread::spawn(move || server(listener));
    let result = client()?;
    server.join().ok().context("the server panicked")??;
    Ok(result)
}

pub fn send(mut to: impl Write, bytes: u64) -> io::Result<()> {
    let block = vec![0xa5; BLOCK_BYTES];
    (0..bytes).step_by(BLOCK_BYTES).try_for_each(|done| to.write_all(&block[..next_block(done, bytes)]))
}

/// Passes on exactly so many bytes.
pub fn copy(mut from: impl Read, mut to: impl Write, bytes: u64) -> io::Result<()> {
    let mut block = vec![0; BLOCK_BYTES];
    (0..bytes).step_by(BLOCK_BYTES).try_for_each(|done| {
        let block = &mut block[..next_block(done, bytes)];
        from.read_exact(block).and_then(|()| to.write_all(block))
    })
}

fn next_block(done: u64, bytes: u64) -> usize {
    BLOCK_BYTES.min((bytes - done) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_is_cut_short_is_an_error() {
        let mut sent = Vec::new();
        let bytes = BLOCK_BYTES as u64 + 3;
        send(&mut sent, bytes).unwrap();
        assert_eq!(sent.len() as u64, bytes);
        assert!(copy(&sent[..], io::sink(), bytes).is_ok());
        assert!(copy(&sent[1..], io::sink(), bytes).is_err());
    }
}
