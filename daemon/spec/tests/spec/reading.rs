//! Files as people save them, and their mistakes.

use serde_json::json;

use super::*;

#[test]
fn line_ends_byte_order_marks_and_sizes_read_the_same() {
    let text = examples()[0];
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect();
    let forms: [Vec<u8>; 6] = [
        text.replace('\n', "\r\n").into(),
        format!("\u{feff}{text}").into(),
        text.replace("2G", "2GiB").into(),
        text.replace("2G", "2gb").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for form in forms {
        assert_eq!(try_plan(form), Ok(plan(text)));
    }
}

#[test]
fn a_spec_means_the_same_once_it_is_sent_as_json() {
    for text in examples().into_iter().chain(["idleTimeoutSeconds = 'never'", "setup = [{ run = 'a' }]"]) {
        let spec = ramet_spec::parse(text.as_bytes(), "a.toml").unwrap();
        assert_eq!(plan(serde_json::to_string(&spec).unwrap()), plan(text));
    }
    assert_eq!(plan("idleTimeoutSeconds = 'never'").idle_timeout_seconds, Some(None));
    assert_eq!(plan("env.idleTimeoutSeconds = 'never'").env["idleTimeoutSeconds"], "never");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, message) in [
        ("cpus = 1\n\nmemroy = '1G'", "spec, line 3: unknown field `memroy`; did you mean `memory`?"),
        ("\r\ncpus = 'two'", "line 2: cpus: invalid type: string \"two\", expected a whole number"),
        ("apt = [\n'a',\n3]", "line 3: apt[1]: invalid type: integer `3`, expected text"),
        ("\nmemory = '2 gigs'", "line 2: memory: \"2 gigs\" is not a size"),
        ("with = ['ruby']", "line 1: with[0]: unknown variant `ruby`, expected `node` or `python`"),
        (
            "[[services]]\nname = 'a'\n[[services]]\nname = 'b'\nready_port = 1",
            "line 5: unknown field `ready_port` in services[1]; did you mean `readyPort`?",
        ),
        ("[[users]]\nname = 'a'\n[[users]]\nuid = 5", "line 3: users[1]: missing field `name`"),
        ("[[setup]]\nrun = 'a'\nusr = 'b'", "line 3: unknown field `usr` in setup[0]"),
        ("[spec.files.'/a.b']\ncontent = ''\nmode = 644", "line 3: spec.files./a.b.mode: invalid type"),
        ("cpus = 1\ncpus = 2", "line 2: not valid TOML: duplicate key"),
        ("{\"apt\": null,\n\"spec\": {\n\"colour\":\n1}}", "line 3: unknown field `colour` in spec"),
        ("{\"users\": [{\"name\": \"a\"},\n{\"name\": \"b\",\n\"uid\": -1\n}]}", "line 3: users[1].uid"),
        ("{\"users\": [\n{\"uid\": 5}\n]}", "line 2: users[0]: missing field `name`"),
        ("{\"cpus\": 1,\n\"cpus\": 2}", "line 2: not valid JSON: the field `cpus` is there twice"),
        ("{\"cpus\": 1,\n}", "line 2: not valid JSON: trailing comma"),
        ("cpus\u{a0}= 1", "that line has a no-break space"),
        (" \n", "spec: it is empty"),
    ] {
        assert_refused(text, message);
    }
    assert!(try_plan(b"\n# caf\xe9").unwrap_err().message.contains("line 2: it is not UTF-8"));
}

#[test]
fn what_cannot_be_built_is_refused_before_any_guest_runs() {
    let file = |file| json!({"files": {"/a": file}});
    for (spec, cause) in [
        (json!({"image": "a", "spec": {"snapshotId": "b"}}), "not from both \"b\" and \"a\""),
        (json!({"spec": {}, "template": {}}), "not on two"),
        (json!({"cpus": 1, "vcpuCount": 2}), "cpus and vcpuCount disagree"),
        (json!({"memSizeGb": -1}), "memSizeGb"),
        (json!({"apt": ["--purge"]}), "\"--purge\" is not a package"),
        (json!({"apt": ["systemd-"]}), "\"systemd-\" is not a package"),
        (json!({"apt": ["a b"]}), "\"a b\" is not a package"),
        (json!({"users": [{"name": "-r"}]}), "\"-r\" cannot name a user"),
        (json!({"users": [{"name": "a"}, {"name": "a"}]}), "twice"),
        (json!({"users": [{"name": "a", "gecos": "b\nc"}]}), "the user a: /etc/passwd cannot hold"),
        (json!({"files": {"a": {"content": ""}}}), "no workdir"),
        (json!({"files": {"/../a": {"content": ""}}}), "leaves the root"),
        (json!({"files": {"/a": {"content": ""}, "//a": {"content": ""}}}), "twice"),
        (file(json!({"content": "?", "encoding": "base64"})), "not base64"),
        (file(json!({"content": "", "encoding": "hex"})), "not \"hex\""),
        (file(json!({"content": "", "mode": "rw"})), "octal"),
        (json!({"repos": [{"repo": "a/b", "path": "/a", "rev": "--all"}]}), "not \"--all\""),
        (json!({"repos": [{"repo": "git.example/a/b", "path": "/a"}]}), "https://"),
        (json!({"env": {"A=B": ""}}), "\"A=B\""),
        (json!({"setup": ["a", " "]}), "setup[1]: the command is empty"),
        (json!({"setup": ["a\0"]}), "zero byte"),
        (json!({"setup": ["a".repeat(200_000)]}), "is over"),
        (json!({"setup": vec!["a"; 65]}), "64 layers"),
        (json!({"apt": vec!["a"; 1025]}), "1024 packages"),
        ((0..32).fold(json!({}), |spec, _| json!({"spec": spec})), "32 deep"),
    ] {
        assert_refused(spec, cause);
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_in_one_line() {
    let toml = examples()[0];
    let dockerfile = "FROM a\nENV A=\"b c\" D=${A}\nRUN <<-'E'\n\tx \\\nE\nWORKDIR $A";
    let json = json!({"baseImage": {"dockerfileContent": dockerfile}, "setup": [{"run": "é"}]}).to_string();
    for text in [toml, &json].map(str::as_bytes) {
        for at in 0..text.len() {
            for patch in [&b""[..], b"\"", b"\\n", b"/", b"$", "é".as_bytes()] {
                if let Err(error) = try_plan([&text[..at], patch, &text[at + 1..]].concat()) {
                    assert_eq!(error.message.lines().count(), 1, "{error}");
                }
            }
        }
    }
}
