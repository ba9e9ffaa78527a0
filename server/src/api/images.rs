//! The images that a tenant can use. Looking them up reads the store, which blocks.

use axum::Extension;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use oncevm_executor::ImageInfo;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::caller::Caller;
use crate::http::{Code, Json, JsonResult, Problem};
use crate::service::Shared;

/// The images that jobs can name.
#[derive(Serialize, JsonSchema)]
pub(super) struct Images {
    images: Vec<ImageInfo>,
}

pub(super) async fn list(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
) -> JsonResult<Images> {
    let images = spawn_blocking(move || service.executor.images_for(caller.tenant_name()));
    Ok(Json::new(&Images { images: images.await?? }))
}

pub(super) async fn describe(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    name: Result<Path<String>, PathRejection>,
) -> JsonResult<ImageInfo> {
    let Path(name) = name.map_err(|_| Problem::new(Code::UnknownImage, "invalid image name"))?;
    let image = spawn_blocking(move || service.executor.image_for(caller.tenant_name(), &name));
    Ok(Json::new(&image.await??))
}
