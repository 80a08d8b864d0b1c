use std::os::unix::fs::FileExt;

use ramet_protocol::fetch::ImageConfig;
use tempfile::TempDir;

use super::*;
use crate::ports::tests::daemon;

/// Stores an image as the fetcher would hand it over. `digit` makes its id and its content.
pub async fn add(daemon: &Daemon, name: &str, digit: char, origin: ImageOrigin) -> ImageRecord {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(16 << 20).unwrap();
    file.as_file().write_all_at(&[digit as u8], 8 << 20).unwrap();
    let config = ImageConfig {
        env: [("PATH".into(), "/opt".into())].into(),
        user: Some("app".into()),
        entrypoint: vec!["serve".into()],
        ..ImageConfig::default()
    };
    let image = fetch::Image {
        id: format!("sha256:{}", digit.to_string().repeat(64)),
        digest: None,
        names: Vec::new(),
        path: file.path().into(),
        extents: vec![0..4096, (8 << 20)..(9 << 20)],
        config,
    };
    keep(daemon, image, vec![name.into()], origin, &Progress::unwatched()).await.unwrap().remove(0)
}

fn files(home: &TempDir, directory: &str) -> usize {
    fs::read_dir(home.path().join(directory)).unwrap().count()
}

#[tokio::test]
async fn names_share_a_file_which_goes_with_the_last_and_stays_for_its_vms() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    let image = add(&daemon, "a:latest", '1', ImageOrigin::Pulled).await;
    add(&daemon, "b:latest", '1', ImageOrigin::Pulled).await;
    assert_eq!((files(&home, "images"), files(&home, "scratch")), (1, 0));
    let in_a_vm = store::link(&daemon.home, &image.id).unwrap().unwrap();

    delete(daemon.clone(), "docker.io/library/a".into()).await.unwrap();
    assert_eq!(files(&home, "images"), 1);
    delete(daemon.clone(), "b".into()).await.unwrap();
    assert_eq!(files(&home, "images"), 0);
    assert_eq!(fs::read(in_a_vm.path()).unwrap()[8 << 20], b'1');
    assert_eq!(delete(daemon, "b".into()).await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn a_replaced_image_and_what_a_crash_left_are_removed() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    add(&daemon, "a:latest", '1', ImageOrigin::Pulled).await;
    fs::write(daemon.home.images().join("f".repeat(64)), "").unwrap();
    let newer = add(&daemon, "a:latest", '2', ImageOrigin::Pulled).await;
    assert_eq!(files(&home, "images"), 1);
    assert_eq!(find(&daemon, "a:latest").unwrap(), Some(newer));
}

#[tokio::test]
async fn only_an_unused_image_that_can_be_fetched_again_is_evicted() {
    let home = tempfile::tempdir().unwrap();
    let daemon = daemon(&home);
    add(&daemon, "imported:1", '1', ImageOrigin::Imported).await;
    add(&daemon, "same-as-imported:1", '1', ImageOrigin::Pulled).await;
    let used = add(&daemon, "used:1", '2', ImageOrigin::Pulled).await;
    add(&daemon, "unused:1", '3', ImageOrigin::Pulled).await;
    let _in_a_vm = store::link(&daemon.home, &used.id).unwrap();
    assert!(evict_one(&daemon).await.unwrap());
    assert!(!evict_one(&daemon).await.unwrap());
    assert_eq!((find(&daemon, "unused:1").unwrap(), files(&home, "images")), (None, 2));
}
