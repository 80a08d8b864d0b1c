//! The examples in the docs, run as they are written.

use std::fs;
use std::process::Command;

use ramet_protocol::api::Snapshot;
use ramet_tests::{Home, Job, host, programs, source};

/// The code blocks of a page that are marked with `language`.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let page = fs::read_to_string(source(page)).unwrap();
    let fence = format!("```{language}\n");
    page.split(&fence).skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned()).collect()
}

/// The shell examples of a page.
fn examples(page: &str) -> Vec<String> {
    blocks(page, "sh")
}

#[test]
fn the_tutorial_prints_what_it_shows_and_leaves_nothing_behind() {
    let home = Home::fresh().without_seal_checks();
    let script = examples("docs/tutorial.md").concat();
    let output = Job::run(home.command("sh").args(["-ec", &script])).ok();

    // The page leaves out ids and the history, which differ in each run.
    let shown = blocks("docs/tutorial.md", "text").concat();
    let mut printed = output.lines();
    for line in shown.lines() {
        assert!(printed.any(|it| it == line), "{line:?} is missing or out of order: {output}");
    }
    let totals: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("total: ")).collect();
    assert_eq!(totals, ["5", "12", "112", "13", "15", "1015", "18"]);
    let events: Vec<_> = printed.filter_map(|row| row.split_whitespace().nth(2)).collect();
    for event in ["checkpointed", "crashed", "recovered"] {
        assert!(events.contains(&event), "the history lacks {event}: {output}");
    }

    assert!(home.list().is_empty());
    assert!(home.json::<Vec<Snapshot>>(&["snapshot", "list"]).is_empty());
}

#[test]
#[ignore = "slow"]
fn the_examples_of_use_md_work() {
    let home = Home::fresh().without_seal_checks();
    let script = examples("docs/guides/use.md").concat();
    let output = Job::run(home.command("sh").args(["-ec", &script])).ok();
    assert!(output.lines().any(|line| line == "one"), "the rollback did not bring the note back: {output}");
    assert!(output.lines().any(|line| line == "hello"), "the published port did not answer: {output}");
    for vm in home.list() {
        home.ramet(&["vm", "delete", vm.id.as_str()]).ok();
    }
}

#[test]
fn the_examples_of_api_md_and_life_md_work() {
    let home = Home::fresh().without_seal_checks();
    let script = [examples("docs/reference/api.md"), examples("docs/guides/life.md")].concat().concat();
    let output = Job::run(home.command("sh").args(["-ec", &script])).ok();
    assert!(output.contains(r#""stdout":"hello""#) && output.contains(r#""kind":"created""#), "{output}");
    assert!(home.get("/v1/vms/agent")["wakeAt"].is_string());
    ["api", "agent"].iter().for_each(|vm| home.delete(vm));
}

#[test]
#[ignore = "slow"]
fn the_examples_of_access_md_and_terminals_md_work() {
    let home = Home::fresh().without_seal_checks();
    let script = [examples("docs/guides/access.md"), examples("docs/guides/terminals.md")].concat().concat();
    let output = Job::run(home.command("sh").args(["-ec", &script])).ok();
    assert!(output.contains("\nnobody\n") && output.ends_with("compiling\ndone"), "{output}");
    ["work", "build"].iter().for_each(|vm| home.delete(vm));
}

#[test]
#[ignore = "slow"]
fn the_examples_of_durability_md_work() {
    let home = Home::fresh().without_seal_checks();
    let output =
        Job::run(home.command("sh").args(["-ec", &examples("docs/guides/durability.md").concat()])).ok();
    assert!(output.lines().any(|line| line == "draft") && output.ends_with("quick"), "{output}");
    home.list().iter().for_each(|vm| home.delete(vm.id.as_str()));
}

#[test]
fn curl_alone_boots_snapshots_restores_and_forks() {
    let scratch = host::scratch();
    let mut script = Command::new(source("docs/examples/fork-with-curl.sh"));
    let output = Job::run(script.arg(programs()).env("TMPDIR", scratch.path())).ok();
    let first_count = |name: &str| -> u32 {
        let line = output.lines().find_map(|line| line.strip_prefix(name)).expect(&output);
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    assert_eq!(first_count("booted:"), 1);
    assert!(first_count("restored:") > 3 && first_count("forked:") > first_count("restored:"), "{output}");
    assert_eq!((host::tree(scratch.path()), host::vmms_under(scratch.path())), Default::default());
}
