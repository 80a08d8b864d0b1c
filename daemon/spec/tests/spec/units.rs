//! Services as unit files.

use serde_json::{Value, json};

use super::*;

#[track_caller]
fn assert_has_lines(text: &str, lines: &[&str]) {
    let found: Vec<_> = text.lines().filter(|line| lines.contains(line)).collect();
    assert_eq!(found, lines, "{text}");
}

fn service(mut fields: Value) -> Value {
    let object = fields.as_object_mut().unwrap();
    object.entry("name").or_insert(json!("a"));
    object.entry("exec").or_insert(json!(["true"]));
    fields
}

#[test]
fn a_users_text_stays_text() {
    let text = "-a \"b\" 'c' $D %h \\\n[Unit]\t";
    let plan = plan(
        json!({"services": [service(json!({"exec": [text], "env": {"E": text}, "workdir": "/%h \\"}))]}),
    );
    let lines = [
        r"WorkingDirectory=/%%h \/",
        r#"Environment="E=-a \"b\" 'c' $D %%h \\\n[Unit]\x09""#,
        r#"ExecStart=/bin/bash -ec -- "-a \"b\" 'c' $$D %%h \\\n[Unit]\x09""#,
    ];
    assert_has_lines(file(&plan, "/etc/systemd/system/a.service"), &lines);
}

#[test]
fn a_service_starts_from_the_specs_user_directory_and_environment() {
    let plan = plan(examples()[0]);
    let lines = [
        "After=migrate.service",
        "Requires=migrate.service",
        "Type=exec",
        "User=app",
        "WorkingDirectory=/srv/shop",
        "Environment=\"NODE_ENV=production\"",
        "Environment=\"PORT=3000\"",
        "Restart=on-failure",
        "WantedBy=multi-user.target",
    ];
    assert_has_lines(file(&plan, "web.service"), &lines);
    assert_has_lines(file(&plan, "migrate.service"), &["Type=oneshot", "RemainAfterExit=true"]);
}

#[test]
fn a_patch_has_only_what_it_names() {
    let plan =
        plan(json!({"user": "b", "systemd": {"patchedServices": [service(json!({"exec": ["c", "d"]}))]}}));
    let settings: Vec<_> = file(&plan, "/a.service.d/").lines().filter(|line| line.contains('=')).collect();
    assert_eq!(
        settings,
        ["ExecStart=", r#"ExecStartPre=/bin/bash -ec -- "c""#, r#"ExecStart=/bin/bash -ec -- "d""#]
    );
}

#[test]
fn services_are_started_after_those_that_they_name() {
    let services = [
        json!({"name": "a", "after": ["c.service", "network.target"]}),
        json!({"name": "b", "enable": false}),
        json!({"name": "c", "mode": "oneshot"}),
    ];
    let plan = plan(json!({"services": services.map(service)}));
    let command = json!(execs(&plan)[0].command);
    let lists = ["b.service c.service a.service", "c.service a.service", "b.service", "a.service"];
    assert_eq!(command.as_array().unwrap()[4..], lists);
}

#[test]
fn what_systemd_would_ignore_or_misread_is_refused() {
    for (fields, cause) in [
        (json!({"name": "../a"}), "cannot name a service"),
        (json!({"name": "a.timer"}), "another type"),
        (json!({"after": ["b\nUser=c"]}), "cannot name a service"),
        (json!({"after": ["a"]}), "circle"),
        (json!({"group": "b c"}), "cannot name a user or group"),
        (json!({"workdir": "/b\nc"}), "control character"),
        (json!({"env": {"b.c": ""}}), "no variable named \"b.c\""),
        (json!({"exec": []}), "the service \"a\": exec needs a command"),
        (json!({"mode": "oneshot", "readyPort": 1}), "readyPort"),
        (json!({"deleteAfterSuccess": true}), "deleteAfterSuccess"),
    ] {
        assert_refused(json!({"services": [service(fields)]}), cause);
    }
    assert_refused(json!({"services": [service(json!({})), service(json!({"name": "a.service"}))]}), "twice");
}
