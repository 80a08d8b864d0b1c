//! `ramet image`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use ramet_protocol::api::{Image, ImageList, ImageOrigin, PullImage};
use ramet_protocol::size::MIB;

use crate::daemon::connect;
use crate::output::{Output, or_dash, progress, table, upload};

#[derive(Subcommand)]
pub enum Command {
    /// List the images
    List,
    /// Fetch an image or bring it up to date, and print its name
    Pull {
        /// An OCI reference such as postgres:17, or debian
        #[arg(value_name = "REF")]
        reference: String,
        /// Make debian anew from the mirror
        #[arg(long)]
        no_cache: bool,
    },
    /// Import a `docker save` or OCI archive, and print the image's names
    Import {
        /// The archive, or - for standard input
        file: PathBuf,
        /// [default: the names in the archive]
        #[arg(long, value_name = "REF")]
        name: Option<String>,
    },
    /// Remove an image; the VMs and snapshots made from it stay whole
    Delete {
        /// Its name or id
        #[arg(value_name = "REF", value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
}

pub fn run(command: Command, output: Output) -> Result<()> {
    let client = connect::from_env()?;
    match command {
        Command::List => {
            let ImageList { images } = client.list_images()?;
            output.result(&images, || list(&images))
        }
        Command::Pull { reference, no_cache } => {
            let request = PullImage { reference, no_cache, docker_credentials: None };
            let image = progress::follow(client.pull_image(&request)?)?;
            output.result(&image, || format!("{}\n", image.name))
        }
        Command::Import { file, name } => {
            let ImageList { images } = upload::import(&file, |archive| {
                progress::follow(client.import_images(name.as_deref(), archive)?)
            })?;
            output.result(&images, || images.iter().map(|image| format!("{}\n", image.name)).collect())
        }
        Command::Delete { name } => output.result(&client.delete_image(&name)?, String::new),
    }
}

fn list(images: &[Image]) -> String {
    let head = ["NAME", "ID", "ORIGIN", "SIZE", "STORED"].map(String::from);
    let rows = images.iter().map(|image| {
        let origin = match image.origin {
            ImageOrigin::BuiltIn => "built in",
            ImageOrigin::Pulled => "pulled",
            ImageOrigin::Imported => "imported",
        };
        [
            image.name.clone(),
            or_dash(image.id.as_ref().map(|id| format!("{:.12}", id.trim_start_matches("sha256:")))),
            origin.to_owned(),
            or_dash((image.size_bytes > 0).then(|| format!("{} MiB", image.size_bytes.div_ceil(MIB)))),
            or_dash(image.created_at.as_ref()),
        ]
    });
    table([head].into_iter().chain(rows))
}
