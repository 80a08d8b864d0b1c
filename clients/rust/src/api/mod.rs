//! The typed calls, one for each route. `docs/openapi.json` describes them in full.

mod access;
mod bucket;
mod daemon;
mod guest;
mod images;
mod snapshots;
mod vms;
