//! Which layers a spec has, and what their keys cover.

use ramet_protocol::fetch::Revision;
use ramet_protocol::size::{GIB, Size};
use ramet_spec::Base;
use serde_json::json;

use super::*;

#[test]
fn the_manuals_examples_have_their_layers_in_order() {
    let [whole, nested] = examples()[..] else { panic!("the manual has two examples") };
    let setup = ["setup npm ci", "setup npm run build", "services"];
    assert_eq!(
        titles(&plan(whole)),
        [&["runtimes", "packages", "users", "repositories", "files"], &setup[..]].concat()
    );
    assert_eq!(titles(&plan(nested)), ["files", "packages"]);
}

#[test]
fn a_change_rebuilds_the_first_layer_that_sees_it_and_those_after() {
    let text = examples()[0];
    let before = keys(&plan(text));
    for (old, new, kept) in [
        ("cpus = 2", "discriminator = 'b'", 0),
        ("\"jq\"", "\"jq=1.7\"", 1),
        ("sudo = true", "", 2),
        ("\"main\"", "\"next\"", 3),
        ("\"600\"", "\"640\"", 4),
        ("redis://", "rediss://", 4),
        ("production", "test", 5),
        ("run build", "run bundle", 6),
        ("server.js", "main.js", 7),
        ("\"jq\", \"redis-server\"", "\"redis-server\", \"jq\", \"jq\"", 8),
        ("GIT_TOKEN", "OTHER_TOKEN", 8),
        ("\"/etc/shop.conf\"", "\"../../etc//shop.conf\"", 8),
        ("cpus = 2", "name = 'a'\nsecrets = ['B']\nlabels.c = 'd'", 8),
    ] {
        assert!(text.contains(old), "{old}");
        let after = keys(&plan(text.replace(old, new)));
        let same: Vec<_> = before.iter().zip(&after).map(|(before, after)| before == after).collect();
        assert_eq!(same, (0..8).map(|layer| layer < kept).collect::<Vec<_>>(), "{new}");
    }
}

#[test]
fn a_key_follows_the_commit_that_a_branch_is_at() {
    let at = |commit: &str| {
        let mut plan = plan("repos = [{ repo = 'a/b', path = '/b' }]");
        let checkout = plan.layers[0].checkouts().next().unwrap();
        assert_eq!(checkout.url, "https://git.example/a/b");
        checkout.resolved = Some(Revision { commit: commit.into(), branch: Some("main".into()) });
        keys(&plan)
    };
    assert_eq!(at("1"), at("1"));
    assert_ne!(at("1"), at("2"));
}

#[test]
fn a_password_is_in_no_key_and_no_stored_plan() {
    let with = |user: &str| {
        let docker = json!({"registry": "r", "username": "u", "password": "hunter"});
        let repo = json!({"repo": format!("https://{user}git.example/a@b"), "path": "/b"});
        plan(json!({"repos": [repo], "dockerCredentials": docker}))
    };
    let mut plan = with("me:hunter%402@");
    assert_eq!(keys(&plan), keys(&with("")));
    assert!(!format!("{plan:?}{}", json!(plan)).contains("hunter"));
    let checkout = plan.layers[0].checkouts().next().unwrap();
    assert_eq!(checkout.url, "https://git.example/a@b");
    assert_eq!(checkout.given.as_ref().unwrap().password, "hunter@2");
}

#[test]
fn a_password_that_cannot_be_taken_out_is_refused_unquoted() {
    let with = |url| try_plan(json!({"repos": [{"repo": url, "path": "/b"}]}).to_string());
    for url in ["https://me:hunter/2@git.example/a", "ssh://me:hunter@git.example/a"] {
        assert!(!with(url).unwrap_err().message.contains("hunter"));
    }
    for url in ["http://[::1]:80/a", "ssh://git@git.example:22/a", "git@git.example:a/b", "file:///a:b"] {
        assert!(with(url).is_ok(), "{url}");
    }
}

#[test]
fn a_stored_plan_is_read_back_whole() {
    let plan = plan(format!(
        "idleTimeoutSeconds = 'never'\nnetwork.deny = [':25']\npublish = [{{ port = 1 }}]\n{}",
        examples()[0]
    ));
    assert_eq!(serde_json::from_value::<Plan>(json!(plan)).unwrap(), plan);
}

#[test]
fn an_outer_spec_wins_and_leaves_the_inner_layers_alone() {
    let inner =
        json!({"cpus": 2, "memory": "1G", "env": {"A": "1", "B": "1"}, "workdir": "/a", "setup": ["x"]});
    let outer = plan(json!({"spec": inner, "cpus": 4, "env": {"B": "2"}, "workdir": "b", "setup": ["y"]}));
    assert_eq!((outer.cpus, outer.memory), (Some(4), Some(Size(GIB))));
    assert_eq!(keys(&outer)[..1], keys(&plan(inner)));
    let last = execs(&outer).pop().unwrap();
    assert_eq!(json!([last.env, last.workdir]), json!([{"A": "1", "B": "2"}, "/a/b"]));
    assert_eq!((&last.env, &last.workdir), (&outer.env, &outer.workdir));
}

#[test]
fn only_a_request_that_builds_nothing_gets_the_callers_default_image() {
    let bare = plan(json!({"cpus": 2, "env": {"A": "b"}, "user": "c"}));
    assert_eq!((bare.base, bare.layers), (Base::Image("default".into()), Vec::new()));
    for spec in [json!({"spec": {}}), json!({"apt": ["a"]})] {
        assert_eq!(plan(spec).base, Base::Image("debian".into()));
    }
}

#[test]
fn a_file_has_its_bytes_mode_and_owner() {
    let file = json!({"content": "AP8K\n/w", "encoding": "base64", "mode": "0640", "owner": "a:b"});
    let plan = plan(json!({"files": {"/a b/-%$'": file}}));
    let path = "/a b/-%$'".into();
    let bytes = vec![0, 255, 10, 255];
    assert_eq!(
        plan.layers[0].steps,
        [Step::Write { path, bytes, mode: Some(0o640), owner: Some("a:b".into()) }]
    );
}
