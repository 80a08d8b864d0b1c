use std::process::Command;

use ramet_tests::{Home, Job, host};

use super::monitoring;

#[test]
fn over_tls_the_cli_and_curl_work_once_they_trust_the_certificate() {
    let home = Home::configured("tls = true\nemulate = true\nlogFormat = 'json'");
    let webhook = monitoring::add_webhook(&home);
    let vm = home.boot(&[]);
    let status = home.status();
    let certificate = home.path().join("tls/certificate.pem");
    let remote = |url: &str| {
        let mut command = home.command("ramet");
        command.env("RAMET_URL", url).env("RAMET_API_KEY", &status.api_key).env_remove("RAMET_CA_FILE");
        command
    };
    Job::run(remote(&status.url).arg("status")).fails(1, "RAMET_CA_FILE");
    Job::run(remote(&status.url.replace("https:", "http:")).arg("status")).fails(1, "did not answer");

    let bytes = host::random_bytes(2_000_000);
    let mut cat = remote(&status.url);
    cat.env("RAMET_CA_FILE", &certificate).args(["vm", "exec", vm.id(), "-i", "--", "cat"]);
    assert!(Job::start(&mut cat).feed(bytes.clone()).finish().stdout == bytes);

    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--cacert"]).arg(certificate).arg(format!("{}/healthz", status.url));
    assert_eq!(Job::run(&mut curl).ok(), r#"{"ok":true}"#);

    monitoring::check(&home, &vm, &webhook);
}
