use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ramet_base::home::Home;
use ramet_base::progress::Progress;
use ramet_base::shutdown::Closing;
use ramet_protocol::api::{Code, ImageOrigin};
use ramet_protocol::fetch::{self, ImageConfig};
use ramet_store::Database;
use ramet_store::images::ImageRecord;
use tempfile::TempDir;

use crate::catalog::Images;
use crate::fetcher::Fetcher;

fn open(directory: &TempDir) -> Images {
    let home = Home::at(directory.path()).unwrap();
    home.create_layout().unwrap();
    let database = Arc::new(Database::open(home.path()).unwrap());
    let fetcher = Fetcher::new(Arc::default(), home.clone(), Closing::default());
    Images::new(home, database, Arc::default(), fetcher, Closing::default())
}

/// Stores an image as the fetcher would hand it over. `digit` makes its id and its content.
async fn add(images: &Images, name: &str, digit: char, origin: ImageOrigin) -> ImageRecord {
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
    images.keep(image, vec![name.into()], origin, &Progress::unwatched()).await.unwrap().remove(0)
}

fn files(home: &TempDir, directory: &str) -> usize {
    fs::read_dir(home.path().join(directory)).unwrap().count()
}

#[tokio::test]
async fn names_share_a_file_which_goes_with_the_last_and_stays_for_its_vms() {
    let home = tempfile::tempdir().unwrap();
    let images = open(&home);
    let image = add(&images, "a:latest", '1', ImageOrigin::Pulled).await;
    add(&images, "b:latest", '1', ImageOrigin::Pulled).await;
    assert_eq!((files(&home, "images"), files(&home, "scratch")), (1, 0));
    let in_a_vm = images.files().link(&image.id).unwrap().unwrap();

    images.delete("docker.io/library/a".into()).await.unwrap();
    assert_eq!(files(&home, "images"), 1);
    images.delete("b".into()).await.unwrap();
    assert_eq!(files(&home, "images"), 0);
    assert_eq!(fs::read(in_a_vm.path()).unwrap()[8 << 20], b'1');
    assert_eq!(images.delete("b".into()).await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn a_replaced_image_and_what_a_crash_left_are_removed() {
    let home = tempfile::tempdir().unwrap();
    let images = open(&home);
    add(&images, "a:latest", '1', ImageOrigin::Pulled).await;
    fs::write(home.path().join("images").join("f".repeat(64)), "").unwrap();
    let newer = add(&images, "a:latest", '2', ImageOrigin::Pulled).await;
    assert_eq!(files(&home, "images"), 1);
    assert_eq!(images.find("a:latest").unwrap(), Some(newer));
}

#[tokio::test]
async fn only_an_unused_image_that_can_be_fetched_again_is_evicted() {
    let home = tempfile::tempdir().unwrap();
    let images = open(&home);
    add(&images, "imported:1", '1', ImageOrigin::Imported).await;
    add(&images, "same-as-imported:1", '1', ImageOrigin::Pulled).await;
    let used = add(&images, "used:1", '2', ImageOrigin::Pulled).await;
    add(&images, "unused:1", '3', ImageOrigin::Pulled).await;
    let _in_a_vm = images.files().link(&used.id).unwrap();
    assert!(images.evict_one().await.unwrap());
    assert!(!images.evict_one().await.unwrap());
    assert_eq!((images.find("unused:1").unwrap(), files(&home, "images")), (None, 2));
}
