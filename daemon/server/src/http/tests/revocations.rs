//! Which changes of access end the programs that a token has started.

use super::*;
use ramet_access::Owner;
use ramet_store::TokenRecord;

impl Api {
    /// The owner as it comes back from a guest.
    async fn owner(&self, token: &str, user: &str) -> Owner {
        let starter = self.grant(token, "web").await.starter.unwrap();
        Owner::parse(&starter.owner_as(Some(user)).to_string()).unwrap()
    }
}

#[tokio::test]
async fn removing_a_token_its_identity_its_grant_or_the_user_revokes_only_what_that_covered() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let (bystander, _) = api.token(json!({"vms": ["web"]})).await;
    let bystander = api.owner(&bystander, "ann").await;
    for (method, route, body, ends_bobs) in [
        ("DELETE", "/v1/tokens/TOKEN", "", true),
        ("DELETE", "/identity/v1/identities/IDENTITY", "", true),
        ("DELETE", "/identity/v1/identities/IDENTITY/permissions/vm/web", "", true),
        ("PUT", "/identity/v1/identities/IDENTITY/permissions/vm/web", r#"{"allowedUsers": ["bob"]}"#, false),
    ] {
        let (token, made) = api.token(json!({"vms": ["web"]})).await;
        let owners = [api.owner(&token, "ann").await, api.owner(&token, "bob").await, bystander.clone()];
        let revoked = || owners.each_ref().map(|owner| owner.is_revoked(&api.daemon.server.access).unwrap());
        assert_eq!(revoked(), [false; 3]);
        let route = route.replace("TOKEN", &token).replace("IDENTITY", made["identityId"].as_str().unwrap());
        assert_eq!(api.call(method, &route, body).await.0, 200);
        assert_eq!(revoked(), [true, ends_bobs, false], "{route}");
    }
}

#[tokio::test]
async fn an_expired_token_is_not_revoked_and_still_can_be() {
    let api = Api::new();
    api.add_stopped_vm("web");
    let (token, _) = api.token(json!({"vms": ["web"]})).await;
    let owner = api.owner(&token, "root").await;
    let record = api.daemon.database.tokens(None).unwrap().remove(0);
    api.daemon.database.add_token(&TokenRecord { expires_at: Some(1), ..record }, Some(&[])).unwrap();
    // Making a token clears the expired ones away.
    api.token(json!({"vms": ["web"]})).await;
    assert!(!owner.is_revoked(&api.daemon.server.access).unwrap());
    assert_eq!(api.call("DELETE", &format!("/v1/tokens/{token}"), "").await.0, 200);
    assert!(owner.is_revoked(&api.daemon.server.access).unwrap());
}
