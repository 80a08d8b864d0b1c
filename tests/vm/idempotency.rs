//! A request with an `Idempotency-Key` takes effect once, however often it is sent.

use ramet_tests::{Home, host, id_of, ids_of, wait_until};
use serde_json::{Value, json};

fn keyed(home: &Home, key: &str, route: &str, body: &Value) -> Value {
    let (status, reply) = home.api_with("POST", route, &[("Idempotency-Key", key)], body.clone());
    assert_eq!(status, 200, "{route}: {reply}");
    reply
}

#[test]
fn a_repeated_request_gets_its_first_reply_even_from_the_next_daemon() {
    let home = Home::fresh().without_seal_checks();
    let create = json!({"memory": "128M", "disk": "64M"});
    home.status();
    let at_once =
        [(); 3].map(|()| home.send("POST", "/v1/vms", &[("Idempotency-Key", "/v1/vms")], &create).unwrap());
    let replies = at_once.map(|pending| pending.reply().unwrap());
    assert!(replies.iter().all(|reply| reply.0 == 200 && *reply == replies[0]), "{replies:?}");
    let vm = id_of(&replies[0].1);

    let requests = [
        ("/v1/vms".to_owned(), create),
        (format!("/v1/vms/{vm}/exec-await"), json!({"command": "echo ran | tee -a /run/runs"})),
        (format!("/v1/vms/{vm}/fork"), json!({"count": 2})),
        (format!("/v1/vms/{vm}/snapshot"), json!({})),
    ];
    let send_all = || requests.each_ref().map(|(route, body)| keyed(&home, route, route, body));
    let first = send_all();
    assert_eq!(send_all(), first);
    host::kill(home.daemon_pid());
    assert_eq!(send_all(), first);
    assert_eq!(home.sh(&vm, "cat /run/runs"), "ran");
    assert_eq!((home.list().len(), home.get("/v1/vms/snapshots")["totalCount"].as_u64()), (3, Some(1)));

    let (status, failure) = home.api_with("POST", "/v1/vms", &[("Idempotency-Key", "/v1/vms")], json!({}));
    assert_eq!((status, failure["code"].as_str()), (409, Some("KEY_CONFLICT")), "{failure}");
    ids_of(&first[2]["forks"]).iter().for_each(|fork| home.delete(fork));

    // Now the daemon dies before it can reply.
    let cut_short = |key: &str, (route, body): &(String, Value), has_begun: &dyn Fn() -> bool| {
        let pending = home.send("POST", route, &[("Idempotency-Key", key)], body).unwrap();
        wait_until("the request is under way", has_begun);
        host::kill(home.daemon_pid());
        drop(pending);
    };
    cut_short("fork", &requests[2], &|| host::vmms_under(home.path()).len() > 1);
    let forks = ids_of(&keyed(&home, "fork", &requests[2].0, &requests[2].1)["forks"]);
    assert_eq!(ids_of(&home.get("/v1/vms")["vms"]), [vec![vm.clone()], forks.clone()].concat());
    for fork in &forks {
        assert_eq!(home.sh(fork, "cat /run/runs"), "ran");
        home.delete(fork);
    }

    home.sh(&vm, "mkfifo /run/go");
    let command = (requests[1].0.clone(), json!({"command": "echo again >>/run/runs; cat /run/go"}));
    cut_short("exec", &command, &|| home.sh(&vm, "cat /run/runs").contains("again"));
    home.sh(&vm, "echo finished >/run/go");
    assert_eq!(keyed(&home, "exec", &command.0, &command.1)["stdout"], "finished\n");
    assert_eq!(home.sh(&vm, "cat /run/runs"), "ran\nagain");
    home.assert_no_orphans();
    home.delete(&vm);
}
