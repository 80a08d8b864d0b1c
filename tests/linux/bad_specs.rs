//! Specs that are refused before anything is built.

use serde_json::json;

use crate::support::build::SpecFile;
use crate::support::{assert_no_vm_named, home};

#[test]
fn a_mistake_in_a_spec_file_is_named_with_its_line() {
    let cases = [
        ("spec.toml", "image = \"default\"\n\npakages = [\"git\"]\n", "pakages", 3),
        ("spec.toml", "image = \"default\"\r\ncpus = \"two\"\r\n", "cpus", 2),
        ("spec.toml", "image = \"default\"\n[[services]]\nname = \"a\"\nexce = [\"b\"]\n", "exce", 4),
        ("spec.toml", "image = \"default\"\nmemory = \"2 parsecs\"\n", "memory", 2),
        ("spec.toml", "image = \"default\"\nsetup = [\"unclosed]\n", "spec.toml", 2),
        ("spec.json", "\u{feff}{\n\"image\": \"default\",\n\"userz\": []\n}", "userz", 3),
        ("spec.json", "{\n\"image\": \"default\",\n\"apt\": \"git\"\n}", "apt", 3),
    ];
    for (name, content, cause, line) in cases {
        let refused = SpecFile::named(home(), name, content).attempt(&["--name", "mistaken"]);
        refused.fails(1, cause);
        let places = [format!("{name}:{line}"), format!("line {line}")];
        assert!(places.iter().any(|place| refused.stderr.contains(place)), "{}", refused.stderr);
    }
    assert_no_vm_named(home(), "mistaken");
}

#[test]
fn a_file_that_is_no_spec_is_refused() {
    home().ramet(&["vm", "create", "--spec", "/no/such/spec.toml"]).fails(1, "/no/such/spec.toml");
    home().ramet(&["vm", "create", "--spec", "/dev/zero"]).fails(1, "/dev/zero");
    SpecFile::named(home(), "spec.toml", "\u{7f}ELF\0\0").attempt(&[]).fails(1, "spec.toml");
}

#[test]
fn the_api_names_what_is_wrong_with_a_spec() {
    let cases = [
        (json!({ "userz": [] }), "userz"),
        (json!({ "apt": ["git; reboot"] }), "git; reboot"),
        (json!({ "files": { "/a": { "content": "%", "encoding": "base64" } } }), "base64"),
        (json!({ "users": [{ "name": "a b" }] }), "a b"),
        (json!({ "services": [{ "name": "../a", "exec": ["true"] }] }), "../a"),
    ];
    for (mut spec, cause) in cases {
        spec["image"] = "default".into();
        let (status, reply) = home().api("POST", "/v1/vms", json!({ "spec": spec }));
        assert!(status == 400 && reply["message"].as_str().unwrap().contains(cause), "{status} {reply}");
    }
}
