//! A server on loopback, and a client that can reach nothing else.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::future::BoxFuture;
use object_store::client::{HttpClient, HttpError, HttpRequest, HttpResponse, HttpService};
use ramet_protocol::api::BucketAccess;
use tokio::net::TcpListener;

use crate::{Bucket, Location, Result, Role, s3};

pub struct Mock {
    pub url: String,
}

impl Mock {
    pub async fn start(answer: impl FnMut(&Parts, Bytes) -> Response + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let answer = Arc::new(Mutex::new(answer));
        let handler = move |head: Parts, body: Bytes| std::future::ready(answer.lock().unwrap()(&head, body));
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
        Self { url }
    }

    /// It has fixed keys unless it is given a role.
    pub fn bucket(&self, role: Option<Role>) -> Result<Bucket> {
        let key = role.is_none().then(|| "key".to_owned());
        let access = BucketAccess {
            endpoint: Some(self.url.clone()),
            access_key_id: key.clone(),
            secret_access_key: key,
            ..BucketAccess::default()
        };
        #[allow(deprecated, reason = "no TLS is spoken")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let http = HttpClient::new(Confined { prefix: format!("{}/", self.url), client });
        let location: Location = "s3://bucket/fleet".parse()?;
        let store = s3::connect(&location, &access, role.as_ref(), http)?;
        Ok(Bucket::new(store, location, None, Arc::default()))
    }
}

/// Even with a fault in the choice of a role's source, no request leaves for a real service.
#[derive(Debug)]
struct Confined {
    prefix: String,
    client: reqwest::Client,
}

impl HttpService for Confined {
    fn call<'a: 'b, 'b>(&'a self, request: HttpRequest) -> BoxFuture<'b, Result<HttpResponse, HttpError>> {
        assert!(request.uri().to_string().starts_with(&self.prefix), "{} is not the mock", request.uri());
        HttpService::call(&self.client, request)
    }
}

/// Empty if there is none.
pub fn header<'a>(request: &'a Parts, name: &str) -> &'a str {
    request.headers.get(name).map_or("", |value| value.to_str().unwrap())
}
