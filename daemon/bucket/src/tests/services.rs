//! Services that differ from Amazon's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use ramet_protocol::api::VmId;

use super::mock::{Mock, header};
use super::{assert_fails, lease};
use crate::Bucket;

const NOT_IMPLEMENTED: &str = "<Error><Code>NotImplemented</Code><Message>no</Message></Error>";

/// A service with no bulk delete, whose ETags change with each write. `matches` is given an `If-Match`
/// and the object's ETag without its quotes.
fn service(
    mut matches: impl FnMut(&str, &mut String) -> bool + Send,
) -> impl FnMut(&Parts, Bytes) -> Response + Send {
    let mut objects: HashMap<String, (String, Bytes)> = HashMap::new();
    let mut writes = 0;
    move |request, body| {
        let path = request.uri.path();
        let if_match = header(request, "if-match");
        match (&request.method, objects.get_mut(path)) {
            (&Method::GET, Some((tag, body))) => {
                let headers = [
                    ("etag", format!("\"{tag}\"")),
                    ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT".into()),
                ];
                (headers, body.clone()).into_response()
            }
            (&Method::PUT, old) => {
                let holds = match old {
                    Some(_) if header(request, "if-none-match") == "*" => false,
                    Some((tag, _)) => if_match.is_empty() || matches(if_match, tag),
                    None => if_match.is_empty(),
                };
                if !holds {
                    return StatusCode::PRECONDITION_FAILED.into_response();
                }
                writes += 1;
                objects.insert(path.into(), (writes.to_string(), body));
                [("etag", format!("\"{writes}\""))].into_response()
            }
            (&Method::DELETE, Some(_)) => {
                objects.remove(path);
                StatusCode::NO_CONTENT.into_response()
            }
            (&Method::GET | &Method::DELETE, None) => StatusCode::NOT_FOUND.into_response(),
            _ => (StatusCode::NOT_IMPLEMENTED, NOT_IMPLEMENTED).into_response(),
        }
    }
}

fn quoted(given: &str, tag: &mut String) -> bool {
    given == format!("\"{tag}\"")
}

async fn bucket_where(matches: impl FnMut(&str, &mut String) -> bool + Send + 'static) -> Bucket {
    Mock::start(service(matches)).await.bucket(None).unwrap()
}

fn vm() -> VmId {
    "vm-000000000001".parse().unwrap()
}

async fn assert_keeps_leases(bucket: Bucket) {
    assert!(bucket.write_lease(&vm(), &lease(1), None).await.unwrap());
    let (_, first) = bucket.lease(&vm()).await.unwrap().unwrap();
    assert!(bucket.write_lease(&vm(), &lease(2), Some(&first)).await.unwrap());
    assert!(!bucket.write_lease(&vm(), &lease(3), Some(&first)).await.unwrap());
    assert_eq!(bucket.lease(&vm()).await.unwrap().unwrap().0, lease(2));
}

#[tokio::test]
async fn a_delete_needs_no_bulk_call_and_may_find_nothing() {
    let bucket = bucket_where(quoted).await;
    bucket.write_lease(&vm(), &lease(1), None).await.unwrap();
    bucket.delete_lease(&vm()).await.unwrap();
    assert!(bucket.lease(&vm()).await.unwrap().is_none());
    bucket.delete_lease(&vm()).await.unwrap();
}

#[tokio::test]
async fn leases_work_whether_a_service_wants_quotes_or_refuses_them() {
    assert_keeps_leases(bucket_where(quoted).await).await;
    assert_keeps_leases(bucket_where(|given, tag| given == tag).await).await;
}

#[tokio::test]
async fn each_probe_writes_to_an_object_of_its_own_and_deletes_it() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let mut answer = service(quoted);
    let log = seen.clone();
    let mock = Mock::start(move |request, body| {
        if request.method == Method::DELETE || !header(request, "if-match").is_empty() {
            log.lock().unwrap().push(request.uri.path().to_owned());
        }
        answer(request, body)
    });
    let mock = mock.await;
    for _ in 0..2 {
        mock.bucket(None).unwrap().check_conditions().await.unwrap();
    }
    let paths = seen.lock().unwrap();
    // The right ETag, a wrong one and the delete.
    assert_eq!(paths.chunk_by(|one, next| one == next).map(<[_]>::len).collect::<Vec<_>>(), [3, 3]);
}

#[tokio::test]
async fn a_service_that_refuses_every_etag_keeps_no_leases() {
    assert_fails(bucket_where(|_, _| false).await.check_conditions().await, "with the right ETag");
}

#[tokio::test]
async fn a_service_that_refuses_quotes_and_ignores_the_rest_keeps_no_leases() {
    let bucket = bucket_where(|given, _| !given.starts_with('"')).await;
    assert_fails(bucket.check_conditions().await, "ignores If-None-Match or If-Match");
}

#[tokio::test]
async fn a_service_without_conditions_takes_other_writes() {
    let mut answer = service(quoted);
    let mock = Mock::start(move |request, body| match header(request, "if-none-match") {
        "" => answer(request, body),
        _ => (StatusCode::NOT_IMPLEMENTED, NOT_IMPLEMENTED).into_response(),
    });
    let bucket = mock.await.bucket(None).unwrap();
    bucket.prepare().await.unwrap();
    assert!(bucket.check().await.unwrap());
    assert_fails(bucket.write_lease(&vm(), &lease(1), None).await, "has no conditional writes");
}
