//! Images: the built-in ones, those pulled from a registry, and those imported from an archive.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use futures_util::future::BoxFuture;
use ramet_base::clock::now;
use ramet_base::config::Config;
use ramet_base::error::{Context, Error, Result};
use ramet_base::home::Home;
use ramet_base::progress::{Claims, Progress};
use ramet_base::shutdown::Closing;
use ramet_protocol::api::{
    Code, DEBIAN_IMAGE, DEFAULT_IMAGE, DockerCredentials, Image, ImageOrigin, PullImage,
};
use ramet_protocol::fetch::{self, Credentials, Job, Report};
use ramet_protocol::parts;
use ramet_store::Database;
use ramet_store::images::{Details, ImageRecord};
use tracing::warn;

use crate::fetcher::{Fetch, Fetcher, unexpected_reply};
use crate::files::ImageFiles;
use crate::name;

/// The name for an imported image, if it can be one.
pub fn name_for_import(text: &str) -> Result<String> {
    let name = name::normal(text)?;
    if name::is_built_in(&name) || name::digits(&name).is_some() {
        return Err(Error::bad_request(format!("an archive cannot be named {name}; choose another name")));
    }
    Ok(name)
}

fn absent(name: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no image {name}; `ramet image list` shows them"))
}

pub fn built_in(name: &str) -> ImageRecord {
    let details = Details { origin: ImageOrigin::BuiltIn, ..Details::default() };
    ImageRecord { name: name.to_owned(), details, ..ImageRecord::default() }
}

fn describe_default() -> Result<Image> {
    let smallest = fs::metadata(parts::guest_file("default-small.img")?)?;
    Ok(into_api(ImageRecord { size_bytes: smallest.len(), ..built_in(DEFAULT_IMAGE) }, smallest.blocks()))
}

fn into_api(image: ImageRecord, blocks: u64) -> Image {
    let Details { origin, config, .. } = image.details;
    Image {
        name: image.name,
        id: Some(image.id).filter(|id| !id.is_empty()),
        origin,
        size_bytes: blocks * 512,
        min_disk_bytes: image.size_bytes,
        env: config.env,
        user: config.user,
        workdir: config.workdir,
        entrypoint: config.entrypoint,
        created_at: Some(image.created_at).filter(|time| !time.is_empty()),
    }
}

/// Awaited before anything is fetched. It frees disk space if it must, or says why there is none.
pub type MakeRoom<'a> = BoxFuture<'a, Result<()>>;

pub struct Images {
    files: ImageFiles,
    database: Arc<Database>,
    config: Arc<Config>,
    fetcher: Arc<Fetcher>,
    closing: Closing,
    /// By the image's name.
    claims: Claims<String>,
}

impl Images {
    pub fn new(
        home: Home,
        database: Arc<Database>,
        config: Arc<Config>,
        fetcher: Arc<Fetcher>,
        closing: Closing,
    ) -> Self {
        let files = ImageFiles::new(home, database.clone(), closing.clone());
        Self { files, database, config, fetcher, claims: Claims::new(closing.clone()), closing }
    }

    pub fn files(&self) -> &ImageFiles {
        &self.files
    }

    /// The image of this normal name, pulled if it is absent. Not for `default`, which is never fetched.
    pub async fn obtain(
        &self,
        name: &str,
        credentials: Option<&DockerCredentials>,
        make_room: MakeRoom<'_>,
        progress: &Progress,
    ) -> Result<ImageRecord> {
        match self.find(name)? {
            Some(image) => Ok(image),
            None => self.fetch(name, false, credentials, make_room, progress).await,
        }
    }

    /// Fetches an image that has been removed. Only `debian` may come back with other content.
    pub async fn restore(
        &self,
        old: &ImageRecord,
        make_room: MakeRoom<'_>,
        progress: &Progress,
    ) -> Result<()> {
        let name = match (old.details.origin, &old.details.digest) {
            (ImageOrigin::BuiltIn, _) => old.name.clone(),
            (ImageOrigin::Pulled, Some(digest)) => format!("{}@{digest}", name::repository(&old.name)),
            _ => {
                let message = format!("its image {} ({}) was deleted; import it again", old.name, old.id);
                return Err(Error::new(Code::NotFound, message));
            }
        };
        self.obtain(&name, None, make_room, progress).await.map(drop)
    }

    pub(crate) fn find(&self, name: &str) -> Result<Option<ImageRecord>> {
        Ok(self.named(name)?.pop().filter(|image| self.files.metadata(&image.id).is_some()))
    }

    /// An id stands for all its names.
    fn named(&self, name: &str) -> Result<Vec<ImageRecord>> {
        match name::digits(name) {
            Some(_) => self.database.images_with_id(name),
            None => Ok(self.database.image(name)?.into_iter().collect()),
        }
    }

    pub async fn pull(
        &self,
        request: PullImage,
        make_room: MakeRoom<'_>,
        progress: Progress,
    ) -> Result<Image> {
        let name = name::normal(&request.reference)?;
        if name == DEFAULT_IMAGE {
            return describe_default();
        }
        let credentials = request.docker_credentials.as_ref();
        Ok(self.describe(self.fetch(&name, request.no_cache, credentials, make_room, &progress).await?))
    }

