//! Prepares the disks of a `RUN`, and keeps what it leaves in its cache mounts.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::copy::LayerWriter;
use super::layer::{self, Layer};
use super::selection::{Files, Selected};
use super::{BuildDefinition, BuildHost, StepCommand, StepMount};
use crate::dockerfile::{Mount, MountKind, Run};
use crate::error::Context;
use crate::root::erofs;
use crate::root::foreign::accounts;
use crate::root::tree::{Attributes, Tree};
use crate::{Error, Recipe, Silent, Store, digest};

const CACHE: &str = "mount";
/// The two blocks of zeros that end a tar file.
const EMPTY_TAR_BYTES: u64 = 1024;

pub(super) struct RunStep<'a> {
    pub(super) store: &'a Store,
    pub(super) definition: &'a BuildDefinition,
    pub(super) run: &'a Run,
    pub(super) root: &'a Tree,
    pub(super) base: Option<&'a Recipe>,
    /// For each mount, what it takes from the context or from a stage.
    pub(super) sources: &'a [Option<(Files<'a>, Selected)>],
}

impl RunStep<'_> {
    /// Writes the command's changes to the root into `layer`.
    pub(super) fn execute(&self, host: &mut dyn BuildHost, layer: &mut File) -> io::Result<()> {
        let temp = self.store.temp_dir().map_err(io::Error::other)?;
        let (work, run) = (temp.path(), self.run);
        let account = accounts::account(self.root, &run.user)?;
        let mut env = run.env.clone();
        env.entry("HOME".into()).or_insert(account.home);

        let inputs = Tree::new(work.join("inputs"));
        let staged = tempfile::tempfile_in(work)?;
        let mut writer = LayerWriter::new(staged.try_clone()?, &inputs);
        let (mut mounts, mut kept_inputs) = (Vec::new(), Vec::new());
        for (index, (mount, source)) in run.mounts.iter().zip(self.sources).enumerate() {
            let Mount { is_writable, owner, mode, .. } = *mount;
            let mounted = match (mount.kind, source) {
                (MountKind::Tmpfs, _) => StepMount::Tmpfs(mount.size_bytes),
                (MountKind::Secret, _) => {
                    let Some(content) = self.definition.secrets.get(&mount.id) else { continue };
                    if let Some(name) = &mount.variable {
                        env.insert(name.clone(), as_variable(content, &mount.id)?);
                    }
                    StepMount::Secret { content, owner, mode }
                }
                (MountKind::Bind, source) => {
                    let (files, selected) = source.as_ref().expect("a bind mount has a source");
                    writer.place(*files, selected, &in_inputs(&index.to_string()))?;
                    StepMount::Input { name: index.to_string(), is_writable }
                }
                (MountKind::Cache, source) => {
                    let name = self.cache_name(mount);
                    match (self.store.cached(CACHE, &name).map(Layer::open), source) {
                        (Some(Ok(saved)), _) => saved.apply(&inputs, false)?,
                        (_, Some((files, it))) => writer.place(*files, it, &in_inputs(&name))?,
                        (_, None) => writer.dir(&in_inputs(&name), Attributes { owner, mode })?,
                    }
                    if is_writable && !kept_inputs.contains(&name) {
                        kept_inputs.push(name.clone());
                    }
                    StepMount::Input { name, is_writable }
                }
            };
            mounts.extend((!mount.target.is_empty()).then(|| (mount.target.clone(), mounted)));
        }
        if let Some((path, text)) = &run.script {
            writer.text(&in_inputs("script"), text, 0o755)?;
            let input = StepMount::Input { name: "script".into(), is_writable: false };
            mounts.push(((*path).into(), input));
        }
        mounts.sort_by(|(a, _), (b, _)| Path::new(a).cmp(Path::new(b)));
        writer.finish()?;
        layer::apply(&staged, &inputs, false)?;

        let [root_disk, inputs_disk] = ["root.erofs", "inputs.erofs"].map(|it| work.join(it));
        erofs::pack_with_times(self.root, work, &root_disk).map_err(io::Error::other)?;
        erofs::pack_with_times(&inputs, work, &inputs_disk).map_err(io::Error::other)?;
        let command = StepCommand {
            root_disk: &root_disk,
            inputs_disk: &inputs_disk,
            base: self.base,
            arguments: &run.arguments,
            env,
            working_dir: &run.working_dir,
            user: account.ids,
            groups: account.groups,
            mounts,
            kept_inputs,
            has_network: run.has_network,
        };
        let mut changes = tempfile::tempfile_in(work)?;
        host.run(&command, layer, &mut changes).map_err(io::Error::other)?;
        if changes.metadata()?.len() > EMPTY_TAR_BYTES {
            layer::apply(&changes, &inputs, true)?;
            for name in &command.kept_inputs {
                self.save_cache(name, &inputs, work).map_err(io::Error::other)?;
            }
        }
        Ok(())
    }

    /// A cache that is mounted for another owner or with another mode starts empty, as in Docker.
    fn cache_name(&self, Mount { id, owner, mode, .. }: &Mount) -> String {
        digest::file_name(&format!("{:?}", (&self.definition.cache_owner, id, owner, mode)))
    }

    fn save_cache(&self, name: &str, inputs: &Tree, work: &Path) -> Result<(), Error> {
        let (files, empty) = (Files::of_tree(inputs), Tree::new(work.join("nothing")));
        let write = |file| {
            let mut writer = LayerWriter::new(file, &empty);
            writer.place(
                files,
                &files.select_one(name).map_err(io::Error::other)?,
                &in_inputs(name),
            )?;
            writer.finish()
        };
        self.store.cached_or_made(
            (CACHE, name),
            true,
            &Silent,
            |_| Ok(()),
            |dir| {
                Layer::create(dir, |file| write(file).context("save a cache mount in", dir))
                    .map(drop)
            },
        )
    }
}

fn in_inputs(name: &str) -> PathBuf {
    Path::new("/").join(name)
}

fn as_variable(secret: &[u8], id: &str) -> io::Result<String> {
    let text = str::from_utf8(secret).ok().filter(|text| !text.contains('\0'));
    let problem =
        || io::Error::other(format!("the secret {id:?} is not text, as a variable must be"));
    text.map(String::from).ok_or_else(problem)
}
