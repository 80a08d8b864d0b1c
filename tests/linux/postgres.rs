//! A database that its image starts, forked in the middle of its writes.

use ramet_tests::{Home, Vm, text, wait_until};
use serde_json::json;

use crate::support::image::{Image, Layer};
use crate::support::{fixture, home, own_home, patiently};

/// Moves money between accounts without end, and keeps a history, in one transaction each time.
const TRANSFER: &str = r"
    \set from random(1, 2000)
    \set to random(1, 2000)
    begin;
    update accounts set balance = balance - 1 where id = :from;
    update accounts set balance = balance + 1 where id = :to;
    insert into history values (:from, -1), (:to, 1);
    commit;";
const SCHEMA: &str = "
    create table accounts (id int primary key, balance int);
    insert into accounts select generate_series(1, 2000), 0;
    create table history (id int, amount int);
    create extension amcheck";
/// How many accounts differ from their history, and the sum of all.
const AUDIT: &str = "
    select count(*) filter (where balance <> coalesce(total, 0)), sum(balance)
    from accounts left join (select id, sum(amount) as total from history group by id) as sums using (id)";

/// Appends each next number to two files, which are level whenever it can be stopped.
const LEDGER: &str = r#"
    trap 'stopping=1' USR1; touch debits credits; n=$(wc -l <debits)
    until [ "$stopping" ]; do n=$((n + 1)); echo $n >>debits; sync debits; echo $n >>credits; sleep 0.05; done"#;

fn import(home: &Home, image: &Image, name: &str) {
    patiently(home.start(&["image", "import", text(&image.oci_archive()), "--name", name])).ok();
}

#[track_caller]
fn sql(vm: &Vm, query: &str) -> String {
    vm.attempt("exec", &["--", "psql", "--no-align", "--tuples-only", "--command", query]).ok()
}

#[track_caller]
fn await_transfers(vm: &Vm) -> u32 {
    let count = || sql(vm, "select count(*) from history").parse::<u32>().unwrap();
    let before = count();
    wait_until("transfers go on", || count() > before + 20);
    before
}

#[test]
#[ignore = "needs a file system with PostgreSQL"]
fn postgresql_forked_in_the_middle_of_writes_is_consistent_in_both() {
    let home = own_home("");
    let env = ["PATH=/usr/lib/postgresql/17/bin:/usr/bin", "PGDATA=/var/lib/postgresql/data", "PGHOST=/tmp"];
    let config = json!({ "Cmd": ["postgres"], "User": "postgres", "Env": env, "StopSignal": "SIGINT" });
    let script = Layer::new().file("transfer.sql", 0o644, TRANSFER);
    import(&home, &Image::new().plain(&fixture("postgres")).layer(script).configured(config), "postgres");
    let parent = home.create(&["--image", "postgres", "--memory", "256M", "--disk", "1G"]);
    // This runs as the server's user, so after a crash it must not get the pid in the server's lock file.
    let await_server = |vm: &Vm| vm.sh("until pg_isready --quiet; do sleep 1; done");
    await_server(&parent);
    sql(&parent, SCHEMA);
    parent.sh(
        "pgbench --no-vacuum --client 2 --time 3600 --max-tries 9 --file /transfer.sql >/dev/null 2>&1 &",
    );
    await_transfers(&parent);

    let child = parent.fork();
    sql(&child, "create table only_in_the_child ()");
    assert_eq!(sql(&parent, "select to_regclass('only_in_the_child')"), "");
    for vm in [&parent, &child] {
        await_transfers(vm);
        assert_eq!(sql(vm, AUDIT), "0|0");
        // After a power cut, all that was committed comes from the disk alone.
        let committed = await_transfers(vm);
        vm.go_through(&["kill", "start"]);
        await_server(vm);
        assert_eq!(sql(vm, AUDIT), "0|0");
        assert_eq!(sql(vm, &format!("select count(*) > {committed} from history")), "t");
        vm.sh("pg_amcheck --heapallindexed --schema public");
        vm.go_through(&["suspend"]);
    }
}

#[test]
fn a_ledger_forked_in_the_middle_of_writes_is_consistent_in_both() {
    let config = json!({ "Cmd": ["sh", "-c", LEDGER], "User": "app", "WorkingDir": "/home/app", "StopSignal": "SIGUSR1" });
    import(home(), &Image::new().layer(Layer::base()).configured(config), "ledger");
    let parent = home().boot(&["--image", "ledger"]);
    let await_writes =
        "touch credits; n=$(wc -l <credits); until [ $(wc -l <credits) -gt $((n + 3)) ]; do sleep 0.2; done";
    parent.sh(await_writes);
    let child = parent.fork();
    for vm in [&parent, &child] {
        vm.sh(await_writes);
        vm.go_through(&["stop", "start"]);
        vm.sh(await_writes);
        assert_eq!(vm.sh("awk '$0 != FNR' debits credits"), "");
        vm.go_through(&["kill"]);
    }
}
