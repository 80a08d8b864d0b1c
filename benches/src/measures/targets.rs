//! The contestants and the targets that several measures share.

use crate::products::product::{FirecrackerMode, Interface, Product};
use crate::report::Target;

pub const API: Product = Product::Daemon(Interface::Http);
pub const FIRECRACKER: Product = Product::Firecracker(FirecrackerMode::Plain);
/// For a parent that forks.
pub const TRACKING_FIRECRACKER: Product = Product::Firecracker(FirecrackerMode::Tracking);
pub const HALF: Target = Target::RatioAtMost(0.5);
pub const NO_SLOWER: Target = Target::RatioAtMost(1.0);
pub const LEVEL: Target = Target::RatioAtMost(1.1);
