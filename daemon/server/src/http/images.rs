//! The routes of images.

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::TryStreamExt;
use ramet_base::error::{Context, Error, Result};
use ramet_images::name_for_import;
use ramet_protocol::api::{DeletedImage, Empty, Image, ImageList, PullImage, Update};
use serde::Deserialize;
use utoipa_axum::routes;

use super::extract::{Body, Params, Query};
use super::updates::with_updates;
use crate::state::{Routes, Shared};

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ImportOptions {
    /// Default: the names in the archive, or else the image's id.
    name: Option<String>,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_images)).routes(routes!(pull_image)).routes(routes!(delete_image))
}

pub fn routes_with_queries() -> Routes {
    Routes::new().routes(routes!(import_image))
}

/// List the images.
#[utoipa::path(get, path = "/v1/images", responses((status = OK, body = ImageList)))]
async fn list_images(State(server): Shared) -> Result<Json<ImageList>> {
    Ok(Json(ImageList { images: server.engine.list_images()? }))
}

/// Pull an image, or bring it up to date. VMs keep the image that they were made from.
#[utoipa::path(
    post, path = "/v1/images/pull", request_body = PullImage,
    responses((status = OK, content((Image = "application/json"), (Update = "application/x-ndjson"))))
)]
async fn pull_image(
    State(server): Shared,
    headers: HeaderMap,
    Body(request): Body<PullImage>,
) -> Result<Response> {
    with_updates(&headers, |progress| async move { server.engine.pull_image(request, progress).await }).await
}

/// Import a `docker save` or OCI archive. The reply has an entry for each of its names.
#[utoipa::path(
    post, path = "/v1/images/import", params(ImportOptions), request_body(content(("application/x-tar"))),
    responses((status = OK, content((ImageList = "application/json"), (Update = "application/x-ndjson"))))
)]
async fn import_image(
    State(server): Shared,
    headers: HeaderMap,
    Query(options): Query<ImportOptions>,
    archive: axum::body::Body,
) -> Result<Response> {
    let name = options.name.as_deref().map(name_for_import).transpose()?;
    let archive = archive.into_data_stream().map_err(Error::bad_request);
    let upload = server.engine.upload_image(archive).await.context("cannot receive the archive")?;
    with_updates(&headers, |progress| async move {
        Ok(ImageList { images: server.engine.import_image(upload, name, progress).await? })
    })
    .await
}

/// Remove an image by its name, with each `/` as `%2F`, or all the names of an id. Its VMs and
/// snapshots stay whole.
#[utoipa::path(delete, path = "/v1/images/{name}", responses((status = OK, body = DeletedImage)))]
async fn delete_image(
    State(server): Shared,
    Params(name): Params<String>,
    _: Body<Empty>,
) -> Result<Json<DeletedImage>> {
    Ok(Json(DeletedImage { name: server.engine.delete_image(&name).await? }))
}
