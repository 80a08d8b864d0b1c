//! All that comes before a builder: keys, settings and recipes. No fetcher is installed here, so a
//! test that passes has run none.

use ramet_protocol::api::{ImageOrigin, Update, VmId};
use ramet_protocol::fetch::Revision;
use ramet_spec::Defaults;
use serde_json::{Value, json};

use super::*;
use crate::database::{SnapshotRecord, VmRecord, unix_millis};
use crate::ports::tests::daemon;

const URL: &str = "https://git.test/app";

/// With a snapshot `base`, and a commit for [`URL`] that was found this long ago.
fn daemon_with_base(home: &tempfile::TempDir, age_seconds: u64) -> Arc<Daemon> {
    let daemon = daemon(home);
    let vm = VmRecord::new(VmId::from_random([1; 6]), None, Settings::default());
    let base = SnapshotRecord {
        name: "base".parse().ok(),
        ..SnapshotRecord::new(SnapshotId::from_random([1; 6]), &vm)
    };
    daemon.database.begin_snapshot(&base).unwrap();
    daemon.database.finish_snapshot(&base.id).unwrap();
    record(&daemon, 'a', age_seconds);
    daemon
}

fn record(daemon: &Daemon, digit: char, age_seconds: u64) {
    let revision = Revision { commit: digit.to_string().repeat(40), branch: Some("main".into()) };
    daemon.database.record_revision(URL, "", &revision, unix_millis() / 1000 - age_seconds).unwrap();
}

fn recipe(spec: Value) -> Recipe {
    let defaults = Defaults { image: "default", git_base: "https://git.test" };
    Recipe {
        plan: ramet_spec::plan(&serde_json::from_value(spec).unwrap(), &defaults).unwrap(),
        ..Recipe::default()
    }
}

/// A spec with one repository, under these options.
fn with_repo(mut options: Value) -> Recipe {
    options["spec"] = json!({"snapshotId": "base", "repos": [{"repo": URL, "path": "/app"}]});
    recipe(options)
}

async fn prepare(daemon: &Arc<Daemon>, recipe: Recipe) -> Build {
    Build::prepare(daemon, recipe, &Progress::unwatched()).await.unwrap()
}

#[tokio::test]
async fn a_key_covers_the_commit_and_the_policy_but_not_what_is_one_vms_own() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon_with_base(&home, 0);
    let key = async |options| prepare(&daemon, with_repo(options)).await.stack.key().unwrap().to_owned();
    let plain = key(json!({})).await;
    let own = json!({"name": "a", "env": {"A": "b"}, "secrets": ["S"], "labels": {"a": "b"}, "idleTimeoutSeconds": 5});
    assert_eq!(key(own).await, plain);
    assert_ne!(key(json!({"network": {"egress": "none"}})).await, plain);
    record(&daemon, 'b', 0);
    assert_ne!(key(json!({})).await, plain);
}

#[tokio::test]
async fn a_recipe_keeps_its_commit_when_the_branch_moves_and_holds_no_password() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon_with_base(&home, 0);
    secrets::set(&daemon, "TOKEN", "hunter2").await.unwrap();
    let repos = json!([{"repo": "https://me:hunter2@git.test/app", "path": "/a"}, {"repo": URL, "path": "/b", "secret": "TOKEN"}]);
    let spec = json!({"snapshotId": "base", "recreate": true, "secrets": ["TOKEN"], "repos": repos});
    let first = prepare(&daemon, recipe(spec)).await;
    assert!(!first.recipe.as_ref().unwrap().contains("hunter2"));
    record(&daemon, 'b', 0);
    let again = prepare(&daemon, Recipe::read(first.recipe.as_deref()).unwrap()).await;
    assert_eq!(again.stack.key(), first.stack.key());
}

#[tokio::test]
async fn a_stale_lookup_that_fails_gives_the_recorded_commit_and_a_notice() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon_with_base(&home, 100_000);
    let (progress, mut updates) = Progress::watched();
    Build::prepare(&daemon, with_repo(json!({})), &progress).await.unwrap();
    assert!(
        matches!(updates.try_recv(), Ok(Update::Notice { message }) if message.ends_with("aaaaaaaaaaaa"))
    );
    assert!(Build::prepare(&daemon, with_repo(json!({"skipCache": true})), &progress).await.is_err());
}

#[tokio::test]
async fn an_images_settings_lie_under_the_requests() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    crate::images::tests::add(&daemon, "app:latest", '1', ImageOrigin::Imported).await;
    let plain = prepare(&daemon, recipe(json!({"image": "app", "env": {"A": "b"}}))).await.settings;
    assert_eq!(
        json!([plain.env, plain.user, plain.memory_bytes]),
        json!([{"A": "b", "PATH": "/opt"}, "app", 2u64 << 30])
    );
    assert_eq!(plain.entrypoint.unwrap().exec.user.as_deref(), Some("app"));
    let other =
        prepare(&daemon, recipe(json!({"image": "app", "user": "root", "entrypoint": false}))).await.settings;
    assert_eq!((other.user.as_deref(), other.entrypoint), (Some("root"), None));
}

#[tokio::test]
async fn a_shutdown_cancels_a_wait_for_anothers_layer() {
    let home = tempfile::tempdir().unwrap();
    let (daemon, progress) = (daemon(&home), Progress::unwatched());
    let _first = progress.claim(&daemon, "layer", None).await.unwrap();
    let (second, _) =
        tokio::join!(progress.claim(&daemon, "layer", None), async { daemon.closing.send_replace(true) });
    assert_eq!(second.err().map(|error| error.code), Some(Code::ShuttingDown));
}
