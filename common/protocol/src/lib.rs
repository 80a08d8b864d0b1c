//! The wire types and limits that Ramet's programs share.

pub mod agent;
pub mod amount;
pub mod api;
pub mod avic;
pub mod cpu;
pub mod duration;
pub mod environment;
pub mod exchange;
pub mod fetch;
pub mod json;
pub mod limits;
pub mod net;
pub mod parts;
pub mod resolver;
pub mod size;
pub mod text;
pub mod unix;
pub mod vmm;
