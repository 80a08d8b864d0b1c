//! What a refusal leaves unread of its request.
//!
//! The server closes a connection on which part of a request is unread. A client that is still sending
//! would then lose its answer, and one that had sent all would lose its next request.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use ramet_base::locked;
use ramet_protocol::limits::MAX_RPC_MESSAGE_BYTES;
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(2);

/// Reads the rest and drops it. If that is long or slow, the client is told not to use the connection again.
pub async fn discard(request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let shared = Arc::new(Mutex::new(body.into_data_stream().fuse()));
    let chunks = || {
        let shared = shared.clone();
        stream::poll_fn(move |context| locked(&shared).poll_next_unpin(context))
    };
    let mut reply = next.run(Request::from_parts(head, Body::from_stream(chunks()))).await;
    let mut rest = chunks();
    let mut bytes = 0;
    let reaches_end = async {
        loop {
            match rest.next().await {
                Some(Ok(chunk)) if bytes <= MAX_RPC_MESSAGE_BYTES => bytes += chunk.len(),
                last => return last.is_none(),
            }
        }
    };
    if timeout(TIMEOUT, reaches_end).await != Ok(true) {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}
