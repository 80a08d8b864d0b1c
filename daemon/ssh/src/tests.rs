//! The gateway over a pipe, with no VMM: logins, their limits, and their end.

use std::path::Path;
use std::process::Command;

use ramet_protocol::api::{AddSshKey, CreateToken, NewToken, SshKey, VmState};
use ramet_protocol::limits::MAX_SSH_REQUEST_BYTES;
use russh::client::{self, AuthResult, DisconnectReason};
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::keys::{HashAlg, PrivateKeyWithHashAlg, PublicKeyOrCertificate};
use russh::{ChannelMsg, MethodKind};
use tokio::io::{AsyncReadExt, duplex};

use super::*;
use ramet_access::{Access, Authenticator};
use ramet_base::host::Host;
use ramet_engine::Engine;
use ramet_machine::Kvm;
use ramet_store::{Attempt, Database, VmRecord, samples};

const API_KEY: &str = "the-key";

/// It has the stopped VMs `a` and `b`.
struct Gateway {
    services: Arc<Services>,
    database: Arc<Database>,
    config: Arc<Config>,
    home: tempfile::TempDir,
}

struct Client {
    handle: client::Handle<Listener>,
    farewell: oneshot::Receiver<String>,
}

struct Listener(Option<oneshot::Sender<String>>);

impl client::Handler for Listener {
    type Error = russh::Error;

    async fn check_server_key(&mut self, _: &PublicKeyOrCertificate) -> Result<bool, russh::Error> {
        Ok(true)
    }

    async fn disconnected(&mut self, reason: DisconnectReason<russh::Error>) -> Result<(), russh::Error> {
        if let (DisconnectReason::ReceivedDisconnect(told), Some(to)) = (reason, self.0.take()) {
            let _ = to.send(told.message);
        }
        Ok(())
    }
}

impl Gateway {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = Home::at(directory.path()).unwrap();
        home.create_layout().unwrap();
        let database = Arc::new(Database::open(home.path()).unwrap());
        for name in ["a", "b"] {
            let vms = [VmRecord { state: VmState::Stopped, ..samples::vm(name) }];
            database.add_vms(&vms).and_then(|()| database.finish_vms(&vms)).unwrap();
        }
        let access = Access::new(database.clone());
        let host = Arc::new(Host::default());
        let engine = Engine::new(ramet_engine::Services {
            hypervisor: Arc::new(Kvm::new(home.clone(), &host, &Default::default(), None)),
            home: home.clone(),
            config: Arc::default(),
            host: host.clone(),
            database: database.clone(),
            access: access.clone(),
        });
        let authenticator = Arc::new(Authenticator::new(database.clone(), API_KEY.into()));
        let services = Arc::new(Services { engine, access, authenticator, permits: Arc::default(), host });
        Self { services, database, config: configure(host_key::load(&home).unwrap()), home: directory }
    }

    async fn connect(&self) -> Client {
        let ((near, far), (told, farewell)) = (duplex(1 << 16), oneshot::channel());
        tokio::spawn(serve(self.services.clone(), self.config.clone(), far));
        let handle = client::connect_stream(Arc::default(), near, Listener(Some(told))).await.unwrap();
        Client { handle, farewell }
    }

    async fn enter(&self, name: &str) -> Client {
        let mut client = self.connect().await;
        assert!(client.handle.authenticate_none(name).await.unwrap().success());
        client
    }

    async fn enter_by_key(&self, name: &str, key: &PrivateKey, hash: Option<HashAlg>) -> Option<Client> {
        let mut client = self.connect().await;
        let key = PrivateKeyWithHashAlg::new(Arc::new(key.clone()), hash);
        client.handle.authenticate_publickey(name, key).await.unwrap().success().then_some(client)
    }

    /// For `ann` in `a`.
    async fn token(&self, expires_in_seconds: Option<u64>) -> NewToken {
        let asked =
            CreateToken { vms: vec!["a".into()], users: Some(vec!["ann".into()]), expires_in_seconds };
        self.services.access.create_token(&Attempt::fresh().unwrap(), asked).await.unwrap()
    }

    async fn add_key(&self, public_key: String, scope: AddSshKey) -> Result<SshKey> {
        add_key(&self.services.access, &Attempt::fresh().unwrap(), AddSshKey { public_key, ..scope }).await
    }
}

