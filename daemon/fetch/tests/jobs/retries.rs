//! Pulls from a registry that is busy, fails or drops its connections.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant, SystemTime};

use ramet_protocol::api::Code;
use ramet_protocol::fetch::Job;
use ramet_protocol::limits::MAX_REGISTRY_RETRIES;

use crate::Host;
use crate::fixtures::{Blobs, digest};
use crate::registry::{layers, pull, registry};
use crate::server::{Request, reply, serve};

const AT_ONCE: &str = "Retry-After: 0\r\n";

/// A pull from a registry that wants a token. It answers properly where `fault` gives no reply.
fn pull_with(mut fault: impl FnMut(&Request) -> Option<Vec<u8>> + Send + 'static) -> Job {
    let mut blobs = Blobs::default();
    let answer = registry(&mut blobs);
    let address = serve(move |request| {
        if let Some(bytes) = fault(request) {
            bytes
        } else if request.path == "/token?scope=repository%3Aapp%3Apull&service=mock" {
            reply(200, "", br#"{"access_token": "t"}"#)
        } else if request.header("authorization") == "Bearer t" {
            answer(&blobs, request)
        } else {
            let host = request.header("host");
            reply(
                401,
                &format!("WWW-Authenticate: Bearer realm=\"http://{host}/token\",service=mock\r\n"),
                b"",
            )
        }
    });
    pull(format!("{address}/app"), None, None)
}

/// Gives `bytes` for each path that contains `part`, and counts how often.
fn always(part: &'static str, bytes: Vec<u8>) -> (Job, Arc<AtomicU32>) {
    let count = Arc::new(AtomicU32::new(0));
    let counted = count.clone();
    let job = pull_with(move |request| {
        request.path.contains(part).then(|| {
            counted.fetch_add(1, SeqCst);
            bytes.clone()
        })
    });
    (job, count)
}

/// Gives `replies` in turn to the first requests whose path contains `part`.
fn at_first(part: &str, replies: Vec<Vec<u8>>) -> Job {
    let part = part.to_owned();
    let mut replies = replies.into_iter();
    pull_with(move |request| if request.path.contains(&part) { replies.next() } else { None })
}

#[track_caller]
fn assert_pulled(job: Job) {
    assert_eq!(Host::new().image(job).read("plain"), "plain");
}

#[test]
fn every_request_of_a_pull_is_tried_again() {
    for status in [429, 500, 503] {
        let mut seen = HashSet::new();
        assert_pulled(pull_with(move |request| {
            seen.insert(request.path.clone()).then(|| reply(status, AT_ONCE, b""))
        }));
    }
}

#[test]
fn a_retry_waits_as_long_as_it_is_told_or_else_backs_off() {
    for (header, least) in [("Retry-After: 1\r\n", 1000), ("", 500)] {
        let mut refused: Option<Instant> = None;
        assert_pulled(pull_with(move |request| match refused {
            _ if !request.path.ends_with("latest") => None,
            Some(at) => (at.elapsed() < Duration::from_millis(least)).then(|| reply(400, "", b"")),
            None => {
                refused = Some(Instant::now());
                Some(reply(429, header, b""))
            }
        }));
    }
}

#[test]
fn retries_end_and_the_error_says_why() {
    for part in ["/token", "/manifests/", "/blobs/"] {
        let (job, count) = always(part, reply(503, AT_ONCE, b"<html>"));
        Host::new().refuses(job, Code::FetchFailed, "status 503; gave up after 6 tries");
        assert_eq!(count.load(SeqCst), MAX_REGISTRY_RETRIES + 1);
    }
}

#[test]
fn a_quota_that_ends_in_hours_is_not_waited_for() {
    let body = br#"{"errors": [{"code": "TOOMANYREQUESTS", "message": "pull rate limit"}]}"#;
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(21_600));
    for time in ["21600", &date] {
        let (job, count) = always("/manifests/", reply(429, &format!("Retry-After: {time}\r\n"), body));
        Host::new().refuses(job, Code::FetchFailed, "status 429 (pull rate limit); try again in 6 hours");
        assert_eq!(count.load(SeqCst), 1);
    }
}

#[test]
fn what_would_fail_again_is_asked_once() {
    let wrong_digest = format!("Docker-Content-Digest: {}\r\n", digest(b"other"));
    for (part, bytes, code, cause) in [
        ("/v2/", Vec::new(), Code::FetchFailed, "cannot reach"),
        ("/token", reply(200, "", br#"{"token": "a\nb"}"#), Code::FetchFailed, "no usable token"),
        ("/manifests/", reply(401, "", b""), Code::FetchFailed, "needs credentials"),
        ("/manifests/", reply(403, "", b""), Code::FetchFailed, "status 403"),
        ("/manifests/", reply(200, &wrong_digest, b"{}"), Code::Damaged, "wrong digest"),
        ("/manifests/", reply(200, "", &vec![b' '; 5 << 20]), Code::TooLarge, "is over 4"),
    ] {
        let (job, count) = always(part, bytes);
        Host::new().refuses(job, code, cause);
        assert_eq!(count.load(SeqCst), 1, "{cause}");
    }
}

#[test]
fn a_manifest_that_breaks_off_is_fetched_again() {
    let mut cut = reply(200, "", b"{}");
    cut.pop();
    assert_pulled(at_first("latest", vec![cut]));
}

/// The registry that answers in the end ignores the range, too.
#[test]
fn a_broken_download_outlasts_a_busy_registry() {
    let [.., plain] = layers();
    let cut = reply(200, "", &plain)[..700].to_vec();
    assert_pulled(at_first(&digest(&plain), vec![cut, reply(503, AT_ONCE, b"")]));
}

#[test]
fn a_download_without_a_length_that_ends_early_goes_on() {
    let [.., plain] = layers();
    assert_pulled(at_first(&digest(&plain), vec![[b"HTTP/1.1 200 -\r\n\r\n", &plain[..700]].concat()]));
}

#[test]
fn a_token_that_has_expired_is_renewed() {
    assert_pulled(at_first("/blobs/", vec![reply(401, "", b"")]));
}
