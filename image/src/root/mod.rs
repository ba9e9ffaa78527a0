//! Builds a root disk: unpack its base, complete the system, prepare it, pack it.

mod apt;
mod bytecode;
mod conda;
mod container;
pub(crate) mod debian;
mod debian_base;
mod download;
pub(crate) mod erofs;
pub(crate) mod foreign;
mod jail;
mod steps;
mod system;
pub(crate) mod tree;

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::error::Context;
use crate::host::{files, tools};
use crate::progress::Steps;
use crate::recipe::{Binary, Inherited};
use crate::{Changed, Error, Guests, Recipe, Root, digest};
pub(crate) use container::{make_empty_system, pack_container};
use foreign::Source;
use tree::Tree;

/// Raise this when the same `[root]` section would now give a different disk.
pub(crate) const BUILDER_VERSION: &str = "3";

/// The inputs of a root disk build.
pub(crate) struct Plan<'a> {
    pub(crate) recipe: &'a Recipe,
    /// Plans with equal keys can share a disk.
    pub(crate) key: String,
    source: Option<Source<'a>>,
    guests: Option<&'a dyn Guests>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(recipe: &'a Recipe, guests: Option<&'a dyn Guests>) -> Result<Self, Error> {
        let refuse = |problem| Error::Recipe { origin: recipe.name.clone(), problem };
        // A recipe's fields are public, so it may have changed since it was loaded and checked.
        recipe.check().map_err(refuse)?;
        let Recipe { root, machine, env, .. } = recipe;
        if guests.is_none() && !root.steps.is_empty() {
            let problem = "root.steps need a VM: use `oncevm image build`, or Store::build_with";
            return Err(refuse(problem.into()));
        }
        let source = root.from.as_ref().map(|base| Source::find(base, &recipe.name)).transpose()?;

        let mut parts = vec![BUILDER_VERSION.into(), json(root)];
        // The user decides a foreign root's accounts and modes, and steps see the variables.
        parts.extend(source.as_ref().map(|it| json(&(&it.fingerprint, machine.user))));
        parts.extend((!root.steps.is_empty()).then(|| json(env)));
        parts.extend(recipe.container.as_ref().map(json));
        let key = digest::of_parts(parts.iter().map(Vec::as_slice));
        Ok(Plan { recipe, key, source, guests })
    }

    /// Builds the disk in the directory `work`, and returns its path there.
    pub(crate) fn build(&self, work: &Path, steps: &Steps) -> Result<(PathBuf, Inherited), Error> {
        let Recipe { root, machine, .. } = self.recipe;
        let tree = Tree::new(work.join("root"));
        let mut inherited = Inherited::default();
        if let Some(source) = &self.source {
            tools::require(&[tools::MKFS])?;
            let container = source.unpack(&tree, work, steps)?;
            if self.recipe.container.is_some() {
                steps.begin("Packing the root disk", None);
                return pack_container(&tree, &container, work);
            }
            inherited = source.complete(machine.user, &container, &tree, steps)?;
            add_recipe_entries(root, &tree)?;
        } else {
            self.assemble_debian(&tree, work, steps)?;
        }
        root.owners.iter().try_for_each(|(path, owner)| tree.set_owner_below(path, *owner))?;
        if let Some(guests) = self.guests.filter(|_| !root.steps.is_empty()) {
            steps.begin("Running the build steps in a VM", None);
            steps::run(&inherited.apply_to(self.recipe), &root.steps, &tree, work, guests)?;
        }

        steps.begin("Packing the root disk", None);
        match self.source {
            Some(_) => system::empty_foreign_dirs(&tree, &[])?,
            None => system::empty_dirs(&tree)?,
        }
        if root.apt {
            // The init system would make it, and /var/lock leads there.
            files::set_mode(&tree.create_dir("/run/lock")?, 0o1777)?;
        }
        tree.normalize()?;
        let disk = work.join("root.erofs");
        erofs::pack(&tree, work, &disk)?;
        // Remove the tree before the flush, which would otherwise write it to disk too.
        files::remove(tree.path())?;
        Ok((disk, inherited))
    }

    /// In a VM of `guests` if there are any, and else on the host.
    fn install_with_apt(
        &self,
        tree: &Tree,
        work: &Path,
        steps: &Steps,
        guests: Option<&dyn Guests>,
    ) -> Result<(), Error> {
        apt::stage(&self.recipe.root, tree, work, steps)?;
        system::empty_dirs(tree)?;
        steps.begin("Installing Debian packages", None);
        match guests {
            Some(guests) => {
                let command = jail::with_clean_environment(&apt::command(&self.recipe.root, true));
                steps::run(self.recipe, &[command], tree, work, guests)?;
            }
            None => jail::run(tree, work, &apt::command(&self.recipe.root, false))?,
        }
        apt::finish(tree)
    }

    fn assemble_debian(&self, tree: &Tree, work: &Path, steps: &Steps) -> Result<(), Error> {
        let root = &self.recipe.root;
        tools::require(&[tools::CURL, tools::MKFS])?;
        // A VM is the slower of the two, and needs KVM.
        let guests = match jail::check_host(work) {
            Ok(()) => None,
            Err(refusal) => Some(self.guests.ok_or(refusal)?),
        };

        if root.apt {
            self.install_with_apt(tree, work, steps, guests)?;
        } else {
            debian_base::unpack(root, tree, work, steps)?;
            debian_base::strip_leftovers(tree)?;
        }
        if !root.conda.is_empty() {
            conda::install(&root.conda, &debian_base::glibc_version(tree)?, tree, work, steps)?;
        }
        steps.begin("Setting up the system", None);
        if root.apt { system::complete_installed(tree) } else { system::complete(tree) }?;
        add_recipe_entries(root, tree)?;
        let ldconfig = vec!["/usr/sbin/ldconfig".to_owned()];
        if let Some(guests) = guests {
            steps
                .begin("Preparing the root in a VM, since this host refuses user namespaces", None);
            let commands = [&ldconfig].into_iter().chain(&root.prepare);
            let commands = Vec::from_iter(commands.map(|it| jail::with_clean_environment(it)));
            return steps::run(self.recipe, &commands, tree, work, guests);
        }
        jail::run(tree, work, &ldconfig)?;
        // Caches that the steps fill may record file times, so they must see the final ones.
        tree.normalize()?;
        tree.expose_set_id_bits()?;
        for command in &root.prepare {
            steps.begin(&format!("Preparing the root with {}", command[0]), None);
            jail::run(tree, work, command)?;
        }
        Ok(())
    }
}

