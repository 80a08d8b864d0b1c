//! Containers in a guest, and in its fork.

use std::fs;

use ramet_tests::web::get;
use ramet_tests::{Vm, text};
use serde_json::json;

use crate::support::image::{Image, Layer};
use crate::support::{busybox, fixture, home, own_home, patiently, small};

/// The page is in the container's memory, and differs at each of its starts.
const SERVE: &str = "mkdir /dev/shm/web; cat /proc/sys/kernel/random/uuid >/dev/shm/web/index.html
    exec httpd -f -p 80 -h /dev/shm/web";

/// What Docker asks of the kernel: a cgroup, namespaces, an overlay, and a veth on a bridge.
const CONTAINER: &str = r#"
    mkdir -p /c/lower/bin /c/lower/proc /c/lower/dev/shm /c/upper /c/work /c/root /sys/fs/cgroup/container
    cp -a /bin /c/lower
    mount -t overlay -o lowerdir=/c/lower,upperdir=/c/upper,workdir=/c/work overlay /c/root
    ip link add bridge0 type bridge; ip address add 172.17.0.1/16 dev bridge0; ip link set bridge0 up
    ip link add type veth; ip link set veth0 master bridge0 up
    unshare -fnpmiu chroot /c/root sh -c 'mount -t proc proc /proc; touch /made
        until ip link set veth1 up; do sleep 0.2; done; ip address add 172.17.0.2/16 dev veth1
        eval "$SERVE"' >/dev/null 2>&1 &
    until [ -e /c/upper/made ]; do sleep 0.2; done
    echo $! >/sys/fs/cgroup/container/cgroup.procs; ip link set veth1 netns $!
    nc -ll -p 8080 -e nc 172.17.0.2 80 >/dev/null 2>&1 &"#;

/// Returns the fork.
#[track_caller]
fn check_served_in_a_fork<'a>(parent: &Vm<'a>) -> Vm<'a> {
    parent.sh("until busybox wget -qO- http://127.0.0.1:8080/; do sleep 0.5; done");
    let page = get(parent.host_port(8080));
    assert_eq!(page.len(), 36, "{page}");
    let child = parent.fork();
    assert_eq!([get(child.host_port(8080)), get(parent.host_port(8080))], [page.as_str(); 2]);
    child
}

#[test]
#[ignore = "needs a file system with Docker"]
fn a_docker_container_with_a_published_port_is_still_running_in_a_fork() {
    let home = own_home("");
    let tools = Layer::new().file("usr/local/bin/busybox", 0o755, fs::read(busybox()).unwrap());
    let system = Image::new().plain(&fixture("docker")).layer(tools).configured(json!({}));
    patiently(home.start(&["image", "import", text(&system.oci_archive()), "--name", "docker"])).ok();
    let parent = home.create(&["--image", "docker", "--memory", "512M", "--disk", "2G", "--publish", "8080"]);
    let web = Image::new().layer(Layer::base()).configured(json!({ "Cmd": ["/bin/sh", "-c", SERVE] }));
    home.ramet(&["vm", "cp", text(&web.docker_archive("web:1")), &parent.path("/root/web.tar")]).ok();
    let script = "set -e; ramet-guest await-ready; docker load --input /root/web.tar
        docker run --detach --name web --memory 32m --publish 8080:80 web:1";
    patiently(parent.begin("exec", &[script])).ok();

    let child = check_served_in_a_fork(&parent);
    let state = "docker inspect --format '{{.State.Status}} {{.RestartCount}} {{.Driver}}' web";
    assert_eq!(child.sh(state), "running 0 overlay2");
    child.sh("docker kill web");
    assert_eq!(parent.sh(state), "running 0 overlay2");
}

#[test]
fn a_container_made_by_hand_is_still_running_in_a_fork() {
    let parent =
        home().create(&["--snapshot", small(), "--publish", "8080", "--env", &format!("SERVE={SERVE}")]);
    parent.sh(CONTAINER);
    check_served_in_a_fork(&parent);
}
