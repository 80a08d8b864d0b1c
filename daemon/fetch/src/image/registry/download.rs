//! Reading a blob, over as many connections as it takes. The caller checks its digest.

use std::io::{self, Cursor, Read};

use anyhow::Result;
use reqwest::{Response, StatusCode};

use super::client::Registry;
use super::retry::{Retries, Transient};
use crate::image::manifest::Descriptor;

pub struct Download<'a> {
    registry: &'a Registry<'a>,
    retries: Retries<'a>,
    digest: String,
    size: u64,
    /// How much of the blob has been received, including all of `chunk`.
    done: u64,
    chunk: Cursor<Vec<u8>>,
    /// None once the download has failed for good.
    body: Option<Body>,
}

/// The reply that is being read.
struct Body {
    response: Response,
    /// Where its next byte is in the blob.
    offset: u64,
    /// Without a length, a connection that breaks can look like the end of the body.
    has_length: bool,
}

impl<'a> Download<'a> {
    pub fn start(registry: &'a Registry<'a>, blob: &Descriptor) -> Result<Self> {
        let mut download = Self {
            registry,
            retries: Retries::new(registry.watcher),
            digest: blob.digest.clone(),
            size: blob.size,
            done: 0,
            chunk: Cursor::default(),
            body: None,
        };
        download.body = Some(download.request()?);
        Ok(download)
    }

    /// Asks for what is still missing.
    fn request(&mut self) -> Result<Body> {
        let response = self.retries.run(|| self.registry.request_blob(&self.digest, self.done))?;
        let offset = if response.status() == StatusCode::PARTIAL_CONTENT { self.done } else { 0 };
        Ok(Body { offset, has_length: response.content_length().is_some(), response })
    }

    /// Takes the next chunk from `body`, and returns the body to go on with.
    fn advance(&mut self, mut body: Body) -> Result<Body> {
        let error = match self.registry.http.chunk(&mut body.response) {
            Ok(Some(mut bytes)) => {
                // A registry that ignores ranges sends again what has been read already.
                let repeated = (self.done - body.offset).min(bytes.len() as u64);
                body.offset += bytes.len() as u64;
                bytes.drain(..repeated as usize);
                self.done += bytes.len() as u64;
                self.chunk = Cursor::new(bytes);
                return Ok(body);
            }
            Ok(None) if body.has_length => {
                self.size = self.done;
                return Ok(body);
            }
            Ok(None) => Transient { message: "the reply ended early".into(), retry_after: None }.into(),
            Err(error) => error,
        };
        drop(body);
        self.retries.wait_after(error)?;
        self.request()
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let broken = |why: &str| io::Error::other(format!("the download broke off: {why}"));
        while self.chunk.position() == self.chunk.get_ref().len() as u64 && self.done < self.size {
            let body = self.body.take().ok_or_else(|| broken("it cannot go on"))?;
            self.body = Some(self.advance(body).map_err(|error| broken(&error.to_string()))?);
        }
        self.chunk.read(buffer)
    }
}