    async fn fetch(
        &self,
        name: &str,
        refresh: bool,
        credentials: Option<&DockerCredentials>,
        make_room: MakeRoom<'_>,
        progress: &Progress,
    ) -> Result<ImageRecord> {
        if name::digits(name).is_some() {
            return Err(absent(name));
        }
        let claim = self.claims.claim(&name.to_owned(), progress, None).await?;
        let known = self.find(name)?;
        if let Some(image) = known.clone().filter(|_| claim.waited && !refresh) {
            return Ok(image);
        }
        make_room.await?;
        let (origin, job) = if name == DEBIAN_IMAGE {
            (ImageOrigin::BuiltIn, Job::Debian { mirror: self.config.debian_mirror.clone(), refresh })
        } else {
            let credentials =
                credentials.filter(|given| name::is_in_registry(name, &given.registry)).map(|given| {
                    Credentials { username: given.username.clone(), password: given.password.clone() }
                });
            let insecure = self.config.insecure_registries.clone();
            let known = known.as_ref().map(|image| image.id.clone());
            (ImageOrigin::Pulled, Job::Pull { reference: name.to_owned(), credentials, insecure, known })
        };
        match self.fetcher.run(&job, &claim.progress).await? {
            (Report::Unchanged, _) => known.ok_or_else(unexpected_reply),
            (Report::Image(image), _files) => self
                .keep(image, vec![name.to_owned()], origin, &claim.progress)
                .await?
                .pop()
                .ok_or_else(unexpected_reply),
            _ => Err(unexpected_reply()),
        }
    }

    pub async fn upload(
        &self,
        archive: impl Stream<Item = Result<Bytes>>,
        make_room: MakeRoom<'_>,
    ) -> Result<Fetch> {
        make_room.await?;
        let mut fetch = self.fetcher.start(&Job::Import { archive: PathBuf::new() }).await?;
        fetch.upload(archive).await?;
        Ok(fetch)
    }

    /// Without a name it gets those in its archive, or else its id.
    pub async fn import(
        &self,
        upload: Fetch,
        name: Option<String>,
        progress: &Progress,
    ) -> Result<Vec<Image>> {
        let (Report::Image(image), _files) =
            progress.unless_cancelled(&self.closing, upload.finish(progress)).await?
        else {
            return Err(unexpected_reply());
        };
        let own = || image.names.iter().filter_map(|name| name_for_import(name).ok()).collect();
        let mut names: Vec<_> = name.map_or_else(own, |name| vec![name]);
        names.sort();
        names.dedup();
        if names.is_empty() {
            names.push(image.id.clone());
        }
        let images = self.keep(image, names, ImageOrigin::Imported, progress).await?;
        Ok(images.into_iter().map(|image| self.describe(image)).collect())
    }

    pub(crate) async fn keep(
        &self,
        image: fetch::Image,
        names: Vec<String>,
        origin: ImageOrigin,
        progress: &Progress,
    ) -> Result<Vec<ImageRecord>> {
        let id = image.id.clone();
        let details = Details { origin, digest: image.digest.clone(), config: image.config.clone() };
        let file = self.files.take_in(image, progress).await?;
        let image = ImageRecord {
            name: String::new(),
            id,
            details,
            size_bytes: fs::metadata(file.path())?.len(),
            created_at: now(),
        };
        let images: Vec<_> = names.into_iter().map(|name| ImageRecord { name, ..image.clone() }).collect();
        self.files.add(file, &images).await?;
        Ok(images)
    }

    /// The built-in images come first, whether or not they have been made.
    pub fn list(&self) -> Result<Vec<Image>> {
        let (debian, mut others): (Vec<_>, Vec<_>) =
            self.database.images()?.into_iter().partition(|image| image.name == DEBIAN_IMAGE);
        others.sort_by(|a, b| a.name.cmp(&b.name));
        let debian = debian.into_iter().next().unwrap_or_else(|| built_in(DEBIAN_IMAGE));
        let stored = [debian].into_iter().chain(others).map(|image| self.describe(image));
        Ok(describe_default().into_iter().chain(stored).collect())
    }

    pub async fn delete(&self, name: String) -> Result<String> {
        let name = name::normal(&name)?;
        if name == DEFAULT_IMAGE {
            return Err(Error::bad_request("cannot delete the image default: it is a part of Ramet"));
        }
        let lock = self.files.lock().await;
        let images = self.named(&name)?;
        if images.is_empty() && name != DEBIAN_IMAGE {
            return Err(absent(&name));
        }
        self.database.delete_images(&images)?;
        self.files.sweep(&lock).await.context(format!("cannot delete {name}"))?;
        Ok(name)
    }

    /// Drops the oldest image that can be fetched again and that nothing links to. False if there is none.
    pub async fn evict_one(&self) -> Result<bool> {
        let lock = self.files.lock().await;
        let images = self.database.images()?;
        let names_of = |id: &str| images.iter().filter(|image| image.id == id).cloned().collect::<Vec<_>>();
        let spare =
            images.iter().filter(|image| !self.files.is_in_use(&image.id)).map(|image| names_of(&image.id));
        let can_return = |names: &Vec<ImageRecord>| {
            names.iter().all(|image| image.details.origin != ImageOrigin::Imported)
        };
        let names = spare.into_iter().find(can_return).unwrap_or_default();
        self.database.delete_images(&names)?;
        for image in &names {
            warn!("the image {} was evicted", image.name);
        }
        Ok(self.files.sweep(&lock).await? || !names.is_empty())
    }

    fn describe(&self, image: ImageRecord) -> Image {
        let blocks = self.files.metadata(&image.id).map_or(0, |file| file.blocks());
        into_api(image, blocks)
    }
}
