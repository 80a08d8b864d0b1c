//! Moving a snapshot between two emulated hosts whose CPUs differ.

use std::fs;

use ramet_tests::{Home, Job, host, text};

/// Another family than the usual one, with no BMI2, no protection keys and fewer address bits.
/// On QEMU 7.2, a host with XSAVE does not boot without XSAVEOPT.
const OLDER_CPU: &str = "Opteron_G5,svm=on,npt=on,xsaveopt=on,phys-bits=38";

#[test]
#[ignore = "starts two emulated hosts"]
fn only_a_vm_at_a_baseline_resumes_on_an_older_cpu() {
    let newer = Home::fresh();
    let older = Home::fresh();
    let scratch = host::scratch();
    let _newer_daemon = super::serve(&newer);
    let [v2, v3, native] = ["x86-64-v2", "x86-64-v3", "host"].map(|baseline| {
        let vm = newer.boot(&["--cpu-baseline", baseline]);
        let path = scratch.path().join(baseline);
        let count = vm.start_counter();
        // Not AVX2, which a guest of QEMU 7.2 turns off with XSAVE.
        assert_eq!(vm.sh("cat /proc/cpuinfo").contains(" bmi2"), baseline != "x86-64-v2", "{baseline}");
        vm.go_through(&["suspend", "start"]);
        newer.ramet(&["snapshot", "export", &vm.snapshot(), text(&path)]).ok();
        (path, count)
    });
    newer.ramet(&["shutdown"]).ok();

    let mut daemon =
        Job::start(older.command("ramet").args(["serve", "--emulate"]).env("RAMET_EMULATOR_CPU", OLDER_CPU));
    assert!(daemon.line().contains("http://"));
    // The refusal reaches a client that is still sending.
    let mut altered = fs::read(&v2.0).unwrap();
    altered[20] ^= 1;
    older.start(&["snapshot", "import", "-"]).feed(altered).finish().fails_at_last(1, "altered");
    let import = |path| older.ramet(&["snapshot", "import", text(path)]).ok();
    older.ramet(&["vm", "create", "--snapshot", &import(&native.0)]).fails(1, "which this CPU lacks");
    older.ramet(&["vm", "create", "--snapshot", &import(&v3.0)]).fails(1, "its CPU baseline x86-64-v3 needs");
    let moved = older.create(&["--snapshot", &import(&v2.0)]);
    assert_eq!(moved.count(), v2.1.plus(1));
    moved.check_clock();
    assert_eq!(moved.fork().count(), v2.1.plus(2));
    drop(moved);
    older.ramet(&["shutdown"]).ok();
}
