//! Builds an image from a Dockerfile or a list of steps.
//!
//! Each step that changes files gives a layer, which is a tar file in the store's build cache. The
//! host applies layers to a tree, as it does those of any untrusted image. It does `COPY` itself,
//! and packs the tree for each `RUN`, which a VM carries out.

mod base;
mod builder;
mod context_archive;
mod copy;
mod definition;
mod host;
mod layer;
mod run;
mod selection;

pub use context_archive::unpack_context;
pub use definition::{BuildDefinition, BuildSource};
pub use host::{BaseImage, BuildHost, StepCommand, StepMount};
