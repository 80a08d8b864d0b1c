//! The images' files, one for each id. VMs link to them, so removing one harms no VM.
//!
//! A file is whole and safe on disk before it gets its name, and has that before a record does. What
//! a crash leaves is a file with no record, which the next [`sweep`] removes.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ramet_protocol::api::{Code, Update};
use ramet_protocol::fetch::{self, Image};
use tokio::sync::oneshot;

use super::name::digits;
use crate::database::images::ImageRecord;
use crate::error::{Context, Error, Result};
use crate::home::Home;
use crate::progress::Progress;
use crate::queue::Alone;
use crate::{Daemon, blocking, imports, random};

/// A name for an image's file in the scratch directory, which goes when this does.
pub struct Link(PathBuf);

impl Link {
    fn new(home: &Home) -> Result<Self> {
        Ok(Self(home.scratch().join(format!("image-{:x}", u128::from_ne_bytes(random()?)))))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // The scratch directory is emptied at each start.
        let _ = fs::remove_file(&self.0);
    }
}

fn path(home: &Home, id: &str) -> Result<PathBuf> {
    let digits = digits(id).ok_or_else(|| Error::new(Code::Damaged, format!("{id:?} is no image's id")))?;
    Ok(home.images().join(digits))
}

/// Held while files and records differ.
pub async fn lock(daemon: &Daemon) -> Alone {
    daemon.queues.alone("the stored images").await
}

pub fn metadata(home: &Home, id: &str) -> Option<fs::Metadata> {
    fs::metadata(path(home, id).ok()?).ok()
}

pub fn is_in_use(home: &Home, id: &str) -> bool {
    metadata(home, id).is_some_and(|file| file.nlink() > 1)
}

/// Nothing if the image has been removed.
pub fn link(home: &Home, id: &str) -> Result<Option<Link>> {
    let link = Link::new(home)?;
    match fs::hard_link(path(home, id)?, link.path()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        linked => linked.map(|()| Some(link)).context(format!("cannot open the image {id}")),
    }
}

/// The fetcher's image, as a file in the data directory.
pub async fn take_in(daemon: &Daemon, image: Image, progress: &Progress) -> Result<Link> {
    if let Some(known) = link(&daemon.home, &image.id)? {
        return Ok(known);
    }
    let (draft, watchers) = (Link::new(&daemon.home)?, progress.clone());
    let (wanted, _while_awaited) = oneshot::channel::<()>();
    let copied = blocking(move || {
        let total = image.extents.iter().map(|extent| extent.end.saturating_sub(extent.start)).sum();
        let mut done = 0;
        let step = |bytes| {
            done += bytes;
            watchers.send(Update::Progress(fetch::Progress {
                message: "storing the image".into(),
                done,
                total,
            }));
            if wanted.is_closed() { Err(io::Error::from(ErrorKind::Interrupted)) } else { Ok(()) }
        };
        let copied =
            File::open(&image.path).and_then(|file| imports::copy(&file, &image.extents, draft.path(), step));
        copied.map(|()| draft).context("cannot store the image")
    });
    progress.unless_cancelled(daemon, copied).await
}

/// Gives a file these names, all of one id.
pub async fn add(daemon: &Daemon, file: Link, images: &[ImageRecord]) -> Result<()> {
    let Some(image) = images.first() else { return Ok(()) };
    let lock = lock(daemon).await;
    let (path, directory) = (path(&daemon.home, &image.id)?, daemon.home.images());
    let named = blocking(move || {
        match fs::hard_link(file.path(), path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
        Ok(File::open(directory)?.sync_all()?)
    });
    named.await.context("cannot store the image")?;
    daemon.database.put_images(images)?;
    sweep(daemon, &lock).await.map(drop)
}

/// Makes the records durable, and removes the files that have none. Returns whether there were any.
pub async fn sweep(daemon: &Daemon, _: &Alone) -> Result<bool> {
    daemon.database.sync().await?;
    let images = daemon.database.images()?;
    let kept: Vec<_> = images.iter().filter_map(|image| path(&daemon.home, &image.id).ok()).collect();
    let directory = daemon.home.images();
    let swept = blocking(move || {
        let mut any = false;
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            if !kept.contains(&path) {
                fs::remove_file(path)?;
                any = true;
            }
        }
        Ok(any)
    });
    swept.await.context("cannot remove an image")
}
