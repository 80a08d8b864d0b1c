use ramet_protocol::api::Code;
use ramet_protocol::fetch::{ImageConfig, Job};
use serde_json::{Value, json};

use crate::Host;
use crate::fixtures::*;

fn layers() -> [Vec<u8>; 3] {
    let again = tar().file("a", "1").end();
    [again.clone(), tar().file("a", "2").file("b", "b".repeat(5000)).end(), again]
}

#[test]
fn every_kind_of_archive_gives_the_same_image() {
    let process = json!({
        "Env": ["PATH=/opt/bin", "A=b=c"], "User": "app:web", "WorkingDir": "/srv",
        "Entrypoint": ["run"], "Cmd": ["a b"], "StopSignal": "SIGINT",
    });
    let config = configuration(&layers(), process.clone());
    let mut blobs = Blobs::default();
    let image = blobs.image(&layers(), process);
    let mut index =
        blobs.index(&[("arm64", &json!({"digest": digest(b"absent"), "size": 1})), ("amd64", &image)]);
    index["annotations"] = json!({"org.opencontainers.image.ref.name": "app:1"});
    let layout = blobs.layout(&[index]).end();
    let members = layers().map(|layer| member(blobs.add(layer)["digest"].as_str().unwrap()));
    let manifest = json!([{"Config": member(&digest(&config)), "RepoTags": ["app:1"], "Layers": members}]);
    let new = blobs.layout(&[image]).file("manifest.json", manifest.to_string()).end();
    let old = saved(&config, &layers());

    let wanted = ImageConfig {
        env: [("PATH".into(), "/opt/bin".into()), ("A".into(), "b=c".into())].into(),
        user: Some("app:web".into()),
        workdir: Some("/srv".into()),
        entrypoint: vec!["run".into(), "a b".into()],
        stop_signal: Some(2),
    };
    let host = Host::new();
    for archive in [gzip(&old), zstd(&layout), old, new, layout] {
        let disk = host.image(host.import(archive));
        assert_eq!((&disk.image.id, &disk.image.config), (&digest(&config), &wanted));
        assert_eq!(disk.image.names, ["app:1"]);
        disk.has("srv", &["directory"]);
        assert_eq!((disk.read("a"), disk.read("b")), ("1".into(), "b".repeat(5000)));
    }
}

#[test]
fn systemd_is_not_an_entry_point() {
    let host = Host::new();
    let config =
        configuration(&[], json!({"Entrypoint": [""], "Cmd": ["/sbin/init"], "Env": null, "User": ""}));
    assert_eq!(host.image(host.import(saved(&config, &[]))).image.config, ImageConfig::default());
}

#[test]
fn a_change_to_any_blob_is_refused_for_its_digest() {
    let mut blobs = Blobs::default();
    let images = [blobs.image(&layers(), Value::Null)];
    let host = Host::new();
    for digest in blobs.0.keys() {
        let mut changed = blobs.clone();
        changed.0.get_mut(digest).unwrap()[20] ^= 1;
        host.refuses(host.import(changed.layout(&images).end()), Code::Damaged, "wrong digest");
    }
    let archive = saved(&configuration(&layers()[..1], Value::Null), &layers()[1..2]);
    host.refuses(host.import(archive), Code::Damaged, "layer 1: its content has a wrong digest");
}

#[test]
fn what_is_not_one_image_for_this_platform_is_refused() {
    let mut blobs = Blobs::default();
    let images = [blobs.image(&[], Value::Null), blobs.image(&layers(), Value::Null)];
    let whole = blobs.layout(&images[1..]).end();
    let cases = [
        (b"hello".to_vec(), "not a tar archive"),
        (Vec::new(), "not a `docker save` or OCI archive"),
        (layers()[0].clone(), "not a `docker save` or OCI archive"),
        (whole[..520].to_vec(), "cut short"),
        (blobs.layout(&images).end(), "holds 2 images"),
        (Blobs::default().layout(&images[1..]).end(), "lacks \"blobs/sha256/"),
        (blobs.layout(&[json!({"digest": "sha256:../x", "size": 1})]).end(), "not a SHA-256"),
        (saved(br#"{"architecture": "arm64", "rootfs": {}}"#, &[]), "it is for linux/arm64"),
        (saved(&configuration(&[], Value::Null), &layers()), "3 layers, but digests for 0"),
    ];
    let host = Host::new();
    for (archive, cause) in cases {
        host.refuses(host.import(archive), Code::FetchFailed, cause);
    }
    host.refuses(host.import(b"\xfd7zXZ\0...."), Code::UnsupportedOption, "xz is not supported");
    host.refuses(Job::Import { archive: host.path("") }, Code::FetchFailed, "is not a file");
}
