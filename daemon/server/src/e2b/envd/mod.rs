//! What E2B's envd serves in each sandbox: files over plain HTTP, and all else over Connect RPC.

mod call;
mod entries;
mod files;
mod form;
mod input;
mod process;
mod rpc;
mod watch;
mod watchers;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::{MethodRouter, any, get, post};
use axum::{Extension, Router};

use super::fault::Result;
use crate::state::Server;
use call::Call;
use rpc::{streaming, unary, unsupported};

pub(super) fn served() -> Vec<(&'static str, MethodRouter<Arc<Server>>)> {
    vec![
        ("/health", get(health).fallback(unsupported)),
        ("/files", get(files::download).post(files::upload).fallback(unsupported)),
        ("/process.Process/Start", streaming(process::start, process::KEEP_ALIVE)),
        ("/process.Process/Connect", streaming(process::connect, process::KEEP_ALIVE)),
        ("/process.Process/List", unary(process::list)),
        ("/process.Process/SendSignal", unary(process::signal)),
        ("/process.Process/SendInput", unary(input::send)),
        ("/process.Process/StreamInput", post(input::stream).fallback(unsupported)),
        ("/process.Process/CloseStdin", unary(input::close)),
        ("/process.Process/Update", unary(input::resize)),
        ("/process.Process/{method}", any(unsupported)),
        ("/filesystem.Filesystem/Stat", unary(entries::stat)),
        ("/filesystem.Filesystem/ListDir", unary(entries::list)),
        ("/filesystem.Filesystem/MakeDir", unary(entries::make_directory)),
        ("/filesystem.Filesystem/Move", unary(entries::rename)),
        ("/filesystem.Filesystem/Remove", unary(entries::remove)),
        ("/filesystem.Filesystem/WatchDir", streaming(watch::stream, watch::KEEP_ALIVE)),
        ("/filesystem.Filesystem/CreateWatcher", unary(watchers::create)),
        ("/filesystem.Filesystem/GetWatcherEvents", unary(watchers::poll)),
        ("/filesystem.Filesystem/RemoveWatcher", unary(watchers::remove)),
        ("/filesystem.Filesystem/{method}", any(unsupported)),
    ]
}

/// Each handler takes a [`Call`], which is what authenticates.
pub fn routes() -> Router<Arc<Server>> {
    let router = served().into_iter().fold(Router::new(), |router, (path, route)| router.route(path, route));
    router.route_layer(Extension(watchers::Watchers::default()))
}

/// It wakes nothing.
async fn health(call: Call) -> Result<StatusCode> {
    call::check_runs(&call.sandbox()?).map(|()| StatusCode::NO_CONTENT)
}
