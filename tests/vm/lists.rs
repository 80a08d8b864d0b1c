//! Labels, filters and paging.

use ramet_protocol::api::Vm;
use ramet_tests::{Home, id_of, ids_of};
use serde_json::{Value, json};

/// Follows the cursor to the end. `between` runs after the first page.
fn pages(home: &Home, route: &str, field: &str, between: impl FnOnce()) -> Vec<Vec<String>> {
    let mut page = home.get(route);
    let mut pages = Vec::new();
    between();
    loop {
        pages.push(ids_of(&page[field]));
        let Some(cursor) = page["nextCursor"].as_str() else { return pages };
        page = home.get(&format!("{route}&cursor={cursor}"));
    }
}

#[test]
fn lists_are_filtered_by_label_and_state_and_their_pages_miss_nothing() {
    let home = Home::fresh().without_seal_checks();
    let odd = "a b&c=d'%é";
    let a = home.make(json!({"memory": "128M", "disk": "64M", "labels": {"team": "red", "note": odd}}));
    let forks = ids_of(&home.call("POST", &format!("/v1/vms/{a}/fork"), json!({"count": 4}))["forks"]);
    let [a, b, c, d, e] = [&a, &forks[0], &forks[1], &forks[2], &forks[3]].map(String::as_str);
    home.ramet(&["vm", "set", b, "--label", "team=blue"]).ok();
    home.ramet(&["vm", "set", c, "--unlabel", "note"]).ok();
    home.apply(c, "suspend");
    home.apply(d, "kill");

    let list = |filter: &[&str]| {
        let vms: Vec<Vm> = home.json(&[&["vm", "list"], filter].concat());
        Vec::from_iter(vms.iter().map(|vm| vm.id.to_string()))
    };
    assert_eq!(list(&["--label", "team=red"]), [a, c, d, e]);
    assert_eq!(list(&["--label", "team=red", "--label", &format!("note={odd}")]), [a, d, e]);
    assert_eq!(list(&["--label", "team=red", "--state", "running"]), [a, e]);
    assert_eq!([list(&["--state", "suspended"]), list(&["--state", "stopped"])], [[c], [d]]);
    assert_eq!(list(&["--label", "team=green"]), [""; 0]);
    let page = home.get("/v1/vms?limit=1");
    let counts =
        ["total", "running", "suspended", "stopped"].map(|kind| page[format!("{kind}Count")].clone());
    assert_eq!(counts, [5, 3, 1, 1]);

    assert_eq!(pages(&home, "/v1/vms?limit=3&label=team=red", "vms", || ()), [&[a, c, d][..], &[e]]);
    // The cursor's own VM goes, and so does one that has not been listed yet.
    let changing = pages(&home, "/v1/vms?limit=2", "vms", || [b, d].iter().for_each(|vm| home.delete(vm)));
    assert_eq!(changing.concat(), [a, b, c, e]);

    let snapshot =
        |labels| id_of(&home.call("POST", &format!("/v1/vms/{c}/snapshot"), json!({ "labels": labels })));
    let snapshots = [json!({}), json!({"team": "blue"}), json!({})].map(snapshot);
    assert_eq!(
        pages(&home, "/v1/vms/snapshots?limit=2", "snapshots", || ()),
        [&snapshots[..2], &snapshots[2..]]
    );
    assert_eq!(ids_of(&home.get("/v1/vms/snapshots?label=team=blue")["snapshots"]), snapshots[1..2]);

    for (query, cause) in
        [("limit=0", "limit"), ("cursor=x", "cursor"), ("state=odd", "odd"), ("colour=1", "colour")]
    {
        let (status, failure) = home.api("GET", &format!("/v1/vms?{query}"), Value::Null);
        assert!(
            status == 400 && failure["message"].to_string().contains(cause),
            "{query}: {status} {failure}"
        );
    }
    [a, e].iter().for_each(|vm| home.delete(vm));
}
