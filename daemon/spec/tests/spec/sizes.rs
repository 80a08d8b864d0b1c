//! Specs that are within the limit on their length, and would take far more memory than that.

use ramet_protocol::limits::MAX_SPEC_BYTES;
use serde_json::{Map, Value, json};

use super::*;

#[test]
fn a_file_of_too_many_small_values_is_refused_before_it_is_parsed() {
    let values = "at most 100000 values";
    assert_refused(format!("x=[{}]", "{a.b.c.d.e.f.g=1},".repeat(20_000)), values);
    assert_refused("[[a]]\n".repeat(60_000), values);
    assert_refused(format!(r#"{{"x":[{}1]}}"#, r#"{"a":{"b":1}},"#.repeat(40_000)), values);
    assert_refused(format!("cpus=1{}", "\n".repeat(1_000_000)), "words, signs and lines");
}

#[test]
fn a_file_that_is_mostly_one_string_is_read_whatever_that_holds() {
    let content = "{a.b=[1,2]}\n".repeat(MAX_SPEC_BYTES / 14);
    let toml = format!("[files.'/a']\ncontent = '''\n{content}'''");
    assert!(plan(toml) == plan(json!({"files": {"/a": {"content": content}}})));
}

#[test]
fn variables_are_not_copied_into_steps_without_bound() {
    let env: Map<_, _> = (0..10_000).map(|number| (format!("V{number}"), "".into())).collect();
    let line: String = env.keys().map(|name| format!(" {name}=")).collect();
    let dockerfile = format!("FROM a\nENV{line}\n{}", "RUN a\n".repeat(1000));
    let services: Vec<Value> = (0..1000).map(|n| json!({"name": format!("s{n}"), "exec": ["a"]})).collect();
    for spec in [
        json!({"baseImage": {"dockerfileContent": dockerfile}}),
        json!({"env": env, "setup": vec!["a"; 1000]}),
        json!({"env": {"A": "a".repeat(60_000)}, "services": services}),
    ] {
        assert_refused(spec, "its steps come to over");
    }
}

#[test]
fn a_here_document_is_refused_as_soon_as_it_is_too_long() {
    let dockerfile = format!("FROM a\nRUN <<E\n#!{}\nE", "sh ".repeat(50_000));
    assert_refused(json!({"baseImage": {"dockerfileContent": dockerfile}}), "line 2: its script is over");
}
