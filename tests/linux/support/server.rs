//! A web server on the host's loopback, for git repositories and apt's packages.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use ramet_protocol::net::HOST_NAME;
use ramet_tests::{Job, host, text};
use tempfile::TempDir;

use super::{base64, run};

/// What the repositories under `private/` ask for.
pub const USER: &str = "reader";
pub const PASSWORD: &str = "git-password-5d41402abc";

#[derive(Default)]
struct ServerState {
    requests: AtomicUsize,
    down: AtomicBool,
}

pub struct Server {
    root: TempDir,
    port: u16,
    state: Arc<ServerState>,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = Self { root: host::scratch(), port, state: Arc::default() };
        let root = server.root.path().to_owned();
        let state = server.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                state.requests.fetch_add(1, Relaxed);
                if !state.down.load(Relaxed) {
                    let root = root.clone();
                    thread::spawn(move || answer(&root, &client));
                }
            }
        });
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/{path}", self.port)
    }

    /// Its `HOST:PORT` for a guest, which needs a rule that allows it.
    pub fn in_guest(&self) -> String {
        format!("{HOST_NAME}:{}", self.port)
    }

    pub fn requests(&self) -> usize {
        self.state.requests.load(Relaxed)
    }

    /// While it is down, it hangs up on everyone.
    pub fn set_down(&self, down: bool) {
        self.state.down.store(down, Relaxed);
    }

    /// Commits a file to `main` of the repository at `name`, and returns the commit.
    pub fn commit(&self, name: &str, file: &str, content: &str) -> String {
        let repository = self.root.path().join(name);
        fs::create_dir_all(&repository).unwrap();
        fs::write(repository.join(file), content).unwrap();
        let git = |args: &[&str]| {
            let mut git = Command::new("git");
            git.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(&repository);
            Job::run(git.args(["-c", "user.name=Tester", "-c", "user.email=tester@example.test"]).args(args))
                .ok()
        };
        git(&["init", "--initial-branch=main"]);
        git(&["add", file]);
        git(&["commit", "--message", file]);
        git(&["rev-parse", "HEAD"])
    }

    /// Offers a package that holds one shell script, `/usr/bin/NAME`.
    pub fn offer_script(&self, name: &str, depends: &str, script: &str) {
        let scratch = host::scratch();
        let tree = scratch.path().join("tree");
        let package = scratch.path().join(format!("{name}.deb"));
        let control = format!(
            "Package: {name}\nVersion: 1\nArchitecture: all\nDepends: {depends}\n\
             Maintainer: Tester <tester@example.test>\nDescription: for a test\n"
        );
        let files = [
            ("DEBIAN/control".into(), control),
            (format!("usr/bin/{name}"), format!("#!/bin/sh\n{script}\n")),
        ];
        for (path, content) in files {
            fs::create_dir_all(tree.join(&path).parent().unwrap()).unwrap();
            fs::write(tree.join(path), content).unwrap();
        }
        for path in host::tree(scratch.path()) {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        run("dpkg-deb", &["--root-owner-group", "-Znone", "--build", text(&tree), text(&package)]);
        self.offer(&package);
    }

    pub fn offer(&self, package: &Path) {
        let name = run("dpkg-deb", &["--field", text(package), "Package"]);
        let size = fs::copy(package, self.root.path().join(format!("{name}.deb"))).unwrap();
        let fields = run("dpkg-deb", &["--field", text(package)]);
        let sum = run("sha256sum", &[text(package)]);
        let mut index =
            fs::File::options().create(true).append(true).open(self.root.path().join("Packages")).unwrap();
        writeln!(index, "{fields}\nFilename: {name}.deb\nSize: {size}\nSHA256: {sum:.64}\n").unwrap();
    }

    /// A script that makes this a guest's only source of packages.
    pub fn as_only_source(&self) -> String {
        let source = format!("deb [trusted=yes] http://{}/ ./", self.in_guest());
        format!("rm -f /etc/apt/sources.list.d/*; echo '{source}' >/etc/apt/sources.list")
    }
}

fn answer(root: &Path, mut client: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let head: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, target, _] = head.first().map_or("", String::as_str).split(' ').collect::<Vec<_>>()[..]
    else {
        return Ok(());
    };
    let headers: BTreeMap<_, _> = head
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value))
        .collect();
    let header = |name: &str| headers.get(name).copied().unwrap_or_default();
    let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
    reader.read_exact(&mut body)?;
    // As a proxy, it stands in for this one site.
    let target = target.trim_start_matches("http://packages.test");
    let (path, query) = target.split_once('?').unwrap_or((target, ""));

    let login = || format!("Basic {}", base64(&format!("{USER}:{PASSWORD}")));
    let (status, extra, content) = if path.starts_with("/private/") && header("authorization") != login() {
        ("401 Unauthorized", "WWW-Authenticate: Basic realm=tests\r\n".to_owned(), Vec::new())
    } else if path.ends_with("/info/refs") || path.ends_with("/git-upload-pack") {
        let mut backend = Command::new("git");
        backend.arg("http-backend").env("GIT_PROJECT_ROOT", root).envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REQUEST_METHOD", method),
            ("PATH_INFO", &path.replace(".git/", "/")),
            ("QUERY_STRING", query),
            ("CONTENT_TYPE", header("content-type")),
            ("HTTP_CONTENT_ENCODING", header("content-encoding")),
            ("HTTP_GIT_PROTOCOL", header("git-protocol")),
        ]);
        let mut head = Job::start(&mut backend).feed(body).finish().stdout;
        let content = head.split_off(head.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4);
        let head = String::from_utf8_lossy(&head[..head.len() - 2]).into_owned();
        (if head.starts_with("Status:") { "404 Not Found" } else { "200 OK" }, head, content)
    } else {
        match fs::read(root.join(path.trim_start_matches('/'))) {
            Ok(content) => ("200 OK", String::new(), content),
            Err(_) => ("404 Not Found", String::new(), Vec::new()),
        }
    };
    write!(
        client,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n{extra}\r\n",
        content.len()
    )?;
    client.write_all(&content)
}
