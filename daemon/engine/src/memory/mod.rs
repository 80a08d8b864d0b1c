//! Making room in the host's memory. Every start of a VM asks for it first.

pub mod admission;
pub mod page_out;
pub mod quiet;
