//! Downloads and uploads, of any size. Each moves only as fast as its reader.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::FromRequestParts;
use axum::http::header::{
    CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ramet_base::blocking;
use ramet_machine::guest::{Found, Guest, NewFile};
use ramet_protocol::agent::frame::CHUNK_BYTES;
use ramet_protocol::limits::MAX_UPLOAD_FILES;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::io::{ReaderStream, StreamReader};
use tracing::Instrument;

use super::call::{Call, TOKEN_HEADER, authenticate};
use super::entries::name_of;
use super::form::Form;
use crate::e2b::fault::{Fault, Result};
use crate::e2b::token::{Signed, Tokens};
use crate::http::extract::Query;
use crate::state::Server;

const BYTES_TYPE: &str = "application/octet-stream";

/// A [`Call`] whose user is in its query, and which may have a signature in place of a token.
pub struct Transfer {
    call: Call,
    path: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Asked {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<u64>,
}

impl FromRequestParts<Arc<Server>> for Transfer {
    type Rejection = Fault;

    async fn from_request_parts(head: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let asked = Query::<Asked>::from_request_parts(head, &()).await;
        let (id, caller) = match &asked {
            Ok(Query(asked)) if !head.headers.contains_key(TOKEN_HEADER) => {
                (signer(server, &head.method, asked).await?, None)
            }
            _ => authenticate(server, &head.headers).await.map(|(id, caller)| (id.to_owned(), caller))?,
        };
        let Asked { path, username, .. } = asked?.0;
        let call = Call::new(server, head, &id, caller, username).await?;
        Ok(Self { call, path: path.filter(|path| !path.is_empty()) })
    }
}

async fn signer(server: &Arc<Server>, method: &Method, asked: &Asked) -> Result<String> {
    let signed = Signed {
        path: asked.path.clone().unwrap_or_default(),
        operation: if method == Method::POST { "write" } else { "read" },
        user: asked.username.clone().unwrap_or_default(),
        expires_at: asked.signature_expiration,
    };
    if let Some(given) = asked.signature.clone() {
        let tokens = Tokens::of(server);
        let sandboxes = server.sandboxes.reachable()?;
        if let Some(id) = blocking(move || Ok(tokens.signer(sandboxes, &signed, &given))).await? {
            return Ok(id.to_string());
        }
    }
    Err(server.authenticator.refuse().await.into())
}

fn no_path() -> Fault {
    Fault::invalid("path is missing")
}

pub async fn download(Transfer { call, path }: Transfer) -> Result<Response> {
    let opened = call.limit(async {
        let path = path.ok_or_else(no_path)?;
        let guest = call.guest().await?;
        let path = call.resolve(&guest, &path).await?;
        Ok((guest.read(&path, Some(&call.user)).await?, guest, path))
    });
    let (found, guest, path) = opened.await?;
    let Found::File(mut download) = found else {
        return Err(Fault::invalid(format!("{path:?} is a directory")));
    };
    let (client, mut chunks) = mpsc::channel(1);
    let send = async move {
        let sent = call.limit(async {
            while let Some(bytes) = download.next(&guest).await? {
                client.send(Ok(bytes)).await.map_err(Fault::invalid)?;
            }
            Ok(())
        });
        let sent = sent.await;
        drop((download, guest));
        if sent.is_err() {
            // This breaks the connection, so that the client does not take a part for the whole.
            let _ = client.send(Err(io::Error::from(io::ErrorKind::ConnectionAborted))).await;
        }
    };
    tokio::spawn(send.in_current_span());
    // A signed URL is opened in browsers, where a guest's page must not run with the daemon's origin.
    let name = utf8_percent_encode(name_of(&path), NON_ALPHANUMERIC);
    let headers = [
        (CONTENT_TYPE, BYTES_TYPE.to_owned()),
        (CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
        (CONTENT_SECURITY_POLICY, "sandbox".into()),
        (X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
    ];
    Ok((headers, Body::from_stream(stream::poll_fn(move |context| chunks.poll_recv(context))))
        .into_response())
}

pub async fn upload(
    Transfer { call, path }: Transfer,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>> {
    if let Some(name) = headers.keys().find(|name| name.as_str().starts_with("x-metadata-")) {
        return Err(Fault::unsupported(name.as_str()));
    }
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let written = call.limit(async {
        match (text(CONTENT_TYPE).unwrap_or(BYTES_TYPE), text(CONTENT_ENCODING).unwrap_or("identity")) {
            (BYTES_TYPE, encoding @ ("identity" | "gzip")) => {
                let path = path.ok_or_else(no_path)?;
                let guest = call.guest().await?;
                let chunks = body.into_data_stream().map_err(io::Error::other);
                let chunks = if encoding == "gzip" { gunzip(chunks).boxed() } else { chunks.boxed() };
                let chunks = chunks.map_err(|error| Fault::invalid(format!("cannot read the body: {error}")));
                Ok(vec![write(&call, &guest, &path, chunks, false).await?])
            }
            (kind, "identity") => write_form(&call, path, Form::new(kind, body)?).await,
            (_, encoding) => Err(Fault::unsupported(&format!("Content-Encoding: {encoding}"))),
        }
    });
    Ok(Json(written.await?.into()))
}

fn gunzip(chunks: impl Stream<Item = io::Result<Bytes>>) -> impl Stream<Item = io::Result<Bytes>> {
    let mut decoder = GzipDecoder::new(StreamReader::new(chunks));
    decoder.multiple_members(true);
    ReaderStream::with_capacity(decoder, CHUNK_BYTES)
}

async fn write_form(call: &Call, path: Option<String>, mut form: Form) -> Result<Vec<Value>> {
    let guest = call.guest().await?;
    let mut written = Vec::new();
    // A client names the path apart from the form if it sends one file. Several share one flush.
    let defers_sync = path.is_none();
    while let Some(file) = form.next().await? {
        if written.len() == MAX_UPLOAD_FILES {
            return Err(Fault::invalid(format!("an upload has at most {MAX_UPLOAD_FILES} files")));
        }
        let path = path.clone().or(file.name.clone()).ok_or_else(no_path)?;
        let chunks =
            stream::try_unfold(file, |mut file| async { Ok(file.chunk().await?.map(|chunk| (chunk, file))) });
        written.push(write(call, &guest, &path, chunks, defers_sync).await?);
    }
    if defers_sync && !written.is_empty() {
        guest.flush().await?;
    }
    Ok(written)
}

/// The file is replaced in one step, or not at all.
async fn write(
    call: &Call,
    guest: &Guest,
    path: &str,
    chunks: impl Stream<Item = Result<Bytes>>,
    defers_sync: bool,
) -> Result<Value> {
    let path = call.resolve(guest, path).await?;
    // The agent takes all that is sent, even after its disk is full, and gzip can make that endless.
    let mut room = call.sandbox()?.vm.settings.disk_bytes;
    let mut cause = None;
    let chunks = chunks.map(|chunk| {
        let counted = chunk.and_then(|chunk| {
            let too_large =
                || Fault::new(StatusCode::INSUFFICIENT_STORAGE, "the file is larger than the disk");
            room = room.checked_sub(chunk.len() as u64).ok_or_else(too_large)?;
            Ok(chunk)
        });
        counted.map_err(|fault| cause = Some(fault)).map_err(|()| io::Error::from(io::ErrorKind::InvalidData))
    });
    let file = NewFile { defers_sync, ..NewFile::default() };
    let written = guest.write(&path, Some(&call.user), file, StreamReader::new(pin!(chunks))).await;
    written.map_err(|error| cause.unwrap_or_else(|| error.into()))?;
    Ok(json!({ "name": name_of(&path), "path": path, "type": "file" }))
}
