//! What earlier releases have stored still opens. See `tests/releases/README.md`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use ramet_tests::{Home, Job, Vm, host, saved_state, source, text};
use serde_json::{Value, json};

fn releases() -> Vec<PathBuf> {
    let all = fs::read_dir(source("tests/releases")).unwrap().map(|entry| entry.unwrap().path());
    let releases: Vec<_> = all.filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases
}

/// The first place at which `new` does not say what `old` did. It may have more fields.
fn difference(old: &Value, new: &Value) -> Option<String> {
    let within = |place: String, old, new| Some(format!("/{place}{}", difference(old, new)?));
    match (old, new) {
        (Value::Object(old), Value::Object(_)) => {
            old.iter().find_map(|(name, old)| within(name.clone(), old, &new[name]))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            (0..old.len()).find_map(|index| within(index.to_string(), &old[index], &new[index]))
        }
        _ => (old != new).then(|| format!(" was {old}, and is {new}")),
    }
}

/// `said` is where `write.sh` has left its notes.
fn check_records(home: &Home, said: &Path) {
    for line in fs::read_to_string(said.join("answers.jsonl")).unwrap().lines() {
        let (question, old): (String, Value) = serde_json::from_str(line).unwrap();
        let new = home.json(&Vec::from_iter(question.split(' ')));
        assert_eq!(difference(&old, &new), None, "{question}");
    }
    // A token that is not known gets 401.
    let token = format!("Bearer {}", fs::read_to_string(said.join("token")).unwrap().trim());
    assert_eq!(home.api_with("GET", "/v1/vms", &[("Authorization", &token)], Value::Null).0, 403);
}

#[test]
fn the_database_and_the_manifests_of_each_release_read_as_they_did() {
    for release in releases() {
        let home = Home::fresh();
        let mut copy = Command::new("cp");
        Job::run(copy.args(["-rT", "--no-preserve=mode"]).arg(release.join("home")).arg(home.path())).ok();
        for line in fs::read_to_string(release.join("layers")).unwrap().lines() {
            let (length, path) = line.split_once(' ').unwrap();
            File::create(home.path().join(path)).unwrap().set_len(length.parse().unwrap()).unwrap();
        }
        check_records(&home, &release);
        assert!(home.ramet(&["snapshot", "inspect", "kept"]).ok().contains("kept"));
    }
}

#[test]
#[ignore = "needs each release to be built"]
fn the_guests_that_each_release_has_saved_go_on() {
    const REPORT: &str = "echo $(cat /run/notes /root/notes /proc/$(cat /run/pid)/comm)";
    for release in releases() {
        let programs = source("target/releases").join(release.file_name().unwrap());
        assert!(programs.exists(), "{} is not built; run make releases", programs.display());
        let home = Home::fresh();
        let said = host::scratch();
        // Of the tests' usual settings, a release refuses those that came after it.
        std::fs::write(home.path().join("config.toml"), "storageBudget = \"100%\"").unwrap();
        let mut write = home.command(source("tests/releases/write.sh"));
        Job::run(write.arg(said.path()).env("PATH", format!("{}:/usr/bin:/bin", text(&programs)))).ok();

        check_records(&home, said.path());
        let [sleeper, stopped] = [0, 1].map(|index| Vm::new(&home, home.list().remove(index).id.to_string()));
        // As that release saved it on an Intel host.
        saved_state::change_vcpus(&sleeper.folder(), |vcpu| vcpu.set_msr(0x345, 0x2000));
        assert_eq!(sleeper.sh(REPORT), "first second first second sleep");
        assert_eq!(sleeper.sh("echo $GREETING/$STORED"), "hello, \"world\"/a value");
        assert_eq!(sleeper.fork().sh(REPORT), "first second first second sleep");
        stopped.go_through(&["start"]);
        assert_eq!(stopped.sh("cat /root/notes"), "first\nfork");

        let checkpoint = home.json::<Value>(&["vm", "checkpoints", "sleeper"])[0]["id"].clone();
        let imported = Home::fresh();
        imported.ramet(&["snapshot", "import", text(&said.path().join("kept.ramet"))]).ok();
        for (home, snapshot) in [(&home, "kept"), (&home, checkpoint.as_str().unwrap()), (&imported, "kept")]
        {
            home.ramet(&["snapshot", "verify", snapshot]).ok();
            assert_eq!(home.create(&["--snapshot", snapshot]).sh(REPORT), "first first sleep");
        }
    }
}

#[test]
fn only_a_new_field_is_no_difference() {
    let old = json!([{"a": 1, "b": [2]}]);
    assert_eq!(difference(&old, &json!([{"a": 1, "b": [2], "c": 3}])), None);
    assert_eq!(difference(&old, &json!([{"b": [2]}])).unwrap(), "/0/a was 1, and is null");
    assert_eq!(difference(&old, &json!([{"a": 1, "b": []}])).unwrap(), "/0/b was [2], and is []");
}
