//! `oncevm image`.

mod dockerfile;

use std::cell::OnceCell;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use oncevm_executor::{Error, Executor};
use oncevm_image::{Changed, Guests, Image, Recipe, Reference, Store, Task};
use serde_json::{Value, json};

use crate::output::print_line;
use crate::progress::ProgressBars;

pub(crate) const EXAMPLES: &str = "\
Examples:
  oncevm image build python-data
  oncevm image build perl.toml
  oncevm image build docker://python:3.13-slim --fresh
  oncevm image build --dockerfile Dockerfile --name app --egress pypi.org,files.pythonhosted.org .
  oncevm image list
  oncevm image inspect python
  oncevm image export python python.tar
  oncevm image import python.tar
  oncevm image remove perl
  oncevm image prune --dry-run";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Build images and their snapshots, unless they are already built
    Build(Box<Build>),
    /// List the stored images, and the built-in ones that are not built yet
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print an image's digest, size and recipe as JSON
    Inspect {
        /// A name or digest
        image: String,
    },
    /// Write a built image and the guest kernel to a file, and print the file's digest
    Export {
        /// A name or digest
        image: String,
        /// The tar file to write
        file: PathBuf,
    },
    /// Verify and store an exported image. This host makes its own snapshot on first use
    Import {
        /// The file that export wrote
        file: PathBuf,
        /// Reject the file unless it has the digest that export printed
        #[arg(long)]
        digest: Option<String>,
    },
    /// Remove images with their snapshots
    Remove {
        /// Names or digests
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Remove leftover files and unused caches. Nothing that is in use is removed
    Prune {
        /// Remove snapshots, package volumes, cached build steps and old kernels unused for this many days
        #[arg(long, default_value_t = 14)]
        days: u32,
        /// Only print what would be removed
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Build {
    /// The names of built-in or stored images, recipe files, or docker://REFERENCE
    #[arg(value_name = "NAME|FILE", required_unless_present_any = ["all", "dockerfile"])]
    recipes: Vec<String>,
    /// Build every built-in image
    #[arg(long)]
    all: bool,
    /// Rebuild the root disk, from current packages or the registry's current image
    #[arg(long)]
    fresh: bool,
    /// Rebuild the kernel, after its source was updated
    #[arg(long)]
    fresh_kernel: bool,
    /// Build the kernel and the root disk only, which needs KVM only for steps that run in a VM
    #[arg(long)]
    no_snapshot: bool,
    /// Also build the disk of compilers that packages with native code would need
    #[arg(long)]
    build_tools: bool,
    #[command(flatten)]
    flags: dockerfile::Flags,
}

pub(crate) fn execute(command: Command) -> Result<()> {
    let store = Store::open(Store::default_path()?)?;
    match command {
        Command::Build(arguments) => build(&store, &arguments),
        Command::List { json } => list(&store, json),
        Command::Inspect { image } => {
            let found = stored(&store, &image)?;
            let mut description = summary(&found);
            description["root_disk"] = json!(found.root_disk().to_string_lossy());
            description["root_digest"] = json!(found.root_digest());
            description["recipe"] = json!(found.recipe());
            print_line(format_args!("{description:#}"))
        }
        Command::Export { image, file } => {
            print_line(store.export(&stored(&store, &image)?, &file, &ProgressBars::default())?)
        }
        Command::Import { file, digest } => {
            let image = store.import(&file, digest.as_deref(), &ProgressBars::default())?;
            print_line(format_args!("{} {}", image.name(), image.digest()))
        }
        Command::Remove { images } => {
            for image in &images {
                store.remove(&stored_name(&store, image))?;
            }
            Ok(())
        }
        Command::Prune { days, dry_run } => prune(&store, days, dry_run),
    }
}

fn stored(store: &Store, name: &str) -> Result<Image> {
    store.find(&stored_name(store, name))?.with_context(|| not_stored(name))
}

/// Resolves an alias such as `py`, unless a stored image has that name.
fn stored_name(store: &Store, name: &str) -> String {
    let builtin = Recipe::builtin(name).filter(|_| matches!(store.find(name), Ok(None)));
    builtin.map_or_else(|| name.into(), |recipe| recipe.name)
}

fn not_stored(name: &str) -> String {
    format!("no image named {name:?} is stored; `oncevm image list` lists the images")
}

fn build(store: &Store, arguments: &Build) -> Result<()> {
    match &arguments.flags.dockerfile {
        Some(file) => return arguments.flags.build(file, arguments),
        None => arguments.flags.check_unused()?,
    }
    let mut recipes = if arguments.all { Recipe::builtins() } else { Vec::new() };
    for name in &arguments.recipes {
        recipes.push(recipe(store, name)?);
    }
    // First, so that an unusable KVM is reported before minutes of building.
    let executor = LazyExecutor::default();
    if !arguments.no_snapshot {
        executor.get()?;
    }

    let bars = ProgressBars::default();
    if let Some(first) = recipes.first().filter(|_| arguments.fresh_kernel) {
        store.rebuild_kernel_for_vcpus(first.machine.vcpus, &bars)?;
    }
    for recipe in &recipes {
        store.kernel_for_vcpus(recipe.machine.vcpus, &bars)?;
        // Keep a stored image of the same recipe, or a build would replace an imported disk.
        let stored = store.find(&recipe.name).ok().flatten();
        let image = match stored.filter(|image| !arguments.fresh && image.recipe() == recipe) {
            Some(image) => image,
            None if arguments.fresh => store.rebuild_with(recipe, &bars, &executor)?,
            None => store.build_with(recipe, &bars, &executor)?,
        };
        match recipe.build_tools().filter(|_| arguments.build_tools) {
            Some(tools) if arguments.fresh => _ = store.rebuild_with(&tools, &bars, &executor)?,
            Some(tools) => _ = store.build_with(&tools, &bars, &executor)?,
            None => {}
        }
        if !arguments.no_snapshot {
            executor.get()?.prepare(image.name())?;
        }
        print_line(format_args!("{} {}", image.name(), image.digest()))?;
    }
    Ok(())
}

/// Started on first use, since many root disks are built without KVM.
#[derive(Default)]
struct LazyExecutor(OnceCell<Executor>);

impl LazyExecutor {
    fn get(&self) -> Result<&Executor, Error> {
        if let Some(executor) = self.0.get() {
            return Ok(executor);
        }
        let started =
            Executor::builder().progress(ProgressBars::default()).on_warning(|_| {}).start()?;
        Ok(self.0.get_or_init(|| started))
    }
}

impl Guests for LazyExecutor {
    fn run(
        &self,
        task: &Task<'_>,
        apply: &mut dyn FnMut(&Path, Changed<'_>) -> io::Result<()>,
    ) -> Result<(), oncevm_image::Error> {
        let executor = self.get().map_err(|error| oncevm_image::Error::Build {
            action: "run a step in a VM".into(),
            detail: error.to_string(),
        })?;
        Guests::run(executor, task, apply)
    }
}

fn recipe(store: &Store, name: &str) -> Result<Recipe> {
    if Reference::without_scheme(name).is_some() {
        return Ok(Reference::parse(name).map_err(anyhow::Error::msg)?.recipe());
    }
    if name.contains('/') || name.to_lowercase().ends_with(".toml") || Path::new(name).is_file() {
        return Ok(Recipe::from_file(name)?);
    }
    match (store.find(name), Recipe::builtin(name)) {
        (Ok(Some(image)), _) if image.recipe().shown_name() != image.name() => {
            recipe(store, image.recipe().shown_name())
        }
        (Ok(Some(image)), _) if !image.is_builtin() => Ok(image.recipe().clone()),
        (Ok(_) | Err(oncevm_image::Error::Damaged { .. }), Some(recipe)) => Ok(recipe),
        (Err(error), _) => Err(error.into()),
        _ => bail!("{name:?} is not a recipe file, and {}", not_stored(name)),
    }
}

fn prune(store: &Store, days: u32, dry_run: bool) -> Result<()> {
    let unused_for = Duration::from_secs(u64::from(days) * 24 * 3600);
    let pruned = if dry_run { store.prunable(unused_for)? } else { store.prune(unused_for)? };
    for item in &pruned {
        let path = item.path.strip_prefix(store.path()).unwrap_or(&item.path).display();
        print_line(format_args!("{:<8} {:>6} MiB  {path}", item.kind, item.size_bytes >> 20))?;
    }
    let total = pruned.iter().map(|item| item.size_bytes).sum::<u64>() >> 20;
    print_line(format_args!("{} {total} MiB", if dry_run { "Would free" } else { "Freed" }))
}

fn summary(image: &Image) -> Value {
    json!({
        "name": image.name(),
        "description": image.recipe().description,
        "builtin": image.is_builtin(),
        "digest": image.digest(),
        "size_bytes": image.size_bytes(),
    })
}

fn list(store: &Store, as_json: bool) -> Result<()> {
    let mut rows: Vec<Value> = store.list()?.iter().map(summary).collect();
    for Recipe { name, description, .. } in Recipe::builtins() {
        if rows.iter().all(|row| row["name"] != name) {
            rows.push(json!({
                "name": name, "description": description, "builtin": true,
                "digest": null, "size_bytes": null,
            }));
        }
    }
    if as_json {
        return print_line(Value::Array(rows));
    }
    let line = |[name, digest, size, text]: [&str; 4]| {
        let text = text.replace(char::is_control, " ");
        print_line(format_args!("{name:<20} {digest:<19.19} {size:>8}  {text}"))
    };
    line(["NAME", "DIGEST", "SIZE", "DESCRIPTION"])?;
    for row in &rows {
        let text = |field: &str| row[field].as_str().unwrap_or("not built");
        let size = row["size_bytes"].as_u64().map(|bytes| format!("{} MiB", bytes >> 20));
        line([text("name"), text("digest"), &size.unwrap_or_default(), text("description")])?;
    }
    Ok(())
}
