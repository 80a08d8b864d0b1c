//! Tokens, SSH keys and secrets.

use anyhow::Result;
use ramet_protocol::api::{
    AddSshKey, CreateToken, DeletedSecret, Empty, NewToken, PageTicket, Secret, SecretList, SetSecret,
    SshKey, SshKeyList, TokenList,
};

use crate::client::Client;
use crate::http::request::Request;
use crate::route::escape;

impl Client {
    pub fn create_token(&self, request: &CreateToken) -> Result<NewToken> {
        self.post("/v1/tokens", request)
    }

    pub fn list_tokens(&self) -> Result<TokenList> {
        self.get("/v1/tokens")
    }

    pub fn revoke_token(&self, id: &str) -> Result<Empty> {
        self.delete(&format!("/v1/tokens/{}", escape(id)))
    }

    /// A short-lived ticket with which a browser signs in to the web page.
    pub fn create_page_ticket(&self) -> Result<PageTicket> {
        self.post("/v1/page-ticket", &Empty {})
    }

    pub fn add_ssh_key(&self, request: &AddSshKey) -> Result<SshKey> {
        self.post("/v1/ssh-keys", request)
    }

    pub fn list_ssh_keys(&self) -> Result<SshKeyList> {
        self.get("/v1/ssh-keys")
    }

    pub fn delete_ssh_key(&self, id: &str) -> Result<Empty> {
        self.delete(&format!("/v1/ssh-keys/{}", escape(id)))
    }

    pub fn set_secret(&self, name: &str, request: &SetSecret) -> Result<Secret> {
        self.call(Request::new("PUT", &format!("/v1/secrets/{}", escape(name))).json(request)?)
    }

    pub fn list_secrets(&self) -> Result<SecretList> {
        self.get("/v1/secrets")
    }

    pub fn delete_secret(&self, name: &str) -> Result<DeletedSecret> {
        self.delete(&format!("/v1/secrets/{}", escape(name)))
    }
}
