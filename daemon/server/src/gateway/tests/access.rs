//! Which requests get through, and what the guest sees of their credentials.

use serde_json::{from_value, json};

use super::*;
use crate::e2b::token::Tokens;
use ramet_store::Attempt;
use ramet_store::sandboxes::{SandboxRecord, Terms};

impl Rig {
    /// The head that the guest's server gets.
    fn passes(&self, (server, port): &(TcpListener, u16), headers: &str) -> String {
        let _client = self.ask_with(&format!("{port}-my-app.localhost"), headers);
        accept(server).1
    }

    fn status(&self, port: u16, headers: &str) -> String {
        let page = io::read_to_string(self.ask_with(&format!("{port}-my-app.localhost"), headers)).unwrap();
        page.split(' ').nth(1).unwrap().to_owned()
    }

    async fn token(&self, vm: &str) -> String {
        let asked = from_value(json!({ "vms": [vm] })).unwrap();
        self.daemon.server.access.create_token(&Attempt::fresh().unwrap(), asked).await.unwrap().token
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_that_is_not_published_needs_a_credential_which_its_guest_never_sees() {
    let rig = Rig::new().await;
    let server = server();
    rig.add_vm("other", VmState::Stopped);
    let own = rig.token("my-app").await;
    let foreign = rig.token("other").await;
    assert_eq!(rig.status(server.1, ""), "401");
    assert_eq!(rig.status(server.1, "Authorization: Bearer wrong\r\n"), "401");
    assert_eq!(rig.status(server.1, &format!("Authorization: Bearer {foreign}\r\n")), "403");

    for headers in [KEY, "Authorization: Basic bWU6a2V5\r\n", &format!("Authorization: Bearer {own}\r\n")] {
        assert!(!rig.passes(&server, headers).contains("authorization"), "{headers}");
    }
    let beside = format!("X-Freestyle-Identity-Access-Token: {own}\r\nAuthorization: Bearer apps\r\n");
    let head = rig.passes(&server, &beside);
    assert!(head.contains("bearer apps") && !head.contains("ramet_"), "{head}");
    let head = rig.passes(&server, &format!("Sec-WebSocket-Protocol: chat, ramet.bearer.{own}\r\n"));
    assert!(head.contains("protocol: chat\r\n"), "{head}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_published_port_is_open_to_all_until_it_is_unpublished() {
    let rig = Rig::new().await;
    let server = server();
    let port = server.1;
    rig.daemon.engine.publish("my-app", port.to_string().parse().unwrap()).await.unwrap();
    assert!(rig.passes(&server, "Authorization: Bearer apps\r\n").contains("bearer apps"));
    assert!(!rig.passes(&server, KEY).contains("authorization"));

    let mut client = rig.ask_with(&format!("{port}-my-app.localhost"), "");
    let (mut guest, _) = accept(&server.0);
    send(&mut guest, "HTTP/1.0 200 OK\r\n\r\nhalf\n");
    read_until(&mut client, "half\n");
    rig.daemon.engine.unpublish("my-app", port).await.unwrap();
    assert_eq!(io::read_to_string(client).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    assert_eq!(rig.status(port, ""), "401");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_is_open_unless_it_allows_no_public_traffic() {
    for is_private in [false, true] {
        let rig = Rig::new().await;
        let server = server();
        let id = rig.daemon.engine.vm_record("my-app").unwrap().id;
        let tokens = Tokens::of(&rig.daemon.server);
        let right = tokens.traffic_token(id.as_str());
        let other = tokens.token(id.as_str());
        let terms = Terms { is_private, ..Terms::default() };
        let record = SandboxRecord { id, started_at: 0, ends_at: 0, paused: false, request: None, terms };
        rig.daemon.database.save_sandbox(&record).unwrap();
        for headers in ["", &format!("E2B-Traffic-Access-Token: {other}\r\n")] {
            if is_private {
                assert_eq!(rig.status(server.1, headers), "403");
            } else {
                rig.passes(&server, headers);
            }
        }
        let head =
            rig.passes(&server, &format!("E2B-Traffic-Access-Token: {right}\r\nX-Access-Token: {other}\r\n"));
        assert!(!head.contains("token"), "{head}");
    }
}
