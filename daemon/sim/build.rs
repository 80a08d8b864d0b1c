//! Cargo passes these variables on to this package's tests, and to no others.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A boot imports the guest's parts before it reaches the hypervisor. With stand-ins, none need be built.
    println!("cargo::rustc-env=RAMET_GUEST_DIR={}/tests/guest", env!("CARGO_MANIFEST_DIR"));
    // An emulated host sets this for its daemon, which needs it to accept an outer process.
    println!("cargo::rustc-env=RAMET_HOST_ADDRESS=127.0.0.1");
}
