//! The routes that reach into a running guest: commands, terminals, files and services.

mod archives;
mod background;
mod commands;
mod content;
pub mod files;
mod guarded;
mod journal;
mod paths;
mod services;
mod socket;
mod stream;
mod systemd;
mod terminals;
#[cfg(test)]
mod tests;
mod watch;

use crate::state::Routes;

pub fn routes() -> Routes {
    commands::routes()
        .merge(background::routes())
        .merge(terminals::routes())
        .merge(files::routes())
        .merge(archives::routes())
        .merge(watch::routes())
        .merge(services::routes())
}

pub fn routes_with_queries() -> Routes {
    files::routes_with_queries()
        .merge(journal::routes_with_queries())
        .merge(background::routes_with_queries())
        .merge(terminals::routes_with_queries())
}
