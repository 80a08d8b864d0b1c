//! The images' files, one for each id. VMs link to them, so removing one harms no VM.
//!
//! A file is whole and safe on disk before it gets its name, and gets its name before its record is written.
//! So a crash can only leave a file with no record, which the next [`ImageFiles::sweep`] removes.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ramet_base::error::{Context, Error, Result};
use ramet_base::home::Home;
use ramet_base::progress::Progress;
use ramet_base::shutdown::Closing;
use ramet_base::{blocking, random};
use ramet_protocol::api::Update;
use ramet_protocol::fetch::{self, Image};
use ramet_store::Database;
use ramet_store::images::ImageRecord;
use tokio::sync::{MutexGuard, oneshot};

use crate::name::digits;
use crate::parts;

pub struct ImageFiles {
    home: Home,
    database: Arc<Database>,
    closing: Closing,
    lock: tokio::sync::Mutex<()>,
}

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

impl ImageFiles {
    pub(crate) fn new(home: Home, database: Arc<Database>, closing: Closing) -> Self {
        Self { home, database, closing, lock: Default::default() }
    }

    /// Hold this while the files and the records may disagree.
    pub(crate) async fn lock(&self) -> MutexGuard<'_, ()> {
        self.lock.lock().await
    }

    fn path(&self, id: &str) -> Result<PathBuf> {
        let digits = digits(id).ok_or_else(|| Error::damaged(format!("{id:?} is no image's id")))?;
        Ok(self.home.images().join(digits))
    }

    pub fn metadata(&self, id: &str) -> Option<fs::Metadata> {
        fs::metadata(self.path(id).ok()?).ok()
    }

    pub fn is_in_use(&self, id: &str) -> bool {
        self.metadata(id).is_some_and(|file| file.nlink() > 1)
    }

    /// Nothing if the image has been removed.
    pub fn link(&self, id: &str) -> Result<Option<Link>> {
        let link = Link::new(&self.home)?;
        match fs::hard_link(self.path(id)?, link.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            linked => linked.map(|()| Some(link)).context(format!("cannot open the image {id}")),
        }
    }

    /// The fetcher's image, as a file in the data directory.
    pub async fn take_in(&self, image: Image, progress: &Progress) -> Result<Link> {
        if let Some(known) = self.link(&image.id)? {
            return Ok(known);
        }
        let draft = Link::new(&self.home)?;
        let watchers = progress.clone();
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
            let copied = File::open(&image.path)
                .and_then(|file| parts::copy(&file, &image.extents, draft.path(), step));
            copied.map(|()| draft).context("cannot store the image")
        });
        progress.unless_cancelled(&self.closing, copied).await
    }

    /// Gives a file these names, all of one id.
    pub async fn add(&self, file: Link, images: &[ImageRecord]) -> Result<()> {
        let Some(image) = images.first() else { return Ok(()) };
        let lock = self.lock().await;
        let path = self.path(&image.id)?;
        let directory = self.home.images();
        let named = blocking(move || {
            match fs::hard_link(file.path(), path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                linked => linked?,
            }
            Ok(File::open(directory)?.sync_all()?)
        });
        named.await.context("cannot store the image")?;
        self.database.put_images(images)?;
        self.sweep(&lock).await.map(drop)
    }

    /// Makes the records durable, and removes the files that have none. Returns whether there were any.
    pub(crate) async fn sweep(&self, _: &MutexGuard<'_, ()>) -> Result<bool> {
        self.database.sync().await?;
        let images = self.database.images()?;
        let kept: Vec<_> = images.iter().filter_map(|image| self.path(&image.id).ok()).collect();
        let directory = self.home.images();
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
}
