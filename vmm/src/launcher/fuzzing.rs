//! The fuzz target `vmm`: any request on the socket, up to the point where it would take effect.

use std::io::{self, Read, Write};

use ramet_fuzz_kit::{Target, join, split};
use ramet_protocol::limits::{check_disk, check_machine};
use ramet_protocol::net::{Network, Settings};
use ramet_protocol::vmm::{Allowance, Boot, Failure, Fork, ResizeDisk, Restore, Snapshot};
use ramet_snapshot::cbor;

use super::config::parse;
use super::http::{Request, Response, read_request};
use super::network;
use crate::{Error, Result};

pub const TARGET: Target = Target { name: "vmm", run, seeds };

/// A client whose bytes arrive a few at a time.
struct Client<'a> {
    unsent: &'a [u8],
    piece_bytes: usize,
}

impl Read for Client<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.unsent).take(self.piece_bytes as u64).read(buffer)
    }
}

impl Write for Client<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Two parts are a head and a body, with the right length put between them.
fn run(input: &[u8]) -> bool {
    let bytes = match split(input)[..] {
        [head, body] => [head, format!("Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat(),
        _ => input.to_vec(),
    };
    let read = |piece_bytes| {
        let request = read_request(&mut Client { unsent: &bytes, piece_bytes });
        request.map(|Request { method, path, body }| (method, path, body))
    };
    let whole = read(usize::MAX);
    assert_eq!(
        whole.as_ref().ok(),
        read(bytes.len() / 7 + 1).as_ref().ok(),
        "it matters how the bytes arrive"
    );
    whole.and_then(|(_, path, body)| check_body(&path, &body)).map_err(check_failure).is_ok()
}

fn check_body(path: &str, body: &[u8]) -> Result<()> {
    match path {
        "/boot" => {
            let Boot { cpus, memory, disk_size, network, .. } = parse(body)?;
            check_machine(cpus.unwrap_or(1), memory.unwrap_or_default()).map_err(Error::bad_request)?;
            check_disk(disk_size.unwrap_or_default()).map_err(Error::bad_request)?;
            check_network(&network)
        }
        "/restore" => check_network(&parse::<Restore>(body)?.network),
        "/fork" => parse::<Fork>(body)?.children.iter().try_for_each(|child| check_network(&child.network)),
        "/network" => check_network(&parse(body)?),
        "/snapshot" => parse::<Snapshot>(body).map(drop),
        "/allowance" => parse::<Allowance>(body).map(drop),
        _ => check_disk(parse::<ResizeDisk>(body)?.size).map_err(Error::bad_request),
    }
}

/// Settings that are accepted go into a manifest, and must come out of it the same.
fn check_network(change: &Network) -> Result<()> {
    let settings = network::changed(&Settings::default(), change)?;
    assert_eq!(cbor::decode::<Settings>(&cbor::encode(&settings).unwrap()).unwrap(), settings);
    Ok(())
}

/// A client can read the reply, whatever of its request that quotes.
fn check_failure(error: Error) {
    let message = error.to_string();
    let mut reply = Vec::new();
    Response::failure(error).write(&mut reply).unwrap();
    let mut headers = [httparse::EMPTY_HEADER; 8];
    let mut head = httparse::Response::new(&mut headers);
    let head_length = head.parse(&reply).unwrap().unwrap();
    assert_eq!(head.code, Some(400));
    assert_eq!(serde_json::from_slice::<Failure>(&reply[head_length..]).unwrap().message, message);
}

fn seeds() -> Vec<Vec<u8>> {
    let network = r#"{"egress": {"base": "none", "allow": ["a.test.", "*.b.test:443", "10.0.0.0/8:1-99"],
        "deny": [":25", "*", "10.1.2.3"]}, "dns": ["127.0.0.1:53", "[::1]:53"],
        "rateLimits": {"networkBytesPerSecond": "1.5M", "diskBytesPerSecond": 9, "diskOperationsPerSecond": 9}}"#;
    let boot = r#"{"kernel": "k", "initrd": "i", "args": "a", "cpus": 2, "cpuBaseline": "host",
        "memory": "2 GiB", "disk": "d", "diskSize": "1t", "network": {"backend": {"tap": "tap0"}}}"#;
    let requests = [
        ("POST /boot", boot),
        (
            "POST /restore",
            "\u{feff}{\"snapshot\": \"s\", \"paused\": true, \"network\": {\"backend\": \"none\"}}",
        ),
        ("POST /restore", "null"),
        ("POST /fork", &format!(r#"{{"children": [{{"socket": "s", "dir": "d", "network": {network}}}]}}"#)),
        ("PUT /network", network),
        ("POST /snapshot", r#"{"path": "p"}"#),
        ("PUT /allowance", r#"{"networkBytes": 1, "runnerPid": 2}"#),
        ("PUT /disk", r#"{"size": 1073741824}"#),
    ];
    let whole = b"POST /restore HTTP/1.0\r\nExpect: 100-continue\r\ncontent-length: 2\r\n\r\n{}".to_vec();
    let in_parts = |(line, body): (&str, &str)| join(&[&format!("{line} HTTP/1.1\r\nHost: vm\r\n"), body]);
    requests.into_iter().map(in_parts).chain([whole]).collect()
}

#[test]
fn known_inputs_pass_and_each_seed_is_accepted() {
    assert_eq!(TARGET.replay(), 1.0);
}
