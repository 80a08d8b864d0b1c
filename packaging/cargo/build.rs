//! Builds Ramet's programs as `make` does, and packs them for `main.rs` to carry.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Ramet is built on x86-64 Linux, and runs only there");

const TRIPLE: &str = "x86_64-unknown-linux-gnu";
const PROGRAMS: [&str; 4] = ["ramet", "ramet-vmm", "ramet-guest", "ramet-fetch"];
/// What `parts.sh` needs of the checkout.
const SOURCES: [&str; 7] = [
    "clients/ui",
    "guest-agent/build.sh",
    "guest-agent/etc",
    "guest-kernel",
    "packaging/cargo/parts.sh",
    "scripts/install-packages.sh",
    "scripts/npm-install.sh",
];

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo names a directory"));
    let payload = out.join("payload.tar");
    if env::var_os("CLIPPY_ARGS").is_some() {
        // A lint runs nothing, and so need not wait for the programs.
        fs::write(&payload, "").expect("cannot write the payload");
    } else {
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let target = env::var_os("RAMET_BUILD_DIR").map_or_else(|| out.join("target"), PathBuf::from);
        assert!(target.is_absolute(), "RAMET_BUILD_DIR must be an absolute path");
        if target.join(TRIPLE).exists() {
            forget_own_crates(&checkout, &target);
        }
        build(&checkout, &target);
        pack(&checkout, &target.join(TRIPLE).join("release"), &out, &payload);
    }
    let mut key = DefaultHasher::new();
    key.write(&fs::read(payload).expect("cannot read the payload"));
    println!("cargo::rustc-env=PAYLOAD_KEY={:016x}", key.finish());
    // No such file exists, so this runs every time.
    println!("cargo::rerun-if-changed=always");
}

/// Cargo believes that no file under its own `git/` ever changes, and so would take the crates of an
/// earlier version for this one's.
fn forget_own_crates(checkout: &Path, target: &Path) {
    let lock = fs::read_to_string(checkout.join("Cargo.lock")).expect("cannot read Cargo.lock");
    let names = lock.lines().filter_map(|line| line.strip_prefix("name = \"ramet-")?.strip_suffix('"'));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["clean", "--locked", "--release", "--target", TRIPLE, "--target-dir"]).arg(target);
    run(cargo.args(names.map(|name| format!("--package=ramet-{name}"))).current_dir(checkout));
}

fn build(checkout: &Path, target: &Path) {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--locked", "--release", "--target", TRIPLE, "--target-dir"]).arg(target);
    cargo.args(PROGRAMS.map(|program| format!("--bin={program}"))).current_dir(checkout);
    // These describe this package, and would mislead the build scripts of the others.
    for (name, _) in env::vars_os() {
        let starts = ["CARGO_CFG_", "CARGO_MANIFEST_", "CARGO_PKG_", "OUT_DIR"];
        if starts.iter().any(|start| name.to_string_lossy().starts_with(start)) {
            cargo.env_remove(name);
        }
    }
    // Cargo always sets this variable for a build script, and it wins over .cargo/config.toml.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let flags = flags.split_terminator('\x1f').chain(["-C", "target-feature=+crt-static"]);
    run(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.collect::<Vec<_>>().join("\x1f")));
}

fn pack(checkout: &Path, built: &Path, out: &Path, payload: &Path) {
    fs::create_dir_all(out.join("bin")).expect("cannot make a directory for the programs");
    for program in PROGRAMS {
        run(Command::new("strip").arg("-o").arg(out.join("bin").join(program)).arg(built.join(program)));
    }
    let mut tar = Command::new("tar");
    tar.args(["--create", "--exclude=node_modules", "--file"]).arg(payload);
    run(tar.arg("-C").arg(out).arg("bin").arg("-C").arg(checkout).args(SOURCES));
}

fn run(command: &mut Command) {
    let program = command.get_program().display().to_string();
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    assert!(status.success(), "{program} ended with {status}");
}
