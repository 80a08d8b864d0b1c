//! The programs are static, so they must not load the modules that the host's nsswitch.conf names.

use std::net::TcpListener;
use std::process::Command;
use std::{fs, thread};

use ramet_tests::{Job, host, programs};

const CRASHING_MODULE: &str = "__attribute__((constructor)) static void load(void) { __builtin_trap(); }";

#[test]
fn a_name_is_looked_up_without_the_hosts_modules() {
    let scratch = host::scratch();
    fs::write(scratch.path().join("module.c"), CRASHING_MODULE).unwrap();
    fs::write(scratch.path().join("nsswitch.conf"), "hosts: crashing files\n").unwrap();
    let build = ["-shared", "-nostdlib", "-o", "libnss_crashing.so.2", "module.c"];
    Job::run(Command::new("gcc").args(build).current_dir(&scratch)).ok();

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://localhost:{}", server.local_addr().unwrap().port());
    thread::spawn(move || server.incoming().for_each(drop));
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-ec"]).current_dir(&scratch);
    command
        .arg(r#"mount --bind nsswitch.conf /etc/nsswitch.conf; exec "$0" status"#)
        .arg(programs().join("ramet"));
    command.env("LD_LIBRARY_PATH", scratch.path()).env("RAMET_URL", url);
    Job::run(&mut command).fails(1, "the daemon did not answer");
}
