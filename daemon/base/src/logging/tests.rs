use std::io::{Read, Seek};
use std::sync::Arc;

use serde_json::{Value, json};

use super::*;

fn logged_under(filter: &str, format: Format, work: impl FnOnce()) -> String {
    let output = Arc::new(tempfile::tempfile().unwrap());
    let lines = Lines { format, output: output.clone() };
    let log = tracing_subscriber::registry().with(parse_filter(filter).unwrap()).with(lines);
    tracing::subscriber::with_default(log, work);
    let mut text = String::new();
    (&*output).rewind().unwrap();
    (&*output).read_to_string(&mut text).unwrap();
    text
}

fn line(format: Format, kind: &str, text: &str) -> String {
    let fields = json!({"id": 1, "time": "", "kind": kind, "subject": "vm-000000000001", "message": text,
                        "name": text, "actor": "guest", "durationMs": 5});
    logged_under("info", format, || event(&serde_json::from_value(fields).unwrap()))
}

fn parsed(line: &str) -> Value {
    serde_json::from_str(line).unwrap()
}

#[test]
fn an_event_is_one_line_whatever_its_guest_says() {
    let hostile = "a\"}\n{\"b\r\u{85}\u{2028}\x1b\u{202e}";
    let safe = r#"a"}\n{"b\r\u{85}\u{2028}\u{1b}\u{202e}"#;
    let text = line(Format::Text, "crashed", hostile);
    let time = text.split(' ').nth(1).unwrap();
    humantime::parse_rfc3339(time).unwrap();
    assert_eq!(text, format!("ramet: {time} event: [guest] vm-000000000001 crashed: {safe}\n"));
    let object = parsed(&line(Format::Json, "crashed", hostile));
    assert_eq!(
        object,
        json!({"time": object["time"], "level": "error", "message": format!("vm-000000000001 crashed: {safe}"),
               "vm": "vm-000000000001", "kind": "crashed", "actor": "guest", "name": safe, "durationMs": 5})
    );
}

#[test]
fn progress_and_the_text_of_commands_stay_out() {
    assert_eq!(line(Format::Json, "progress", "half"), "");
    let started = parsed(&line(Format::Json, "commandStarted", "curl -u me:pass"));
    assert_eq!(started["message"], "vm-000000000001 commandStarted");
}

#[test]
fn a_starting_command_shows_notices_as_text_and_no_events() {
    for format in [Format::Text, Format::Json] {
        assert_eq!(as_notice(&line(format, "started", "")), None);
        let notice = as_notice(&logged_under("info", format, || tracing::warn!("mind \"this\""))).unwrap();
        assert!(notice.starts_with("ramet: ") && notice.ends_with(" mind \"this\"\n"), "{notice}");
    }
}

#[test]
fn the_filter_chooses_by_level_and_crate_and_leaves_libraries_out() {
    let messages = |filter| {
        let lines = logged_under(filter, Format::Json, || {
            tracing::warn!(target: "ramet_engine", "a");
            tracing::debug!(target: "ramet_engine", "b");
            tracing::debug!(target: "ramet_server", "c");
            tracing::warn!(target: "object_store", "d");
        });
        lines.lines().map(|line| parsed(line)["message"].as_str().unwrap().to_owned()).collect::<String>()
    };
    assert_eq!(messages("info"), "a");
    assert_eq!(messages("DEBUG"), "abc");
    assert_eq!(messages("error, ramet_server = debug"), "c");
    assert_eq!(messages("object_store=warn"), "ad");
    assert!(parse_filter("verbose").unwrap_err().message.contains("\"verbose\" is no level"));
}

#[test]
fn a_line_has_the_fields_of_its_request() {
    let text = logged_under("debug", Format::Text, || {
        tracing::debug_span!("request", request = 7, route = "/v1/vms").in_scope(|| tracing::warn!("late"));
    });
    assert!(text.ends_with(" late request=7 route=\"/v1/vms\"\n"), "{text}");
}
