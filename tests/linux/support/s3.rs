//! SeaweedFS on the host's loopback, with one bucket behind a password.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::Command;

use ramet_tests::{Job, host, source, text, wait_until};
use serde_json::json;
use tempfile::TempDir;

use super::patiently;

pub const ID: &str = "tester";
pub const SECRET: &str = "s3-password";
/// The end of its input comes however the tests end.
const SERVE: &str = r#""$@" >log 2>&1 & read -r _; kill -9 $!; wait"#;
/// Each has a port for HTTP and one for gRPC.
const PARTS: [&str; 4] = ["s3", "filer", "volume", "master"];

pub struct S3 {
    ports: [[u16; 2]; PARTS.len()],
    server: Option<Job>,
    directory: TempDir,
}

impl S3 {
    pub fn start() -> Self {
        let listeners = PARTS.map(|_| [(); 2].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()));
        let ports = listeners.map(|pair| pair.map(|listener| listener.local_addr().unwrap().port()));
        let mut s3 = Self { ports, server: None, directory: host::scratch() };
        let credentials = json!([{ "accessKey": ID, "secretKey": SECRET }]);
        let users =
            json!({ "identities": [{ "name": ID, "credentials": credentials, "actions": ["Admin"] }] });
        fs::write(s3.directory.path().join("users.json"), users.to_string()).unwrap();
        fs::write(s3.key_file(), super::base64(&format!("{:?}", host::random_bytes(16)))).unwrap();
        s3.resume();
        s3
    }

    /// Starts the server on the ports and the data that it had.
    pub fn resume(&mut self) {
        let weed = patiently(Job::start(&mut Command::new(source("scripts/seaweedfs.sh")))).ok();
        let mut server = Command::new("sh");
        server.args(["-c", SERVE, "sh", &weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]);
        server.args(["-master.peers=none", "-master.volumeSizeLimitMB=1024"]);
        server.args(["-volume.max=50", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"]);
        server.args(["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"]);
        for (part, [http, grpc]) in PARTS.iter().zip(self.ports) {
            server.args([format!("-{part}.port={http}"), format!("-{part}.port.grpc={grpc}")]);
        }
        self.server = Some(Job::start(server.current_dir(&self.directory).process_group(0)));
        wait_until("SeaweedFS stores an object", || {
            self.put("ramet");
            self.put("ramet/ready")
        });
    }

    pub fn stop(&mut self) {
        self.server.take().map(Job::finish);
        // No option moves these.
        for (part, [_, grpc]) in PARTS.iter().zip(self.ports) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{grpc}.sock"));
        }
    }

    fn put(&self, path: &str) -> bool {
        let mut curl = Command::new("curl");
        curl.args(["-sf", "--noproxy", "*", "--max-time", "20", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
        curl.args(["--user", &format!("{ID}:{SECRET}"), "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        let body = if path.contains('/') { "some bytes" } else { "" };
        curl.args(["-X", "PUT", "--data", body, &format!("{}/{path}", self.endpoint())]);
        Job::run(&mut curl).status.success()
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.ports[0][0])
    }

    pub fn key_file(&self) -> String {
        format!("{}/key", text(self.directory.path()))
    }

    /// The table `[bucket]` of a daemon on this server. Lines that follow are part of it.
    pub fn config(&self, host_name: &str) -> String {
        format!(
            "[bucket]\nurl = \"s3://ramet/fleet\"\nendpoint = {:?}\naccessKeyId = {ID:?}\n\
             secretAccessKey = {SECRET:?}\nkeyFile = {:?}\nhostName = {host_name:?}\n",
            self.endpoint(),
            self.key_file()
        )
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.stop();
    }
}
