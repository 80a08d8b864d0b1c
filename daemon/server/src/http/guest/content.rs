//! A file's content in JSON: as text if it is UTF-8, and otherwise in base64.

use std::convert::Infallible;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream;
use ramet_base::error::{Error, Result};
use ramet_protocol::api::{Encoding, FileOrDirectory};

/// How much is encoded at a time. It is a multiple of three, so only the last piece is padded.
const PIECE_BYTES: usize = 192 << 10;
/// The JSON of a [`FileOrDirectory::File`], around its content.
const BEFORE_BASE64: &str = r#"{"content":""#;
const AFTER_BASE64: &str = r#"","encoding":"base64"}"#;

pub fn decode(content: String, encoding: Encoding) -> Result<Vec<u8>> {
    if encoding == Encoding::Utf8 {
        return Ok(content.into_bytes());
    }
    BASE64_STANDARD
        .decode(&content)
        // The `base64` command breaks its lines.
        .or_else(|_| BASE64_STANDARD.decode(content.replace(['\r', '\n'], "")))
        .map_err(|error| Error::bad_request(format!("content is not base64: {error}")))
}

/// The reply with a file. Base64 needs no escapes, so it is sent as it is made, past the serializer.
pub fn respond(content: Vec<u8>) -> Response {
    let binary = match String::from_utf8(content) {
        Ok(content) => {
            return Json(FileOrDirectory::File { content, encoding: Encoding::Utf8 }).into_response();
        }
        Err(error) => error.into_bytes(),
    };
    let length = BEFORE_BASE64.len() + binary.len().div_ceil(3) * 4 + AFTER_BASE64.len();
    let pieces = (0..binary.len()).step_by(PIECE_BYTES).map(move |start| {
        Bytes::from(BASE64_STANDARD.encode(&binary[start..binary.len().min(start + PIECE_BYTES)]))
    });
    let parts = [BEFORE_BASE64.into()].into_iter().chain(pieces).chain([AFTER_BASE64.into()]);
    let headers = [(CONTENT_TYPE, "application/json".into()), (CONTENT_LENGTH, length.to_string())];
    (headers, Body::from_stream(stream::iter(parts.map(Ok::<_, Infallible>)))).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_binary_file_is_sent_as_the_serializer_would_send_it() {
        for length in [1, PIECE_BYTES, 2 * PIECE_BYTES + 2] {
            let binary: Vec<_> = (0..length).map(|index| 255 - (index % 251) as u8).collect();
            let file = FileOrDirectory::File {
                content: BASE64_STANDARD.encode(&binary),
                encoding: Encoding::Base64,
            };
            let (head, body) = respond(binary).into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            assert!(body == serde_json::to_vec(&file).unwrap(), "{length}");
            assert_eq!(head.headers[CONTENT_LENGTH], body.len().to_string());
        }
    }

    #[test]
    fn base64_may_be_broken_into_lines() {
        assert_eq!(decode("YW\r\nJj\n".into(), Encoding::Base64).unwrap(), b"abc");
        assert!(decode("YW Jj".into(), Encoding::Base64).is_err());
    }
}
