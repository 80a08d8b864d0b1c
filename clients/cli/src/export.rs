//! `ramet snapshot export` and `import`.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use ramet_archive::Attributes;
use ramet_control::transfer::file::{MEDIA_TYPE, Whole};
use ramet_protocol::api::{Failure, ImportedSnapshot, Name};
use serde_json::json;

use crate::client::{Client, escape};
use crate::image::Upload;
use crate::output::{self, Output};

#[derive(Args)]
pub struct Export {
    /// The snapshot's id or name
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    snapshot: String,
    /// The file to write, or - for standard output
    file: PathBuf,
}

#[derive(Args)]
pub struct Import {
    /// A file from `ramet snapshot export`, or - for standard input
    file: PathBuf,
    /// [default: the name in the file]
    #[arg(long)]
    name: Option<Name>,
}

pub fn export(client: &Client, Export { snapshot, file }: Export, output: Output) -> Result<()> {
    let is_stdout = file == Path::new("-");
    ensure!(!(is_stdout && io::stdout().is_terminal()), "an archive is not text; name a file, or pipe it");
    let reply = client.send("GET", &format!("/v1/vms/snapshots/{}/export", escape(&snapshot)), &[], &[])?;
    let what = || format!("cannot export {snapshot} to {}", file.display());
    let advice = || format!("{} (`ramet snapshot verify` tells if it is damaged)", what());
    let mut archive = Whole::new(reply.body()).with_context(advice)?;
    let written = if is_stdout {
        io::copy(&mut archive, &mut io::stdout()).map(drop)
    } else {
        save(&file, &mut archive)
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(error).with_context(advice),
        written => written.with_context(what)?,
    }
    if is_stdout {
        return Ok(());
    }
    let id = archive.description.map(|description| description.id);
    output.result(&json!({"id": id, "file": file.to_string_lossy(), "bytes": archive.bytes}), String::new)
}

/// Returns once the file is safe on disk, since deleting the snapshot often comes next.
fn save(path: &Path, archive: &mut impl Read) -> io::Result<()> {
    // A pipe or a device is written to, and never replaced.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return io::copy(archive, &mut File::options().write(true).open(path)?).map(drop);
    }
    let parent = std::path::absolute(path)?.with_file_name("");
    fs::metadata(&parent)?;
    // It holds all that the guest knew.
    ramet_archive::write_file(path, archive, Attributes { mode: Some(0o600), owner: None })?;
    File::open(path)?.sync_all()?;
    // A directory that can be written but not read cannot be synced.
    File::open(parent).map_or(Ok(()), |directory| directory.sync_all())
}

pub fn import(client: &Client, Import { file, name }: Import, output: Output) -> Result<()> {
    let route =
        format!("/v1/snapshots/import{}", name.map(|name| format!("?name={name}")).unwrap_or_default());
    let send = || client.upload(&route, &[("Content-Type", MEDIA_TYPE)], Upload::open(&file)?)?.json();
    let imported: ImportedSnapshot = send().map_err(|error| match error.is::<Failure>() {
        true => error,
        false => error.context(format!("cannot import {}", file.display())),
    })?;
    imported.notices.iter().for_each(output::notice);
    output.result(&imported, || format!("{}\n", imported.snapshot.id))
}
