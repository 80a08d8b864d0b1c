//! The files of a multipart upload, read in bounded memory.
//!
//! The parser takes all the input that it can get, and keeps what it has not understood yet. So it is
//! given one chunk at a time, and only when it cannot go on without.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use axum::body::{Body, BodyDataStream, Bytes};
use futures_util::future::poll_immediate;
use futures_util::{StreamExt, stream};
use multer::{Field, Multipart};
use ramet_base::locked;
use ramet_protocol::limits::MAX_UPLOAD_HEADER_BYTES;

use crate::e2b::fault::{Fault, Result};

pub struct Form {
    parser: Multipart<'static>,
    source: Source,
}

pub struct File<'a> {
    pub name: Option<String>,
    field: Field<'static>,
    source: &'a mut Source,
}

struct Source {
    body: BodyDataStream,
    /// What the parser gets when it next asks.
    next: Arc<Mutex<Poll<Option<Bytes>>>>,
}

fn malformed(cause: impl std::fmt::Display) -> Fault {
    Fault::invalid(format!("cannot read the multipart form: {cause:.200}", cause = cause.to_string()))
}

impl Form {
    pub fn new(content_type: &str, body: Body) -> Result<Self> {
        let boundary = multer::parse_boundary(content_type).map_err(malformed)?;
        let source = Source { body: body.into_data_stream(), next: Arc::new(Mutex::new(Poll::Pending)) };
        let next = source.next.clone();
        let chunks = stream::poll_fn(move |_| std::mem::replace(&mut *locked(&next), Poll::Pending));
        Ok(Self { parser: Multipart::new(chunks.map(Ok::<_, Infallible>), boundary), source })
    }

    pub async fn next(&mut self) -> Result<Option<File<'_>>> {
        let Some(field) = self.source.drive(self.parser.next_field()).await? else { return Ok(None) };
        if field.name() != Some("file") {
            return Err(Fault::unsupported(field.name().unwrap_or_default()));
        }
        Ok(Some(File { name: field.file_name().map(unescape), field, source: &mut self.source }))
    }
}

impl File<'_> {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        self.source.drive(self.field.chunk()).await
    }
}

impl Source {
    async fn drive<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> Result<T> {
        let mut step = pin!(step);
        let mut given = 0;
        let mut has_ended = false;
        loop {
            match poll_immediate(&mut step).await {
                Some(result) => return result.map_err(malformed),
                None if has_ended => return Err(malformed("it is cut short")),
                None if given > MAX_UPLOAD_HEADER_BYTES => {
                    return Err(malformed(format!("{MAX_UPLOAD_HEADER_BYTES} bytes of it hold no file")));
                }
                None => {}
            }
            let chunk = self.body.next().await.transpose().map_err(malformed)?;
            (given, has_ended) = (given + chunk.as_ref().map_or(0, Bytes::len), chunk.is_none());
            *locked(&self.next) = Poll::Ready(chunk);
        }
    }
}

/// What browsers, Node and Python's httpx do to a file's name.
fn unescape(name: &str) -> String {
    name.replace("%22", "\"").replace("%0D", "\r").replace("%0A", "\n").replace(r"\\", r"\")
}

#[cfg(test)]
mod tests {
    use super::*;

    const TYPE: &str = "multipart/form-data; boundary=b";

    fn part(name: &str, content: &str) -> String {
        format!(
            "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n{content}\r\n"
        )
    }

    async fn read(chunks: impl Iterator<Item = Vec<u8>> + Send + 'static) -> Result<Vec<(String, Vec<u8>)>> {
        let mut form = Form::new(TYPE, Body::from_stream(stream::iter(chunks.map(Ok::<_, Infallible>))))?;
        let mut files = Vec::new();
        while let Some(mut file) = form.next().await? {
            let mut content = Vec::new();
            while let Some(chunk) = file.chunk().await? {
                content.extend(chunk);
            }
            files.push((file.name.unwrap(), content));
        }
        Ok(files)
    }

    fn split(text: &str, size: usize) -> std::vec::IntoIter<Vec<u8>> {
        text.as_bytes().chunks(size).map(<[u8]>::to_vec).collect::<Vec<_>>().into_iter()
    }

    #[tokio::test]
    async fn files_are_read_wherever_the_chunks_end() {
        let text = part("/a b/%22é; c%22", "one\r\n--") + &part("empty", "") + "--b--\r\n";
        for size in 1..=text.len() {
            let expected =
                [("/a b/\"é; c\"".to_owned(), b"one\r\n--".to_vec()), ("empty".into(), Vec::new())];
            assert_eq!(read(split(&text, size)).await.unwrap(), expected, "{size}");
        }
    }

    #[tokio::test]
    async fn a_form_that_is_cut_short_is_an_error() {
        let text = part("a", "one") + "--b--";
        for length in 0..text.len() {
            assert!(read(split(&text[..length], 7)).await.is_err(), "{length}");
        }
    }

    #[tokio::test]
    async fn endless_headers_are_refused() {
        let chunks = split("--b\r\nA: ", 8).chain(std::iter::repeat(vec![b'a'; 1 << 16]));
        assert!(read(chunks).await.unwrap_err().for_rpc().to_string().contains("hold no file"));
    }
}
