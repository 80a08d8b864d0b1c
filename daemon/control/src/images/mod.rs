//! Images: the built-in ones, those pulled from a registry, and those imported from an archive.

pub mod name;
pub mod store;
#[cfg(test)]
pub mod tests;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Bytes;
use futures_util::Stream;
use ramet_protocol::api::{
    Code, DEBIAN_IMAGE, DEFAULT_IMAGE, DockerCredentials, Image, ImageOrigin, PullImage,
};
use ramet_protocol::fetch::{self, Credentials, Job, Report};
use ramet_protocol::parts;

use crate::Daemon;
use crate::database::images::{Details, ImageRecord};
use crate::database::now;
use crate::error::{Context, Error, Result};
use crate::fetcher::{Fetch, out_of_turn};
use crate::life::space;
use crate::progress::Progress;

/// The image of this normal name, pulled if it is absent. Not for `default`, which is never fetched.
pub async fn obtain(
    daemon: &Daemon,
    name: &str,
    credentials: Option<&DockerCredentials>,
    progress: &Progress,
) -> Result<ImageRecord> {
    match find(daemon, name)? {
        Some(image) => Ok(image),
        None => fetch(daemon, name, false, credentials, progress).await,
    }
}

/// Fetches an image that has been removed. Only `debian` may come back with other content.
pub async fn restore(daemon: &Daemon, old: &ImageRecord, progress: &Progress) -> Result<()> {
    let name = match (old.details.origin, &old.details.digest) {
        (ImageOrigin::BuiltIn, _) => old.name.clone(),
        (ImageOrigin::Pulled, Some(digest)) => format!("{}@{digest}", name::repository(&old.name)),
        _ => {
            let message = format!("its image {} ({}) was deleted; import it again", old.name, old.id);
            return Err(Error::new(Code::NotFound, message));
        }
    };
    obtain(daemon, &name, None, progress).await.map(drop)
}

fn find(daemon: &Daemon, name: &str) -> Result<Option<ImageRecord>> {
    Ok(named(daemon, name)?.pop().filter(|image| store::metadata(&daemon.home, &image.id).is_some()))
}

/// An id stands for all its names.
fn named(daemon: &Daemon, name: &str) -> Result<Vec<ImageRecord>> {
    match name::digits(name) {
        Some(_) => daemon.database.images_with_id(name),
        None => Ok(daemon.database.image(name)?.into_iter().collect()),
    }
}

pub async fn pull(daemon: Arc<Daemon>, request: PullImage, progress: Progress) -> Result<Image> {
    let name = name::normal(&request.reference)?;
    if name == DEFAULT_IMAGE {
        return describe_default();
    }
    let credentials = request.docker_credentials.as_ref();
    Ok(describe(&daemon, fetch(&daemon, &name, request.no_cache, credentials, &progress).await?))
}

async fn fetch(
    daemon: &Daemon,
    name: &str,
    refresh: bool,
    credentials: Option<&DockerCredentials>,
    progress: &Progress,
) -> Result<ImageRecord> {
    if name::digits(name).is_some() {
        return Err(absent(name));
    }
    let claim = progress.claim(daemon, &format!("image {name}"), None).await?;
    let known = find(daemon, name)?;
    if let Some(image) = known.clone().filter(|_| claim.waited && !refresh) {
        return Ok(image);
    }
    space::check_room_for(daemon, 0).await?;
    let (origin, job) = if name == DEBIAN_IMAGE {
        (ImageOrigin::BuiltIn, Job::Debian { mirror: daemon.config.debian_mirror.clone(), refresh })
    } else {
        let credentials = credentials
            .filter(|given| name::is_in_registry(name, &given.registry))
            .map(|given| Credentials { username: given.username.clone(), password: given.password.clone() });
        let (insecure, known) =
            (daemon.config.insecure_registries.clone(), known.as_ref().map(|image| image.id.clone()));
        (ImageOrigin::Pulled, Job::Pull { reference: name.to_owned(), credentials, insecure, known })
    };
    match Fetch::run(daemon, &job, &claim.progress).await? {
        (Report::Unchanged, _) => known.ok_or_else(out_of_turn),
        (Report::Image(image), _files) => keep(daemon, image, vec![name.to_owned()], origin, &claim.progress)
            .await?
            .pop()
            .ok_or_else(out_of_turn),
        _ => Err(out_of_turn()),
    }
}

/// The name for an imported image, if it can be one.
pub fn name_for_import(text: &str) -> Result<String> {
    let name = name::normal(text)?;
    if name::is_built_in(&name) || name::digits(&name).is_some() {
        return Err(Error::bad_request(format!("an archive cannot be named {name}; choose another name")));
    }
    Ok(name)
}

