//! `ramet snapshot export` and `import`.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use ramet_archive::Attributes;
use ramet_client::Client;
use ramet_protocol::api::Name;
use ramet_transfer::file::Whole;
use serde_json::json;

use crate::output::{self, Output, upload};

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
    let reply = client.export_snapshot(&snapshot)?;
    let what = || format!("cannot export {snapshot} to {}", file.display());
    let advice = || format!("{} (`ramet snapshot verify` tells if it is damaged)", what());
    let mut archive = Whole::new(reply).with_context(advice)?;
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
    // Only the owner may read it, since it holds the guest's memory and secrets.
    ramet_archive::write_file(path, archive, Attributes { mode: Some(0o600), owner: None })?;
    File::open(path)?.sync_all()?;
    // A directory that can be written but not read cannot be synced.
    if let Ok(directory) = File::open(parent) {
        directory.sync_all()?;
    }
    Ok(())
}

pub fn import(client: &Client, Import { file, name }: Import, output: Output) -> Result<()> {
    let imported = upload::import(&file, |archive| client.import_snapshot(name.as_ref(), archive))?;
    imported.notices.iter().for_each(output::notice);
    output.result(&imported, || format!("{}\n", imported.snapshot.id))
}
