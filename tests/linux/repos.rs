//! Git repositories in a spec.

use ramet_protocol::api::Snapshot;
use serde_json::json;

use crate::support::build::{Built, SpecFile};
use crate::support::own_home;
use crate::support::server::Server;

#[test]
fn a_branch_is_looked_up_once_in_a_while_and_a_warm_create_needs_no_server() {
    let git = Server::start();
    let config = format!("gitBase = {:?}\n", git.url(""));
    let home = own_home(&format!("{config}revisionCacheSeconds = 3600"));
    let base = home.boot(&[]).snapshot();
    let spec = |rev: &str| {
        let repo = json!({ "repo": "team/app", "rev": rev, "path": "/app", "owner": "12:34" });
        SpecFile::json(&home, &json!({ "snapshotId": base, "repos": [repo] }))
    };
    let outcome = |built: Built| format!("{} {}", built.layers(), built.vm.sh("cat /app/version"));

    let first = git.commit("team/app", "version", "one");
    let original = spec("main").create(&["--recreate"]).vm;
    assert_eq!(original.sh("stat -c %u:%g /app /app/version /app/.git/HEAD | uniq"), "12:34");
    git.commit("team/app", "version", "two");
    let requests = git.requests();
    assert_eq!(outcome(spec("main").create(&[])), "cached one");
    assert_eq!(git.requests(), requests);

    home.ramet(&["shutdown"]).ok();
    home.configure(&config);
    assert_eq!(outcome(spec("main").create(&[])), "building two");
    assert!(outcome(spec(&first).create(&[])).ends_with(" one"));
    spec("no-such-branch").attempt(&[]).fails(1, "no-such-branch");
    git.set_down(true);
    assert_eq!(outcome(spec("main").create(&[])), "cached two");
    git.set_down(false);

    // With no layer left, a rebuild still gets the commit that was recorded.
    original.go_through(&["delete"]);
    let listed: Vec<Snapshot> = home.json(&["snapshot", "list", "--layers"]);
    let cached: Vec<_> = listed.iter().filter(|snapshot| snapshot.is_layer).collect();
    assert!(cached.len() >= 2);
    for layer in cached {
        home.ramet(&["snapshot", "delete", layer.id.as_str()]).ok();
    }
    assert_eq!(original.sh("cat /app/version"), "one");
}
