//! Reads a Dockerfile, or a list of steps, and plans the stages that its target needs.

pub(crate) mod chmod;
mod expand;
mod file;
mod instruction;
mod lines;
mod mount;
pub(crate) mod patterns;
mod plan;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use file::{Dockerfile, decode};
pub(crate) use lines::Problem;
pub(crate) use mount::{Mount, MountKind};
pub(crate) use plan::{Action, Copy, Origin, Run, Stage, Step, plan};
pub use steps::BuildStep;
