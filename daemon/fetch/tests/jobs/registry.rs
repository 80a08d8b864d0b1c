use ramet_protocol::api::Code;
use ramet_protocol::fetch::{Credentials, Job, Report};
use serde_json::{Value, json};

use crate::Host;
use crate::fixtures::{Blobs, digest, gzip, tar};
use crate::server::{Request, reply, serve};

/// `app:latest` for two platforms, and `app:arm` for one.
pub fn registry(blobs: &mut Blobs) -> impl Fn(&Blobs, &Request) -> Vec<u8> + use<> {
    let ours = blobs.image(&layers(), Value::Null);
    let other = blobs.image(&[], Value::Null);
    let tags = json!({
        "latest": blobs.index(&[("arm64", &other), ("amd64", &ours)])["digest"],
        "arm": blobs.index(&[("arm64", &other)])["digest"],
    });
    move |blobs, request| {
        let name = request.path.rsplit('/').next().unwrap();
        match blobs.0.get(tags[name].as_str().unwrap_or(name)) {
            Some(bytes) => reply(200, "", bytes),
            None if name.is_empty() => reply(200, "", b"{}"),
            None => reply(404, "", br#"{"errors": [{"code": "MANIFEST_UNKNOWN"}]}"#),
        }
    }
}

pub fn layers() -> [Vec<u8>; 3] {
    ["gzip", "zstd", "plain"].map(|name| tar().file(name, name).end())
}

pub fn pull(reference: String, credentials: Option<Credentials>, known: Option<String>) -> Job {
    Job::Pull { reference, credentials, insecure: Vec::new(), known }
}

#[test]
fn a_pull_takes_this_platforms_image_by_tag_or_digest() {
    let mut blobs = Blobs::default();
    let answer = registry(&mut blobs);
    let address = serve(move |request| answer(&blobs, request));
    let mut host = Host::new();
    // Loopback is never reached through a proxy.
    host.env.push(("http_proxy", format!("http://{}", serve(|_| reply(502, "", b"")))));
    let job = |name: &str, known| pull(format!("{address}/{name}"), None, known);
    let disk = host.image(job("app", None));
    assert_eq!(disk.list("/"), "gzip lost+found plain zstd");
    assert!(matches!(host.run(job("app", Some(disk.image.id.clone()))), Report::Unchanged));
    let pinned = format!("app@{}", disk.image.digest.unwrap());
    assert_eq!(host.image(job(&pinned, Some(digest(b"older")))).image.id, disk.image.id);

    host.refuses(job("app:arm", None), Code::FetchFailed, "no image for linux/amd64, only for linux/arm64");
    host.refuses(job("app:absent", None), Code::FetchFailed, "app:absent: it was not found");
    host.refuses(job("Not A Name", None), Code::BadRequest, "not an image reference");
}

#[test]
fn a_registry_is_reached_through_the_hosts_proxy() {
    let mut blobs = Blobs::default();
    let answer = registry(&mut blobs);
    let mut host = Host::new();
    host.env.push(("HTTP_PROXY", format!("http://{}", serve(move |request| answer(&blobs, request)))));
    let reference = "registry.invalid/app".into();
    let insecure = vec!["registry.invalid".into()];
    assert_eq!(
        host.image(Job::Pull { reference, credentials: None, insecure, known: None }).read("zstd"),
        "zstd"
    );
}

#[test]
fn a_changed_layer_is_refused() {
    let mut blobs = Blobs::default();
    let answer = registry(&mut blobs);
    // In gzip's time stamp, which only the blob's own digest covers.
    blobs.0.get_mut(&digest(&gzip(&layers()[0]))).unwrap()[5] ^= 1;
    let address = serve(move |request| answer(&blobs, request));
    Host::new().refuses(
        pull(format!("{address}/app"), None, None),
        Code::Damaged,
        "layer 1: it has a wrong digest",
    );
}

#[test]
fn a_broken_download_goes_on_from_where_it_was() {
    let mut blobs = Blobs::default();
    let answer = registry(&mut blobs);
    let [.., plain] = layers();
    let address = serve(move |request| match request.header("range").strip_prefix("bytes=") {
        Some(range) => reply(206, "", &plain[range.trim_end_matches('-').parse().unwrap()..]),
        None if request.path.ends_with(&digest(&plain)) => reply(200, "", &plain)[..700].to_vec(),
        None => answer(&blobs, request),
    });
    assert_eq!(Host::new().image(pull(format!("{address}/app"), None, None)).read("plain"), "plain");
}

#[test]
fn credentials_come_from_the_order_dockers_file_or_its_helper() {
    let mut blobs = Blobs::default();
    let answer = registry(&mut blobs);
    let address = serve(move |request| {
        let challenge =
            format!("WWW-Authenticate: Bearer realm=\"http://{}/token\"\r\n", request.header("host"));
        if request.path.starts_with("/token") && request.is_from("ann:se:cret") {
            reply(200, "", br#"{"token": "t"}"#)
        } else if request.header("authorization") == "Bearer t" {
            answer(&blobs, request)
        } else {
            reply(401, &challenge, b"")
        }
    });
    let job = |password: Option<&str>| {
        let credentials =
            password.map(|password| Credentials { username: "ann".into(), password: password.into() });
        pull(format!("{address}/app"), credentials, None)
    };
    let host = Host::new();
    let configure = |config: Value| host.write(".docker/config.json", config.to_string());
    host.refuses(job(None), Code::FetchFailed, "needs credentials");
    host.image(job(Some("se:cret")));

    configure(json!({"auths": {format!("http://{address}/v2/"): {"auth": "YW5uOnNlOmNyZXQ="}}}));
    host.image(job(None));
    host.refuses(job(Some("wrong")), Code::FetchFailed, "refuses the credentials");

    configure(json!({"credHelpers": {&address: "vault"}}));
    host.refuses(job(None), Code::FetchFailed, "docker-credential-vault is not installed");
    configure(json!({"credsStore": "vault"}));
    host.refuses(job(None), Code::FetchFailed, "needs credentials");
    let login = json!({"Username": "ann", "Secret": "se:cret"});
    host.install(
        "docker-credential-vault",
        &format!("[ \"$1 $(cat)\" = 'get {address}' ] && echo '{login}'"),
    );
    host.image(job(None));
}

#[test]
fn a_password_goes_to_the_registry_and_not_to_where_its_blobs_are() {
    let mut blobs = Blobs::default();
    let answer = registry(&mut blobs);
    let storage = serve(move |request| match request.header("authorization") {
        "" => answer(&blobs, request),
        _ => reply(400, "", b""),
    });
    let address = serve(move |request| {
        if request.is_from("ann:secret") {
            reply(307, &format!("Location: http://{storage}{}\r\n", request.path), b"")
        } else {
            reply(401, "WWW-Authenticate: Basic realm=\"mock\"\r\n", b"")
        }
    });
    let credentials = Credentials { username: "ann".into(), password: "secret".into() };
    Host::new().image(pull(format!("{address}/app"), Some(credentials), None));
}
