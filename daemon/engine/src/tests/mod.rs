//! The tests that need the engine's insides, and what they share. All others are in `daemon/sim/tests`.

mod export;
mod ports;

use std::sync::Arc;

use ramet_access::Access;
use ramet_base::config::Config;
use ramet_base::home::Home;
use ramet_sim::Simulator;
use ramet_store::Database;
use tempfile::TempDir;

use crate::interface::{Engine, Services};
use crate::state::Core;

/// An engine whose policies do not run.
pub fn open_engine(directory: &TempDir, config: Config, simulator: Simulator) -> Engine {
    let home = Home::at(directory.path()).unwrap();
    home.create_layout().unwrap();
    let database = Arc::new(Database::open(home.path()).unwrap());
    Engine::new(Services {
        home,
        config: Arc::new(config),
        host: Arc::default(),
        access: Access::new(database.clone()),
        database,
        hypervisor: Arc::new(simulator),
    })
}

pub fn open_core(directory: &TempDir, config: Config) -> Arc<Core> {
    open_engine(directory, config, Simulator::default()).core().clone()
}
