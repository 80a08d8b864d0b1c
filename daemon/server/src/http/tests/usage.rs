use std::os::unix::fs::MetadataExt;

use super::*;

#[tokio::test]
async fn a_layer_is_unique_until_another_folder_links_it() {
    let api = Api::new();
    let [parent, fork] = ["parent", "fork"].map(|name| api.add_stopped_vm(name));
    let layer = |vm: &VmRecord, name: &str| api.daemon.home.vm_paths(&vm.folder).dir.join(name);
    let write = |name: &str, bytes: usize| {
        fs::write(layer(&parent, name), vec![1; bytes]).unwrap();
        fs::metadata(layer(&parent, name)).unwrap().blocks() * 512
    };
    let shared = write("shared.layer", 64 << 10);
    let own = write("own.layer", 8 << 10);
    fs::hard_link(layer(&parent, "shared.layer"), layer(&fork, "shared.layer")).unwrap();
    fs::hard_link(layer(&parent, "own.layer"), api.daemon.home.pool().join("own.layer")).unwrap();

    let route = format!("/v1/usage?id={}&id=snap-000000000000&id={}", parent.id, fork.id);
    let usage = json!([
        {"id": parent.id, "storedBytes": shared + own, "uniqueBytes": own, "residentBytes": null},
        {"id": fork.id, "storedBytes": shared, "uniqueBytes": 0, "residentBytes": null},
    ]);
    assert_eq!(api.call("GET", &route, "").await, (200, json!({"usage": usage})));
}

#[tokio::test]
async fn usage_takes_a_limited_number_of_ids_and_no_names() {
    let api = Api::new();
    api.refuses("GET", "/v1/usage?id=../vms", "", "BAD_REQUEST", "../vms").await;
    let many = format!("/v1/usage?{}", "id=vm-000000000000&".repeat(101));
    api.refuses("GET", &many, "", "BAD_REQUEST", "at most 100").await;
}