fn key(seed: u8) -> (PrivateKey, String) {
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&[seed; 32]));
    let line = key.public_key().to_openssh().unwrap();
    (key, line)
}

fn generated(directory: &Path, kind: &str, bits: &str) -> (PrivateKey, String) {
    let path = directory.join(format!("{kind}-{bits}"));
    let mut keygen = Command::new("ssh-keygen");
    assert!(
        keygen.args(["-q", "-N", "", "-t", kind, "-b", bits, "-f"]).arg(&path).status().unwrap().success()
    );
    let line = std::fs::read_to_string(path.with_extension("pub")).unwrap();
    (PrivateKey::from_openssh(std::fs::read(path).unwrap()).unwrap(), line)
}

fn offered(result: AuthResult) -> Vec<MethodKind> {
    match result {
        AuthResult::Failure { remaining_methods, .. } => remaining_methods.to_vec(),
        AuthResult::Success => panic!("it was let in"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_or_the_api_key_logs_in_from_the_name_or_as_the_password() {
    let gateway = Gateway::new();
    let token = gateway.token(None).await.token;
    for (place, secret) in [("a", &*token), ("a+ann", &token), ("b", API_KEY), ("b+bob", API_KEY)] {
        gateway.enter(&format!("{place}:{secret}")).await;
        let mut client = gateway.connect().await.handle;
        assert_eq!(
            offered(client.authenticate_none(place).await.unwrap()),
            [MethodKind::PublicKey, MethodKind::Password]
        );
        assert!(!client.authenticate_password(place, "a slip").await.unwrap().success());
        assert!(client.authenticate_password(place, secret).await.unwrap().success());
    }
}

#[tokio::test]
async fn every_cause_gets_the_same_refusal_and_no_prompt() {
    let gateway = Gateway::new();
    let good = gateway.token(None).await.token;
    let revoked = gateway.token(None).await.token;
    let expired = gateway.token(Some(1)).await.token;
    gateway.services.access.revoke_token(&revoked, None).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let tries =
        [("a", "wrong"), ("a", ""), ("a", &revoked), ("a", &expired), ("b", &good), ("a+root", &good)];
    for (place, secret) in
        tries.into_iter().chain([("nowhere", &*good), ("nowhere", API_KEY), ("a+", API_KEY)])
    {
        let mut client = gateway.connect().await.handle;
        let name = format!("{place}:{secret}");
        assert_eq!(
            offered(client.authenticate_none(&name).await.unwrap()),
            [MethodKind::PublicKey],
            "{name}"
        );
        assert!(!client.authenticate_password(place, secret).await.unwrap().success(), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_opens_what_its_holders_may_until_it_is_deleted() {
    let gateway = Gateway::new();
    let ((operators, first), (scoped, second), (unknown, _)) = (key(1), key(2), key(3));
    let only = |vm: &str| AddSshKey {
        vms: Some(vec![vm.into()]),
        users: Some(vec![vm.repeat(2)]),
        ..Default::default()
    };
    let operators_entry = gateway.add_key(first.clone(), AddSshKey::default()).await.unwrap();
    assert_eq!(gateway.add_key(first, AddSshKey::default()).await.unwrap(), operators_entry);
    let scoped_entry = gateway.add_key(second.clone(), only("a")).await.unwrap();
    gateway.add_key(second, only("b")).await.unwrap();
    for (name, key) in [("a", &unknown), ("nowhere", &operators), ("a:wrong", &operators), ("a+bb", &scoped)]
    {
        assert!(gateway.enter_by_key(name, key, None).await.is_none(), "{name}");
    }
    assert!(gateway.enter_by_key("b+bb", &scoped, None).await.is_some());
    for (name, key, entry) in
        [("a+any", &operators, operators_entry.id), ("a", &scoped, scoped_entry.fingerprint)]
    {
        let client = gateway.enter_by_key(name, key, None).await.unwrap();
        gateway.services.access.delete_ssh_key(&entry).await.unwrap();
        assert_eq!(client.farewell.await.unwrap(), REVOKED);
        assert!(gateway.enter_by_key(name, key, None).await.is_none());
    }
    assert_eq!(gateway.database.identities(true, None, 0).unwrap().total, 0);
}

#[tokio::test]
async fn ecdsa_and_rsa_keys_log_in_but_not_with_sha_1() {
    let gateway = Gateway::new();
    for (kind, bits) in [("ecdsa", "256"), ("ecdsa", "384"), ("ecdsa", "521"), ("rsa", "2048")] {
        let (key, line) = generated(gateway.home.path(), kind, bits);
        gateway.add_key(line, AddSshKey::default()).await.unwrap();
        assert!(gateway.enter_by_key("a", &key, Some(HashAlg::Sha512)).await.is_some(), "{kind} {bits}");
        assert!(kind != "rsa" || gateway.enter_by_key("a", &key, None).await.is_none());
    }
}

#[tokio::test]
async fn what_is_not_one_usable_public_key_is_refused_without_being_quoted() {
    let gateway = Gateway::new();
    let ((private, line), (_, weak)) = (key(1), generated(gateway.home.path(), "rsa", "1024"));
    let private = private.to_openssh(Default::default()).unwrap().to_string();
    let two = format!("{line}\n{line}");
    let restricted = format!("command=\"true\" {line}");
    for (text, why) in [(private, "private"), (weak, "2048"), (two, "one line"), (restricted, "no options")] {
        let message = gateway.add_key(text, AddSshKey::default()).await.unwrap_err().message;
        assert!(message.contains(why) && !message.contains("AAAAC3"), "{message}");
    }
    let users_alone = AddSshKey { users: Some(vec!["ann".into()]), ..Default::default() };
    let no_vms = AddSshKey { vms: Some(Vec::new()), ..Default::default() };
    for scope in [users_alone, no_vms, AddSshKey { identity_id: Some("nobody".into()), ..Default::default() }]
    {
        assert!(gateway.add_key(line.clone(), scope).await.is_err());
    }
    assert_eq!(gateway.services.access.ssh_keys().unwrap(), []);
}

#[tokio::test]
async fn a_connection_ends_with_its_token_its_grant_its_identity_or_its_time() {
    let gateway = Gateway::new();
    let mut clients = Vec::new();
    let mut tokens = Vec::new();
    for seconds in [None, None, None, Some(5)] {
        let token = gateway.token(seconds).await;
        clients.push(gateway.enter(&format!("a:{}", token.token)).await);
        tokens.push(token.details);
    }
    let ((key, line), identity_id) = (key(1), Some(tokens[2].identity_id.clone()));
    gateway.add_key(line, AddSshKey { identity_id, ..Default::default() }).await.unwrap();
    clients.push(gateway.enter_by_key("a", &key, None).await.unwrap());
    let bystander = gateway.enter(&format!("a:{}", gateway.token(None).await.token)).await;

    gateway.database.delete_grant(&tokens[1].grants[0]).unwrap();
    gateway.database.delete_identity(&tokens[2].identity_id).unwrap();
    gateway.services.access.revoke_token(&tokens[0].id, None).await.unwrap();
    for client in clients {
        assert_eq!(client.farewell.await.unwrap(), REVOKED);
    }
    assert!(bystander.handle.channel_open_session().await.is_ok());
    assert_eq!(gateway.services.access.ssh_keys().unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn attempts_and_the_time_to_log_in_are_limited() {
    let gateway = Gateway::new();
    let mut client = gateway.connect().await;
    for _ in 0..MAX_SSH_LOGIN_ATTEMPTS {
        assert!(!client.handle.authenticate_password("a", "guess").await.unwrap().success());
    }
    assert!(!client.handle.authenticate_password("a", API_KEY).await.is_ok_and(|result| result.success()));
    assert!(client.farewell.await.unwrap().contains("Too many"));
    assert_eq!(gateway.connect().await.farewell.await.unwrap(), "no login in 60 seconds");

    let ((mut silent, far), began) = (duplex(1 << 16), Instant::now());
    tokio::spawn(serve(gateway.services.clone(), gateway.config.clone(), far));
    silent.read_to_end(&mut Vec::new()).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), SSH_LOGIN_SECONDS);
}

#[tokio::test]
async fn channels_and_their_requests_are_limited() {
    let client = Gateway::new().enter(&format!("a:{API_KEY}")).await;
    let mut channels = Vec::new();
    for _ in 0..MAX_SSH_CHANNELS {
        channels.push(client.handle.channel_open_session().await.unwrap());
    }
    assert!(client.handle.channel_open_session().await.is_err());
    channels.pop().unwrap().close().await.unwrap();
    let channel = client.handle.channel_open_session().await.unwrap();
    for _ in 0..=MAX_SSH_REQUEST_BYTES / 10_000 {
        let _ = channel.set_env(false, "A", "x".repeat(10_000)).await;
    }
    assert!(client.farewell.await.unwrap().contains("at most 524288 bytes"));
}

#[tokio::test]
async fn a_session_that_never_starts_cannot_be_resized_without_end() {
    let client = Gateway::new().enter(&format!("a:{API_KEY}")).await;
    let channel = client.handle.channel_open_session().await.unwrap();
    for _ in 0..super::QUEUED_MESSAGES / 4 {
        let _ = channel.window_change(80, 24, 0, 0).await;
    }
    assert!(client.farewell.await.unwrap().contains("at most 524288 bytes"));
}

#[tokio::test]
async fn a_session_says_why_it_cannot_start_and_an_unknown_request_is_refused() {
    let gateway = Gateway::new();
    let client = gateway.enter(&format!("a:{API_KEY}")).await;
    let mut channel = client.handle.channel_open_session().await.unwrap();
    channel.request_subsystem(true, "netconf").await.unwrap();
    channel.set_env(true, "A=B", "c").await.unwrap();
    channel.exec(true, "true").await.unwrap();
    let mut seen = Vec::new();
    while let Some(message) = channel.wait().await {
        seen.push(match message {
            ChannelMsg::ExtendedData { data, .. } => String::from_utf8_lossy(&data).into(),
            other => format!("{other:?}"),
        });
    }
    let why = "ramet: cannot open a session in a: it is stopped; start it with `ramet vm start a`\n";
    assert_eq!(seen[..6], ["Failure", "Failure", "Success", why, "ExitStatus { exit_status: 125 }", "Eof"]);
}

#[test]
fn the_host_key_stays_and_a_damaged_one_is_not_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let home = Home::at(directory.path()).unwrap();
    assert_eq!(host_key::load(&home).unwrap().public_key(), host_key::load(&home).unwrap().public_key());
    std::fs::write(directory.path().join("ssh-host-key"), "cut").unwrap();
    assert!(host_key::load(&home).unwrap_err().message.contains("ssh-host-key"));
}

#[test]
fn a_command_that_is_not_utf_8_reaches_the_shell_whole() {
    let ramet_protocol::agent::Program::Shell(script) = command::from_bytes(b"echo '\xe9 100% $a'") else {
        panic!()
    };
    assert_eq!(Command::new("sh").args(["-c", &script]).output().unwrap().stdout, b"\xe9 100% $a\n");
}
