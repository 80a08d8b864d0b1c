use axum::Router;
use axum::http::{Method, StatusCode};
use ramet_protocol::api::BucketAccess;
use tokio::net::TcpListener;

use super::*;
use crate::bucket::{replicate, watch};

/// A daemon whose bucket is this mock.
async fn behind(service: Router) -> Host {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, service).into_future());
    Host::configured(&format!(
        "endpoint = {endpoint:?}\naccessKeyId = \"a\"\nsecretAccessKey = \"b\"\nreplicate = true"
    ))
}

#[tokio::test]
async fn a_bucket_that_fails_holds_no_vm_back_and_shows_in_the_status() {
    let host = behind(Router::new().fallback(async || (StatusCode::FORBIDDEN, "no entry"))).await;
    let id = host.add_vm();
    host.core.buckets.queue.hand_over(&id).await;
    assert_refused(replicate::step(&host.core).await, Code::BucketFailed, "check the credentials");
    host.may_start(&id).await.unwrap();
    watch::check(&host.core).await;
    let status = host.core.buckets.status().unwrap().unwrap();
    assert_eq!((status.reachable, status.pending), (Some(false), 1));
    assert!(status.error.unwrap().contains("s3://bucket/fleet is unavailable"));
}

#[tokio::test]
async fn a_bucket_that_never_answers_holds_no_vm_back() {
    let host = behind(Router::new().fallback(std::future::pending::<()>)).await;
    let id = host.add_vm();
    host.core.database.hold_lease(&id, URL, 1).unwrap();
    host.may_start(&id).await.unwrap();
    assert!(host.core.buckets.is_failing());
}

#[tokio::test]
async fn a_service_that_ignores_conditions_keeps_no_lease() {
    let careless = async |method: Method| {
        (if method == Method::PUT { StatusCode::OK } else { StatusCode::NOT_FOUND }, [("etag", "\"1\"")])
    };
    let host = behind(Router::new().fallback(careless)).await;
    assert_refused(host.hand_over(&host.add_vm()).await, Code::BadRequest, "cannot keep leases");
}

#[tokio::test]
async fn the_daemons_credentials_go_to_no_endpoint_that_a_client_chose() {
    let host = Host::configured("accessKeyId = \"a\"\nsecretAccessKey = \"b\"");
    let given = BucketAccess { endpoint: Some("http://127.0.0.1:1".into()), ..BucketAccess::default() };
    assert_refused(host.core.buckets.bucket(None, given).await, Code::BadRequest, "no credentials");
}