fn json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("a recipe is plain data")
}

fn add_recipe_entries(root: &Root, tree: &Tree) -> Result<(), Error> {
    root.directories.iter().try_for_each(|path| tree.create_dir(path).map(drop))?;
    root.files.iter().try_for_each(|(path, text)| tree.write(path, text))?;
    root.binaries.iter().try_for_each(|(path, binary)| copy_binary(binary, path.as_ref(), tree))?;
    root.symlinks.iter().try_for_each(|(path, target)| tree.symlink(path, target))
}

fn copy_binary(binary: &Binary, path: &Path, tree: &Tree) -> Result<(), Error> {
    let refuse = |detail: &str| Error::Build {
        action: format!("copy {} into the image", path.display()),
        detail: detail.into(),
    };
    let source = binary.source.as_ref();
    let source = source.ok_or_else(|| refuse("build this image from its recipe's file"))?;
    if tree.resolve(path)?.is_dir() {
        return Err(refuse("the image has a directory there"));
    }
    let mut file = File::open(source).context("open", source)?;
    let mode = if binary.executable { 0o755 } else { 0o644 };
    tree.apply(path, Changed::File(mode, &mut file)).context("write the image's", path)?;
    // Otherwise the disk would be stored under the wrong key.
    match digest::of_file(&tree.resolve(path)?)?.0 == binary.digest {
        true => Ok(()),
        false => Err(refuse("the file has changed since its recipe was read")),
    }
}