pub async fn upload(daemon: &Daemon, archive: impl Stream<Item = Result<Bytes>>) -> Result<Fetch> {
    space::check_room_for(daemon, 0).await?;
    let mut fetch = Fetch::start(daemon, &Job::Import { archive: PathBuf::new() }).await?;
    fetch.upload(archive).await?;
    Ok(fetch)
}

/// Without a name it gets those in its archive, or else its id.
pub async fn import(
    daemon: &Daemon,
    upload: Fetch,
    name: Option<String>,
    progress: &Progress,
) -> Result<Vec<Image>> {
    let (Report::Image(image), _files) = progress.unless_cancelled(daemon, upload.finish(progress)).await?
    else {
        return Err(out_of_turn());
    };
    let own = || image.names.iter().filter_map(|name| name_for_import(name).ok()).collect();
    let mut names: Vec<_> = name.map_or_else(own, |name| vec![name]);
    names.sort();
    names.dedup();
    if names.is_empty() {
        names.push(image.id.clone());
    }
    let images = keep(daemon, image, names, ImageOrigin::Imported, progress).await?;
    Ok(images.into_iter().map(|image| describe(daemon, image)).collect())
}

async fn keep(
    daemon: &Daemon,
    image: fetch::Image,
    names: Vec<String>,
    origin: ImageOrigin,
    progress: &Progress,
) -> Result<Vec<ImageRecord>> {
    let (id, details) =
        (image.id.clone(), Details { origin, digest: image.digest.clone(), config: image.config.clone() });
    let file = store::take_in(daemon, image, progress).await?;
    let image = ImageRecord {
        name: String::new(),
        id,
        details,
        size_bytes: fs::metadata(file.path())?.len(),
        created_at: now(),
    };
    let images: Vec<_> = names.into_iter().map(|name| ImageRecord { name, ..image.clone() }).collect();
    store::add(daemon, file, &images).await?;
    Ok(images)
}

/// The built-in images come first, whether or not they have been made.
pub fn list(daemon: &Daemon) -> Result<Vec<Image>> {
    let (debian, mut others): (Vec<_>, Vec<_>) =
        daemon.database.images()?.into_iter().partition(|image| image.name == DEBIAN_IMAGE);
    others.sort_by(|a, b| a.name.cmp(&b.name));
    let debian = debian.into_iter().next().unwrap_or_else(|| built_in(DEBIAN_IMAGE));
    let stored = [debian].into_iter().chain(others).map(|image| describe(daemon, image));
    Ok(describe_default().into_iter().chain(stored).collect())
}

pub async fn delete(daemon: Arc<Daemon>, name: String) -> Result<String> {
    let name = name::normal(&name)?;
    if name == DEFAULT_IMAGE {
        return Err(Error::bad_request("cannot delete the image default: it is a part of Ramet"));
    }
    let lock = store::lock(&daemon).await;
    let images = named(&daemon, &name)?;
    if images.is_empty() && name != DEBIAN_IMAGE {
        return Err(absent(&name));
    }
    daemon.database.delete_images(&images)?;
    store::sweep(&daemon, &lock).await.context(format!("cannot delete {name}"))?;
    Ok(name)
}

/// Drops the oldest image that can be fetched again and that nothing links to. False if there is none.
pub async fn evict_one(daemon: &Daemon) -> Result<bool> {
    let lock = store::lock(daemon).await;
    let images = daemon.database.images()?;
    let names_of = |id: &str| images.iter().filter(|image| image.id == id).cloned().collect::<Vec<_>>();
    let spare = images
        .iter()
        .filter(|image| !store::is_in_use(&daemon.home, &image.id))
        .map(|image| names_of(&image.id));
    let can_return =
        |names: &Vec<ImageRecord>| names.iter().all(|image| image.details.origin != ImageOrigin::Imported);
    let names = spare.into_iter().find(can_return).unwrap_or_default();
    daemon.database.delete_images(&names)?;
    names.iter().for_each(|image| crate::log(format_args!("the image {} was evicted", image.name)));
    Ok(store::sweep(daemon, &lock).await? || !names.is_empty())
}

fn absent(name: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no image {name}; `ramet image list` shows them"))
}

pub fn built_in(name: &str) -> ImageRecord {
    let details = Details { origin: ImageOrigin::BuiltIn, ..Details::default() };
    ImageRecord { name: name.to_owned(), details, ..ImageRecord::default() }
}

fn describe(daemon: &Daemon, image: ImageRecord) -> Image {
    let blocks = store::metadata(&daemon.home, &image.id).map_or(0, |file| file.blocks());
    into_api(image, blocks)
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
