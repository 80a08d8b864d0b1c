//! All that comes before a builder: keys, settings and recipes. No fetcher is installed here, so a
//! test that passes has run none.

use ramet_base::clock::unix_millis;
use ramet_base::config::Config;
use ramet_protocol::api::{ImageOrigin, Update, VmId};
use ramet_protocol::fetch::{ImageConfig, Revision};
use ramet_spec::Defaults;
use ramet_store::VmRecord;
use ramet_store::images::Details;
use serde_json::{Value, json};

use super::*;
use crate::tests::open_core;
use crate::verbs::materialize;

const URL: &str = "https://git.test/app";

/// With a snapshot `base`, and a commit for [`URL`] that was found this long ago.
fn daemon_with_base(home: &tempfile::TempDir, age_seconds: u64) -> Arc<Core> {
    let core = open_core(home, Config::default());
    let vm = VmRecord::new(VmId::from_random([1; 6]), None, Settings::default());
    let base = SnapshotRecord {
        name: "base".parse().ok(),
        ..SnapshotRecord::new(SnapshotId::from_random([1; 6]), &vm)
    };
    core.database.begin_snapshot(&base).unwrap();
    core.database.finish_snapshot(&base.id).unwrap();
    record(&core, 'a', age_seconds);
    core
}

fn record(core: &Core, digit: char, age_seconds: u64) {
    let revision = Revision { commit: digit.to_string().repeat(40), branch: Some("main".into()) };
    core.database.record_revision(URL, "", &revision, unix_millis() / 1000 - age_seconds).unwrap();
}

fn add_image(core: &Core, name: &str) {
    let config = ImageConfig {
        env: [("PATH".into(), "/opt".into())].into(),
        user: Some("app".into()),
        entrypoint: vec!["serve".into()],
        ..ImageConfig::default()
    };
    let image = ImageRecord {
        name: name.into(),
        id: format!("sha256:{}", "1".repeat(64)),
        details: Details { origin: ImageOrigin::Imported, digest: None, config },
        size_bytes: 16 << 20,
        created_at: ramet_base::clock::now(),
    };
    std::fs::write(core.home.images().join("1".repeat(64)), "").unwrap();
    core.database.put_images(&[image]).unwrap();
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

async fn prepare(core: &Arc<Core>, recipe: Recipe) -> Build {
    materialize::build(core, recipe, &Progress::unwatched()).await.unwrap()
}

#[tokio::test]
async fn a_key_covers_the_commit_and_the_policy_but_not_what_is_one_vms_own() {
    let home = tempfile::tempdir().unwrap();
    let core = daemon_with_base(&home, 0);
    let key = async |options| prepare(&core, with_repo(options)).await.stack.key().unwrap().to_owned();
    let plain = key(json!({})).await;
    let own = json!({"name": "a", "env": {"A": "b"}, "secrets": ["S"], "labels": {"a": "b"}, "idleTimeoutSeconds": 5});
    assert_eq!(key(own).await, plain);
    assert_ne!(key(json!({"network": {"egress": "none"}})).await, plain);
    record(&core, 'b', 0);
    assert_ne!(key(json!({})).await, plain);
}

#[tokio::test]
async fn a_recipe_keeps_its_commit_when_the_branch_moves_and_holds_no_password() {
    let home = tempfile::tempdir().unwrap();
    let core = daemon_with_base(&home, 0);
    core.database.store_secret("TOKEN", "hunter2").await.unwrap();
    let repos = json!([{"repo": "https://me:hunter2@git.test/app", "path": "/a"}, {"repo": URL, "path": "/b", "secret": "TOKEN"}]);
    let spec = json!({"snapshotId": "base", "recreate": true, "secrets": ["TOKEN"], "repos": repos});
    let first = prepare(&core, recipe(spec)).await;
    assert!(!first.recipe.as_ref().unwrap().contains("hunter2"));
    record(&core, 'b', 0);
    let again = prepare(&core, Recipe::read(first.recipe.as_deref()).unwrap()).await;
    assert_eq!(again.stack.key(), first.stack.key());
}

#[tokio::test]
async fn a_stale_lookup_that_fails_gives_the_recorded_commit_and_a_notice() {
    let home = tempfile::tempdir().unwrap();
    let core = daemon_with_base(&home, 100_000);
    let (progress, mut updates) = Progress::watched();
    materialize::build(&core, with_repo(json!({})), &progress).await.unwrap();
    assert!(
        matches!(updates.try_recv(), Ok(Update::Notice { message }) if message.ends_with("aaaaaaaaaaaa"))
    );
    assert!(materialize::build(&core, with_repo(json!({"skipCache": true})), &progress).await.is_err());
}

#[tokio::test]
async fn an_images_settings_lie_under_the_requests() {
    let home = tempfile::tempdir().unwrap();
    let core = open_core(&home, Config::default());
    add_image(&core, "app:latest");
    let plain = prepare(&core, recipe(json!({"image": "app", "env": {"A": "b"}}))).await.settings;
    assert_eq!(
        json!([plain.env, plain.user, plain.memory_bytes]),
        json!([{"A": "b", "PATH": "/opt"}, "app", 2u64 << 30])
    );
    assert_eq!(plain.entrypoint.unwrap().exec.user.as_deref(), Some("app"));
    let other =
        prepare(&core, recipe(json!({"image": "app", "user": "root", "entrypoint": false}))).await.settings;
    assert_eq!((other.user.as_deref(), other.entrypoint), (Some("root"), None));
}

#[tokio::test]
async fn a_shutdown_cancels_a_wait_for_anothers_layer() {
    let home = tempfile::tempdir().unwrap();
    let core = open_core(&home, Config::default());
    let progress = Progress::unwatched();
    let key = "layer".to_owned();
    let _first = core.locks.builds.claim(&key, &progress, None).await.unwrap();
    let (second, _) =
        tokio::join!(core.locks.builds.claim(&key, &progress, None), async { core.gate.closing.set(true) });
    assert_eq!(second.err().map(|error| error.code), Some(Code::ShuttingDown));
}
