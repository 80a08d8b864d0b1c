//! The fuzz target `spec`: the text of a spec, through to the steps that build it.

use ramet_fuzz_kit::{Target, join, split};
use serde_json::json;

use crate::{Defaults, Plan, Result, Step, parse, plan};

pub const TARGET: Target = Target { name: "spec", run, seeds };

const DEFAULTS: Defaults = Defaults { image: "default", git_base: "https://git.example" };

/// One part is a spec. Of two, the second is a Dockerfile, which then needs no quoting.
fn run(input: &[u8]) -> bool {
    let text = match split(input)[..] {
        [_, dockerfile] => json!({"baseImage": {"dockerfileContent": String::from_utf8_lossy(dockerfile)}})
            .to_string()
            .into(),
        _ => input.to_vec(),
    };
    match read(&text) {
        Ok(plan) => {
            check(&plan);
            true
        }
        Err(error) => {
            assert!(!error.message.is_empty() && !error.message.contains('\n'), "{error:?} is not one line");
            false
        }
    }
}

fn read(text: &[u8]) -> Result<Plan> {
    plan(&parse(text, "spec")?, &DEFAULTS)
}

fn check(plan: &Plan) {
    // A VM is recreated from its stored plan, and must find the same cached build steps.
    let stored: Plan = serde_json::from_str(&json!(plan).to_string()).unwrap();
    assert_eq!(json!(stored), json!(plan));
    for (layer, stored) in plan.layers.iter().zip(&stored.layers) {
        assert_eq!(layer.key(""), stored.key(""));
        assert!(!layer.title.contains(char::is_control), "{:?} is not one line", layer.title);
    }
    for step in plan.layers.iter().flat_map(|layer| &layer.steps) {
        let path = match step {
            Step::Write { path, .. } => path,
            Step::Checkout(checkout) => &checkout.path,
            Step::Run { .. } => continue,
        };
        let is_plain =
            path.starts_with('/') && !path.contains('\0') && !path.split('/').any(|name| name == "..");
        assert!(is_plain, "{path:?} is not a plain, absolute path");
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let service = json!({
        "name": "web", "mode": "service", "exec": ["serve \"$A\" 100%"], "env": {"A": "b c"}, "user": "app",
        "group": "app", "workdir": "/srv", "after": ["db"], "requires": ["db"], "onFailure": ["page"],
        "wantedBy": ["multi-user.target"], "enable": true, "timeoutSec": 9, "watchdogSec": 9, "readySignal": true,
    });
    let json = [
        json!({"services": [service], "setup": ["a", {"run": "b", "user": "c:d", "workdir": "/e", "timeoutSeconds": 9}]}),
        json!({
            "groups": [{"name": "g", "gid": 7, "system": true}],
            "users": [{"name": "u", "uid": 1001, "gecos": "U", "groups": ["g"], "home": "/h", "shell": "/bin/sh"}],
            "files": {"/a/../b": {"content": "YQ==", "encoding": "base64", "executable": true, "owner": "u:g"}},
            "repos": [{"repo": "https://u:p%40@git.example/a.git", "path": "/a", "rev": "v1", "owner": "u"}],
        }),
        json!({"template": {
            "vcpuCount": 2, "memSizeGb": 0.5, "rootfsSizeGb": 16, "ports": [{"port": 443, "targetPort": 3000}],
            "aptDeps": ["jq"], "additionalFiles": {"/a": {"content": "b"}}, "idleTimeoutSeconds": null,
            "git": {"config": {"user": {"name": "a", "email": "a@b.test"}}, "repos": [{"repo": "c/d", "path": "/d"}]},
            "systemd": {"services": [{"name": "e", "mode": "oneshot", "exec": ["f"]}]},
        }}),
        json!({
            "snapshotId": "base", "name": "a", "labels": {"b": "c"}, "secrets": ["D"], "publish": [{"port": 80}],
            "persistence": {"type": "sticky", "priority": 5}, "spec": {"with": ["python"], "discriminator": "e"},
        }),
    ];
    let dockerfiles = [
        "# a\nFROM debian:trixie AS b\nARG V=1\nRUN one \\\n two\nENV A=\"b \\\"$V\" C='$V' D=${V}\nENV E f g\n\
         USER h\nWORKDIR /i\nRUN [\"j\", \"k l\"]",
        "FROM node:22\nRUN <<'END'\n#!/bin/bash -e\na\nEND\nRUN cat <<END >b\nc\nEND",
    ];
    let manual = include_str!("../../../docs/guides/specs.md").split("```toml\n").skip(1);
    let mut seeds: Vec<Vec<u8>> = manual.map(|block| block.split_once("```").unwrap().0.into()).collect();
    seeds.extend(json.map(|spec| spec.to_string().into()));
    seeds.extend(dockerfiles.map(|dockerfile| join(&["", dockerfile])));
    seeds
        .push("\u{feff}idleTimeoutSeconds = 'never'\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect());
    seeds
}

#[test]
fn known_inputs_pass_and_each_seed_is_accepted() {
    assert_eq!(TARGET.replay(), 1.0);
}
