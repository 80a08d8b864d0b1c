//! Debian's `docker-registry` on the host's loopback, behind a password.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use ramet_tests::{Job, host, wait_until};
use serde_json::json;

use super::base64;
use super::image::Image;

const LOGIN: &str = "tester:registry-password";
/// The same, with the password hashed by bcrypt.
const HTPASSWD: &str = "tester:$2b$04$abcdefghijklmnopqrstuuvMfIFKvu0UMo4ROgipiW53f9qa5YK3q";
/// The end of its input comes however the tests end.
const SERVE: &str = r#"docker-registry serve "$0/config.yml" >/dev/null & read -r _; kill $!; rm -rf "$0""#;

pub struct Registry {
    directory: PathBuf,
    pub port: u16,
    _server: Mutex<Job>,
}

impl Registry {
    pub fn start() -> Self {
        let directory = host::scratch().keep();
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let address = format!("127.0.0.1:{port}");
        let config = json!({
            "version": 0.1,
            "log": { "level": "error" },
            "http": { "addr": address },
            "storage": { "filesystem": { "rootdirectory": directory } },
            "auth": { "htpasswd": { "realm": "tests", "path": directory.join("htpasswd") } },
        });
        let credentials = json!({ "auths": { &address: { "auth": base64(LOGIN) } } });
        fs::write(directory.join("config.yml"), config.to_string()).unwrap();
        fs::write(directory.join("htpasswd"), HTPASSWD).unwrap();
        fs::write(directory.join("config.json"), credentials.to_string()).unwrap();
        let server = Job::start(Command::new("sh").args(["-c", SERVE]).arg(&directory).process_group(0));
        wait_until("docker-registry listens", || TcpStream::connect(&address).is_ok());
        Self { directory, port, _server: server.into() }
    }

    /// For `DOCKER_CONFIG`. It has the password for `127.0.0.1`, and none for `localhost`.
    pub fn docker_config(&self) -> &Path {
        &self.directory
    }

    /// Returns the image's reference.
    pub fn push(&self, image: &Image, name: &str) -> String {
        let reference = format!("127.0.0.1:{}/{name}", self.port);
        let options = ["--all", "--preserve-digests", "--dest-tls-verify=false", "--dest-creds", LOGIN];
        image.copy_to(&format!("docker://{reference}"), &options);
        reference
    }

    /// The file that it serves for a digest, which it does not check again.
    pub fn blob(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.directory.join(format!("docker/registry/v2/blobs/sha256/{hex:.2}/{hex}/data"))
    }
}
