//! `ramet image`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use ramet_protocol::api::{DeletedImage, Failure, Image, ImageList, ImageOrigin, PullImage};
use ramet_protocol::fetch::Progress;
use ramet_protocol::size::MIB;

use crate::client::{Client, escape};
use crate::output::{Output, or_dash, table};
use crate::progress::{self, ACCEPT, Display};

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
    let client = Client::from_env()?;
    match command {
        Command::List => {
            let ImageList { images } = client.get("/v1/images")?;
            output.result(&images, || list(&images))
        }
        Command::Pull { reference, no_cache } => {
            let request = PullImage { reference, no_cache, docker_credentials: None };
            let image: Image = progress::post(&client, "/v1/images/pull", &request)?;
            output.result(&image, || format!("{}\n", image.name))
        }
        Command::Import { file, name } => {
            let images = import(&client, &file, name).map_err(|error| match error.is::<Failure>() {
                true => error,
                false => error.context(format!("cannot import {}", file.display())),
            })?;
            output.result(&images, || images.iter().map(|image| format!("{}\n", image.name)).collect())
        }
        Command::Delete { name } => output
            .result(&client.delete::<DeletedImage>(&format!("/v1/images/{}", escape(&name)))?, String::new),
    }
}

fn import(client: &Client, path: &Path, name: Option<String>) -> Result<Vec<Image>> {
    let query = name.map(|name| format!("?name={}", escape(&name))).unwrap_or_default();
    let upload = Upload::open(path)?;
    let headers = [("Content-Type", "application/x-tar"), ACCEPT];
    let ImageList { images } =
        progress::follow(client.upload(&format!("/v1/images/import{query}"), &headers, upload)?)?;
    Ok(images)
}

/// An archive that shows how much of it has been read.
pub struct Upload {
    archive: Box<dyn Read>,
    done: u64,
    total: u64,
    display: Display,
}

impl Upload {
    /// `-` is standard input.
    pub fn open(path: &Path) -> io::Result<Self> {
        let (archive, total): (Box<dyn Read>, _) = if path == Path::new("-") {
            (Box::new(io::stdin()), 0)
        } else {
            let file = File::open(path)?;
            let total = file.metadata()?.len();
            (Box::new(file), total)
        };
        Ok(Self { archive, done: 0, total, display: Display::default() })
    }
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.archive.read(buffer)?;
        self.done += length as u64;
        self.display.progress(Progress {
            message: "sending the archive".into(),
            done: self.done,
            total: self.total,
        });
        Ok(length)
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
