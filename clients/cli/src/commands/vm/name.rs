//! The argument that names a VM.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

#[derive(Args)]
pub struct VmName {
    /// The VM's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub vm: String,
}
