//! The web page. Its files hold nothing secret, and so need no key.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use axum::Router;
use axum::http::header;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use ramet_base::error::{Context, Error, Result};
use ramet_protocol::api::Code;

pub const ROUTE: &str = "/ui/";

/// What follows [`ROUTE`], its file, and its media type. No other file is ever read.
const FILES: [(&str, &str, &str); 5] = [
    ("", "index.html", "text/html; charset=utf-8"),
    ("page.js", "page.js", "text/javascript; charset=utf-8"),
    ("page.css", "page.css", "text/css; charset=utf-8"),
    ("icon.svg", "icon.svg", "image/svg+xml"),
    ("licenses.txt", "licenses.txt", "text/plain; charset=utf-8"),
];

/// xterm.js writes style elements. Allowing them opens nothing: with Trusted Types and no policy no
/// text can become markup, and a style could load nothing from elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; \
                      img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 7] = [
    ("content-security-policy", POLICY),
    ("x-frame-options", "DENY"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-cache"),
];

/// Serves the page that was built into `directory`.
pub fn router<S: Clone + Send + Sync + 'static>(directory: &Path) -> Router<S> {
    let lead = get(async || Redirect::temporary(ROUTE));
    let router = Router::new().route("/", lead.clone()).route(ROUTE.trim_end_matches('/'), lead);
    FILES.into_iter().fold(router, |router, (route, file, media_type)| {
        let path = directory.join(file);
        let serve = move || async move { (HEADERS, read(path, media_type).await) };
        router.route(&format!("{ROUTE}{route}"), get(serve))
    })
}

async fn read(path: PathBuf, media_type: &'static str) -> Result<Response> {
    match tokio::fs::read(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::new(
            Code::NotFound,
            "this daemon has no web page; run make in Ramet's source, which builds it into the directory \
             `ui` beside the ramet program",
        )),
        bytes => {
            Ok(([(header::CONTENT_TYPE, media_type)], bytes.context("cannot read the page")?).into_response())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use axum::body::{Body, to_bytes};
    use axum::http::Request;
    use axum::http::response::Parts;
    use tower::ServiceExt;

    use super::*;

    async fn fetch(directory: &Path, route: &str) -> (Parts, String) {
        let request = Request::get(route).body(Body::empty()).unwrap();
        let (head, body) = router::<()>(directory).oneshot(request).await.unwrap().into_parts();
        (head, String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap())
    }

    #[tokio::test]
    async fn each_file_comes_with_its_type_and_the_policy() {
        let directory = tempfile::tempdir().unwrap();
        for (route, file, media_type) in FILES {
            fs::write(directory.path().join(file), file).unwrap();
            let (head, body) = fetch(directory.path(), &format!("/ui/{route}")).await;
            assert_eq!((head.status.as_u16(), body.as_str()), (200, file));
            assert_eq!(head.headers["content-type"], media_type);
            assert_eq!(head.headers["x-content-type-options"], "nosniff");
            assert_eq!(head.headers["referrer-policy"], "no-referrer");
            let policy = head.headers["content-security-policy"].to_str().unwrap();
            for rule in ["default-src 'none';", "script-src 'self';", "frame-ancestors 'none';"] {
                assert!(policy.contains(rule), "{policy}");
            }
        }
    }

    #[tokio::test]
    async fn no_other_file_is_served() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("ui");
        fs::create_dir(&directory).unwrap();
        for path in [root.path().join("other"), directory.join("other")] {
            fs::write(path, "private").unwrap();
        }
        for route in ["/ui/other", "/ui/../other", "/ui/%2e%2e%2fother"] {
            assert_eq!(fetch(&directory, route).await.0.status, 404, "{route}");
        }
    }

    #[tokio::test]
    async fn the_root_leads_to_the_page_which_says_how_to_build_it() {
        let empty = tempfile::tempdir().unwrap();
        for route in ["/", "/ui"] {
            assert_eq!(fetch(empty.path(), route).await.0.headers["location"], ROUTE);
        }
        let (head, body) = fetch(empty.path(), ROUTE).await;
        assert!(head.status == 404 && body.contains("run make"), "{body}");
    }
}
