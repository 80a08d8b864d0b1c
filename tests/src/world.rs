//! A made-up internet. A test runs in network and mount namespaces of its own, whose one link leads
//! to a second such network, so nothing that it sends can leave the machine.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::process::{self, Command};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use rustix::process::geteuid;
use rustix::thread::move_into_link_name_space;

use crate::{Job, host};

const INSIDE: &str = "RAMET_TEST_ISOLATED";

/// The host's own, which look public. The second is not the source of any route.
pub const OWN: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 2), Ipv4Addr::new(192, 0, 2, 3)];
/// These are all the world's.
pub const PUBLIC: [Ipv4Addr; 2] = [Ipv4Addr::new(203, 0, 113, 1), Ipv4Addr::new(203, 0, 113, 2)];
pub const PRIVATE: [Ipv4Addr; 5] = [
    Ipv4Addr::new(10, 1, 2, 3),
    Ipv4Addr::new(172, 31, 0, 1),
    Ipv4Addr::new(192, 168, 0, 1),
    Ipv4Addr::new(100, 64, 0, 1),
    Ipv4Addr::new(169, 254, 7, 7),
];
/// The one in the host's resolv.conf. See [`answer`] for what it knows.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 53);
pub const TXT: u16 = 16;

pub struct World {
    holder: Job,
    /// The names that the resolver has been asked for.
    pub asked: Arc<Mutex<Vec<String>>>,
}

/// Runs the calling test again in a process of its own, which is cut off, and there calls `test`.
pub fn isolated(test: impl FnOnce(&World)) {
    if env::var_os(INSIDE).is_some() {
        return test(&World::new());
    }
    let scratch = host::scratch();
    let name = thread::current().name().unwrap().to_owned();
    fs::write(scratch.path().join("resolv.conf"), format!("nameserver {RESOLVER}\n")).unwrap();
    fs::write(scratch.path().join("hosts"), format!("127.0.0.1 localhost\n{} listed.test\n", PUBLIC[1]))
        .unwrap();
    let script =
        r#"for file in resolv.conf hosts; do mount --bind "$0/$file" /etc/$file || exit; done; exec "$@""#;
    let mut command = Command::new("unshare");
    command.args([if geteuid().is_root() { "-nm" } else { "-rnm" }, "sh", "-c", script]).arg(scratch.path());
    command.arg(env::current_exe().unwrap()).args([&name, "--exact", "--include-ignored", "--nocapture"]);
    let output = command.env(INSIDE, "1").output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

/// Runs `ip` with each of the commands, which semicolons part.
#[track_caller]
pub fn ip(commands: &str) {
    let mut command = Command::new("ip");
    let job = Job::start(command.env("PATH", "/usr/sbin:/sbin:/usr/bin").args(["-batch", "-"]));
    job.feed(commands.replace(';', "\n").into()).finish().ok();
}

impl World {
    fn new() -> Self {
        let mut holder =
            Job::start(Command::new("unshare").args(["-n", "sh", "-c", "echo ready; read -r _"]));
        holder.line();
        let world = Self { holder, asked: Arc::default() };
        let theirs = PUBLIC.iter().chain(&PRIVATE).chain([&RESOLVER]);
        let theirs: String = theirs.map(|address| format!("address add {address} dev lo;")).collect();
        let asked = &world.asked;
        world.enter(|| {
            ip(&format!(
                "link set lo up;{theirs}link add home type veth peer name world netns {};\
                 address add 192.0.2.1/24 dev home;link set home up",
                process::id()
            ));
            serve_dns(asked);
        });
        ip(&format!(
            "link set lo up;address add {}/24 dev world;address add {}/24 dev world;link set world up;\
             route add default via 192.0.2.1",
            OWN[0], OWN[1]
        ));
        world
    }

    /// The sockets that `work` makes are the world's, not the host's.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.pid())).unwrap();
        let inside = || move_into_link_name_space(namespace.as_fd(), None).map(|()| work()).unwrap();
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// At each of the world's addresses.
    pub fn listen(&self, port: u16) -> TcpListener {
        let listener = self.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap());
        rustix::net::listen(&listener, 4096).unwrap();
        listener
    }
}

fn serve_dns(asked: &Arc<Mutex<Vec<String>>>) {
    let udp = UdpSocket::bind((RESOLVER, 53)).unwrap();
    let tcp = TcpListener::bind((RESOLVER, 53)).unwrap();
    let asked = asked.clone();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = udp.recv_from(&mut query) {
            asked.lock().unwrap().push(question(&query[..length]).0);
            udp.send_to(&answer(&query[..length], 512), client).unwrap();
        }
    });
    thread::spawn(move || {
        for mut client in tcp.incoming().flatten() {
            let mut length = [0; 2];
            client.read_exact(&mut length).unwrap();
            let mut query = vec![0; u16::from_be_bytes(length).into()];
            client.read_exact(&mut query).unwrap();
            let reply = answer(&query, usize::MAX);
            client.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).unwrap();
        }
    });
}

pub fn encode_name(name: &str) -> Vec<u8> {
    name.split('.')
        .flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()))
        .chain([0])
        .collect()
}

/// The name, the type, and where the question ends.
fn question(query: &[u8]) -> (String, u16, usize) {
    let mut labels = Vec::new();
    let mut at = 12;
    while let length @ 1.. = usize::from(query[at]) {
        labels.push(String::from_utf8_lossy(&query[at + 1..][..length]).to_lowercase());
        at += 1 + length;
    }
    (labels.join("."), u16::from_be_bytes([query[at + 1], query[at + 2]]), at + 5)
}

/// The resolver's reply, truncated if it is over `limit`. The first label decides:
///
/// - `private`: the first private address. `other`: the second public one.
/// - `alias`: a CNAME for `other.cdn.test`. `large`: 40 TXT records.
/// - Any other has the first public address, and one record of any other type but AAAA.
pub fn answer(query: &[u8], limit: usize) -> Vec<u8> {
    let (name, kind, end) = question(query);
    let record = |owner: &[u8], kind: u16, data: &[u8]| {
        [owner, &kind.to_be_bytes(), &[0, 1, 0, 0, 0, 1], &(data.len() as u16).to_be_bytes(), data].concat()
    };
    let asked = [0xc0, 12];
    let target = encode_name("other.cdn.test");
    let mut records = match (name.split('.').next().unwrap(), kind) {
        ("private", 1) => vec![record(&asked, 1, &PRIVATE[0].octets())],
        ("other", 1) => vec![record(&asked, 1, &PUBLIC[1].octets())],
        ("alias", 1) => vec![record(&asked, 5, &target), record(&target, 1, &PUBLIC[1].octets())],
        ("large", TXT) => vec![record(&asked, TXT, &[200; 201]); 40],
        (_, 1) => vec![record(&asked, 1, &PUBLIC[0].octets())],
        (_, 28) => Vec::new(),
        _ => vec![record(&asked, kind, &target)],
    };
    let is_truncated = end + records.concat().len() > limit;
    records.retain(|_| !is_truncated);
    let header = [query[0], query[1], 0x81 | u8::from(is_truncated) << 1, 0x80, 0, 1, 0, records.len() as u8];
    [&header[..], &[0; 4], &query[12..end], &records.concat()].concat()
}
