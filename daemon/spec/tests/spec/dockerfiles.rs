//! The Dockerfiles of `baseImage`.

use ramet_spec::Base;
use serde_json::{Value, json};

use super::*;

fn spec(dockerfile: &str) -> Value {
    json!({"baseImage": {"dockerfileContent": dockerfile}})
}

#[test]
fn each_run_is_a_layer_that_sees_what_came_before_it() {
    let plan = plan(spec(
        "# a\r\nFROM debian:trixie-slim AS b\r\nARG V=1\nrun one \\\n# c\n two\n\
         ENV PATH=/v${V}:$PATH A=\"b \\\"$V\" C='$V'\nENV D e f\nUSER g\nWORKDIR h\nRUN [\"i\", \"j k\"]",
    ));
    assert_eq!(plan.base, Base::Image("debian".into()));
    assert_eq!(titles(&plan), ["RUN one  two", "RUN [\"i\", \"j k\"]"]);
    let [first, _, last] = execs(&plan)[..] else { panic!("{plan:?}") };
    assert_eq!(json!([first.env, first.user, first.workdir]), json!([{"V": "1"}, null, "/"]));
    assert_eq!(json!([last.command, last.user, last.workdir]), json!([["i", "j k"], "g", "/h"]));
    assert!(plan.env["PATH"].starts_with("/v1:/usr/local/sbin:"));
    assert_eq!(["A", "C", "D"].map(|name| &plan.env[name]), ["b \"1", "$V", "e f"]);
    assert_eq!((plan.env.get("V"), plan.user.as_deref()), (None, Some("g")));
}

#[test]
fn a_here_document_reaches_the_shell_as_it_was_written() {
    for (run, command) in [
        ("<<'END'\n# a\n\nFROM $b \\\nEND", json!(["/bin/sh", "-c", "# a\n\nFROM $b \\\n"])),
        ("<<END\n#!/bin/bash -e\na\nEND", json!(["/bin/bash", "-e", "-c", "#!/bin/bash -e\na\n"])),
        ("cat <<END >a\nb\nEND", json!(["/bin/sh", "-c", "cat <<END >a\nb\nEND\n"])),
    ] {
        let plan = plan(spec(&format!("FROM node:22\n\nRUN {run}")));
        assert_eq!((&plan.base, json!(execs(&plan)[0].command)), (&Base::Image("node:22".into()), command));
    }
}

#[test]
fn the_rest_of_the_language_is_refused_with_its_line() {
    for (dockerfile, cause) in [
        ("FROM a\nRUN b \\\nc\nCOPY . .", "line 4: COPY is not supported"),
        ("FROM a\nFROM b", "line 2: a second FROM"),
        ("FROM a\nRUN --mount=type=cache b", "RUN --mount is not supported"),
        ("FROM a\nENV PATH=/b:$PATH", "$PATH is not set"),
        ("FROM a\nENV A=${B:-c}", "no modifier"),
        ("FROM a\nRUN <<END\nb", "no line END"),
        ("RUN a", "FROM must come first"),
        ("", "no FROM"),
    ] {
        assert_refused(spec(dockerfile), cause);
    }
}
