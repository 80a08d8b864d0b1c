//! Specs, from their text to their steps.

mod dockerfiles;
mod freestyle;
mod layers;
mod reading;
mod sizes;
mod units;

use ramet_protocol::agent::Exec;
use ramet_spec::{Defaults, Error, Plan, Step};

fn try_plan(text: impl AsRef<[u8]>) -> Result<Plan, Error> {
    let defaults = Defaults { image: "default", git_base: "https://git.example" };
    ramet_spec::plan(&ramet_spec::parse(text.as_ref(), "spec")?, &defaults)
}

fn plan(text: impl ToString) -> Plan {
    try_plan(text.to_string()).unwrap()
}

#[track_caller]
fn assert_refused(text: impl ToString, cause: &str) {
    let message = try_plan(text.to_string()).expect_err(cause).message;
    assert!(message.contains(cause) && !message.contains('\n'), "{message:?} lacks {cause:?}");
}

/// The specs in the manual.
fn examples() -> Vec<&'static str> {
    let blocks = include_str!("../../../../docs/guides/specs.md").split("```toml\n").skip(1);
    blocks.map(|block| block.split_once("```").unwrap().0).collect()
}

fn titles(plan: &Plan) -> Vec<&str> {
    plan.layers.iter().map(|layer| layer.title.as_str()).collect()
}

fn keys(plan: &Plan) -> Vec<String> {
    let chain = plan.layers.iter().scan(String::new(), |key, layer| {
        *key = layer.key(key);
        Some(key.clone())
    });
    chain.collect()
}

fn steps(plan: &Plan) -> impl Iterator<Item = &Step> {
    plan.layers.iter().flat_map(|layer| &layer.steps)
}

fn execs(plan: &Plan) -> Vec<&Exec> {
    steps(plan).filter_map(|step| if let Step::Run { exec, .. } = step { Some(exec) } else { None }).collect()
}

/// The text of the first file whose path has `part` in it.
fn file<'a>(plan: &'a Plan, part: &str) -> &'a str {
    let bytes = steps(plan).find_map(|step| match step {
        Step::Write { path, bytes, .. } if path.contains(part) => Some(bytes),
        _ => None,
    });
    str::from_utf8(bytes.expect(part)).unwrap()
}
