//! What all routes share.

use std::sync::{Arc, OnceLock};

use axum::extract::State;
use ramet_access::{Access, Authenticator, Permits};
use ramet_base::config::Config;
use ramet_base::host::Host;
use ramet_base::locks::LockTable;
use ramet_engine::{Engine, Services};
use ramet_protocol::api::{Gateway, VmId};
use utoipa_axum::router::OpenApiRouter;

use crate::e2b::sandbox::Sandboxes;
use crate::http::replies::StoredReplies;
use crate::listen::ApiEndpoint;
use crate::requests::RequestCounter;

pub type Shared = State<Arc<Server>>;
pub type Routes = OpenApiRouter<Arc<Server>>;

pub struct Server {
    pub engine: Engine,
    pub access: Arc<Access>,
    pub authenticator: Arc<Authenticator>,
    pub permits: Arc<Permits>,
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub addresses: Addresses,
    pub requests: RequestCounter,
    pub replies: Arc<StoredReplies>,
    pub sandboxes: Sandboxes,
    /// By VM and unit name. It is held while that service is added.
    pub service_locks: LockTable<(VmId, String)>,
}

/// Where clients reach the daemon. Each gateway's is set once it listens.
pub struct Addresses {
    pub api_url: String,
    pub gateway: OnceLock<Gateway>,
    pub ssh: OnceLock<ramet_ssh::Description>,
}

impl Server {
    /// With an engine on `services`, which has neither recovered nor started.
    pub fn new(services: Services, ApiEndpoint { url, api_key }: ApiEndpoint) -> Arc<Self> {
        let access = services.access.clone();
        let config = services.config.clone();
        let database = services.database.clone();
        let host = services.host.clone();
        let engine = Engine::new(services);
        Arc::new(Self {
            authenticator: Arc::new(Authenticator::new(database.clone(), api_key)),
            permits: Arc::default(),
            addresses: Addresses { api_url: url, gateway: OnceLock::new(), ssh: OnceLock::new() },
            requests: RequestCounter::default(),
            replies: Arc::new(StoredReplies::new(database.clone())),
            sandboxes: Sandboxes::new(engine.clone(), database, &config),
            service_locks: LockTable::default(),
            engine,
            access,
            config,
            host,
        })
    }
}
