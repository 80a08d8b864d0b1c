//! A daemon for the tests of this crate. It has no listener, and neither recovers nor starts by itself.

use std::path::Path;
use std::sync::Arc;

use axum::Router;
use ramet_access::Access;
use ramet_base::config::Config;
use ramet_base::home::Home;
use ramet_base::host::Host;
use ramet_engine::{Engine, Services};
use ramet_machine::{Hypervisor, Kvm};
use ramet_store::Database;

use crate::http::auth::ListenerKind;
use crate::listen::ApiEndpoint;
use crate::router::for_listener;
use crate::state::Server;

/// Its API key is `key`.
pub struct TestDaemon {
    pub server: Arc<Server>,
    pub engine: Engine,
    pub database: Arc<Database>,
    pub home: Home,
}

impl TestDaemon {
    /// On the real hypervisor, for tests in which no VM comes to run.
    pub fn open(directory: &Path, config: Config) -> Self {
        let kvm = Kvm::new(Home::at(directory).unwrap(), &Host::default(), &config, None);
        Self::on(Arc::new(kvm), directory, config)
    }

    pub fn on(hypervisor: Arc<dyn Hypervisor>, directory: &Path, config: Config) -> Self {
        let home = Home::at(directory).unwrap();
        home.create_layout().unwrap();
        let database = Arc::new(Database::open(home.path()).unwrap());
        let services = Services {
            home: home.clone(),
            config: Arc::new(config),
            host: Arc::default(),
            database: database.clone(),
            access: Access::new(database.clone()),
            hypervisor,
        };
        let endpoint = ApiEndpoint { url: "http://127.0.0.1:1".into(), api_key: "key".into() };
        let server = Server::new(services, endpoint);
        Self { engine: server.engine.clone(), server, database, home }
    }

    /// The API, with no check of who calls.
    pub fn api(&self) -> Router {
        crate::http::router(self.server.clone())
    }

    pub fn listener(&self, kind: ListenerKind) -> Router {
        for_listener(self.api(), self.server.clone(), kind)
    }

    /// Returns once no task has the database open.
    pub async fn end(self) {
        let database = Arc::downgrade(&self.database);
        drop(self);
        while database.strong_count() > 0 {
            tokio::task::yield_now().await;
        }
    }
}
