//! Goes through the planned stages, and takes each step's layer from the cache or makes it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::rc::Rc;

use super::base::Base;
use super::copy::LayerWriter;
use super::definition::summary;
use super::layer::Layer;
use super::run::RunStep;
use super::selection::{Context, Files, Selected};
use super::{BuildDefinition, BuildHost, BuildSource};
use crate::dockerfile::{self, Action, MountKind, Origin, Stage, Step};
use crate::host::tools;
use crate::progress::Steps;
use crate::root::foreign::Unpacker;
use crate::root::tree::Tree;
use crate::{Container, Error, Image, Progress, Recipe, Store, TempDir, digest, recipe, root};

/// Raise this when the same step would now give another layer.
const BUILDER_VERSION: &str = "1";

impl Store {
    /// Builds the image that `definition` describes, and replaces any other of its name.
    pub fn build_layers(
        &self,
        definition: &BuildDefinition,
        host: &mut dyn BuildHost,
        progress: &dyn Progress,
    ) -> Result<Image, Error> {
        let (file, context) = (definition.read()?, definition.open_context()?);
        let check = |stages: &[Stage], is_final: bool| {
            let mut steps = stages.iter().flat_map(|stage| &stage.steps);
            steps.try_for_each(|step| match step.text.contains('$') && !is_final {
                true => Ok(()),
                false => definition.check_step(step, context.as_ref()).map(drop),
            })
        };
        check(&definition.first_plan(&file)?, false)?;
        tools::require(&[tools::MKFS])?;

        let mut bases = HashMap::new();
        let mut open = |name: &str| {
            let base = Base::open(host.base(name)?, definition.pulls, self, progress);
            let base = Rc::new(base.map_err(|error| error.to_string())?);
            bases.insert(name.to_owned(), base.clone());
            Ok(base.container.clone())
        };
        let (target, arguments) = (definition.target.as_deref(), &definition.arguments);
        let stages = dockerfile::plan(&file, target, arguments, Some(&mut open))
            .map_err(|problem| definition.refusal(problem))?;
        check(&stages, true)?;

        let mut builder = Builder {
            store: self,
            definition,
            context: context.as_ref(),
            host,
            progress,
            states: Vec::new(),
            work: self.temp_dir()?,
        };
        let (steps, mut number) = (Steps::new(progress), 0);
        let count: usize = stages.iter().map(|stage| stage.steps.len()).sum();
        for stage in &stages {
            builder.start(&stage.origin, &bases);
            for step in &stage.steps {
                number += 1;
                let label = format!("[{number}/{count}] {}", summary(step));
                builder.step(step, &label, &steps).map_err(|cause| {
                    let action =
                        format!("build {}: {}", definition.place(step.line), summary(step));
                    failure(action, cause)
                })?;
            }
        }
        builder.publish(&stages[stages.len() - 1].container, &steps)
    }
}

struct Builder<'a> {
    store: &'a Store,
    definition: &'a BuildDefinition,
    context: Option<&'a Context>,
    host: &'a mut dyn BuildHost,
    progress: &'a dyn Progress,
    /// One for each stage of the plan. The last is being built.
    states: Vec<State>,
    work: TempDir,
}

/// A stage's files so far.
#[derive(Default)]
struct State {
    base: Option<Rc<Base>>,
    /// Each with whether it has whiteouts.
    layers: Vec<(Rc<Layer>, bool)>,
    /// A digest of the base and the layers. So a step that runs again makes all later ones do so.
    id: String,
    /// It is made only if a step is not in the cache, and has this many of the layers.
    tree: Option<(Rc<Tree>, usize)>,
}

impl Builder<'_> {
    fn start(&mut self, origin: &Origin, bases: &HashMap<String, Rc<Base>>) {
        let state = match origin {
            Origin::Scratch => State::default(),
            Origin::Image(name) => State {
                id: bases[name].id.clone(),
                base: Some(bases[name].clone()),
                ..State::default()
            },
            Origin::Stage(parent) => {
                // Few parents are needed again, and such a one makes another tree.
                let State { base, layers, id, tree } = &mut self.states[*parent];
                State {
                    base: base.clone(),
                    layers: layers.clone(),
                    id: id.clone(),
                    tree: tree.take(),
                }
            }
        };
        self.states.push(state);
    }

    fn tree(&mut self, stage: usize) -> io::Result<Rc<Tree>> {
        let state = &mut self.states[stage];
        let (tree, applied) = match state.tree.take() {
            Some(made) => made,
            None => {
                let tree = Tree::new(tempfile::tempdir_in(self.work.path())?.keep());
                state
                    .base
                    .as_ref()
                    .map_or(Unpacker::new(&tree).map(drop), |it| it.unpack(&tree))?;
                (Rc::new(tree), 0)
            }
        };
        for (layer, has_whiteouts) in &state.layers[applied..] {
            layer.apply(&tree, *has_whiteouts)?;
        }
        Ok(state.tree.insert((tree, state.layers.len())).0.clone())
    }

    fn step(&mut self, step: &Step, label: &str, steps: &Steps) -> io::Result<()> {
        if self.host.is_cancelled() {
            return Err(io::Error::other("it was cancelled"));
        }
        let own_context = match &step.action {
            Action::Copy(copy) => copy.context.as_deref().map(Context::open).transpose(),
            _ => Ok(None),
        };
        let own_context = own_context.map_err(io::Error::other)?;
        let (context, current) = (own_context.as_ref().or(self.context), self.states.len() - 1);
        let (key, listed) = self.key(step, context).map_err(io::Error::other)?;

        let (store, progress) = (self.store, self.progress);
        let is_forced = step.is_forced || self.definition.ignores_cache;
        let (has_whiteouts, mut is_new) = (matches!(step.action, Action::Run(_)), false);
        let layer = store.cached_or_made(("step", &key), is_forced, progress, Layer::open, |dir| {
            steps.begin(label, None);
            let failed = |cause| Error::Io { action: String::new(), cause };
            let layer =
                Layer::create(dir, |it| self.write(step, context, listed, it).map_err(failed))?;
            // Before it is published, so that the cache has no layer that would be refused.
            self.tree(current)
                .and_then(|tree| layer.apply(&tree, has_whiteouts))
                .map_err(failed)?;
            is_new = true;
            Ok(())
        });
        let layer = layer.map_err(|error| match error {
            Error::Io { action, cause } if action.is_empty() => cause,
            other => io::Error::other(other),
        })?;
        let state = &mut self.states[current];
        match &mut state.tree {
            Some((_, applied)) if is_new => *applied += 1,
            _ => steps.begin(&format!("{label} (cached)"), None),
        }
        state.id = digest::of_parts([&state.id, &layer.digest].map(String::as_bytes));
        state.layers.push((Rc::new(layer), has_whiteouts));
        Ok(())
    }

    /// Also returns what each of [`sources_of`] takes from the context, which the key covers.
    fn key(&self, step: &Step, context: Option<&Context>) -> Result<(String, Listed), String> {
        let BuildDefinition { cache_owner, network_key, .. } = self.definition;
        let action = serde_json::to_string(&step.action).expect("an action is plain data");
        let state = &self.states[self.states.len() - 1];
        let mut parts = vec![BUILDER_VERSION.into(), cache_owner.clone(), state.id.clone(), action];
        if matches!(&step.action, Action::Run(run) if run.has_network) {
            parts.push(network_key.clone());
        }
        let mut listed = Vec::new();
        for (index, source) in sources_of(&step.action).into_iter().enumerate() {
            listed.push(match source {
                Source::Nothing => Vec::new(),
                Source::Stage(stage) => {
                    parts.push(self.states[stage].id.clone());
                    Vec::new()
                }
                Source::Context => {
                    let files = Files::of_context(context)?;
                    let selected = select(files, &step.action, index)?;
                    parts.push(files.fingerprint(&selected)?);
                    selected
                }
            });
        }
        Ok((digest::of_parts(parts.iter().map(String::as_bytes)), listed))
    }

    fn write(
        &mut self,
        Step { action, .. }: &Step,
        context: Option<&Context>,
        listed: Listed,
        mut file: File,
    ) -> io::Result<()> {
        let (current, wanted) = (self.states.len() - 1, sources_of(action));
        let root = self.tree(current)?;
        let mut trees = Vec::new();
        for source in &wanted {
            trees.push(if let Source::Stage(stage) = source {
                Some(self.tree(*stage)?)
            } else {
                None
            });
        }
        let mut sources = Vec::new();
        for (index, listed) in listed.into_iter().enumerate() {
            sources.push(match (&wanted[index], trees[index].as_deref().map(Files::of_tree)) {
                (_, Some(files)) => {
                    Some((files, select(files, action, index).map_err(io::Error::other)?))
                }
                (Source::Context, _) => {
                    Some((Files::of_context(context).map_err(io::Error::other)?, listed))
                }
                _ => None,
            });
        }
        match action {
            Action::CreateDir { path, owner } => {
                let mut writer = LayerWriter::new(file, &root).owned_by(owner)?;
                writer.create_dir(path.as_ref())?;
                writer.finish()
            }
            Action::Copy(copy) => {
                let sources = sources[0].as_ref().map(|(files, selected)| (*files, &**selected));
                LayerWriter::new(file, &root).copy(copy, sources, &self.work.path().join("archive"))
            }
            Action::Run(run) => {
                let one = |(files, mut selected): (_, Vec<_>)| Some((files, selected.pop()?));
                let sources = Vec::from_iter(sources.into_iter().map(|it| it.and_then(one)));
                let base = self.states[current].base.as_ref().and_then(|base| base.recipe());
                let (store, definition) = (self.store, self.definition);
                RunStep { store, definition, run, root: &root, base, sources: &sources }
                    .execute(self.host, &mut file)
            }
        }
    }

    fn publish(mut self, container: &Container, steps: &Steps) -> Result<Image, Error> {
        let (last, definition) = (self.states.len() - 1, self.definition);
        let state = &self.states[last];
        let recipe = recipe_of(definition, state);
        recipe
            .check()
            .map_err(|problem| Error::Definition { place: "the image".into(), problem })?;
        let settings = serde_json::to_string(container).expect("a configuration is plain data");
        let key =
            digest::of_parts([root::BUILDER_VERSION, &state.id, &settings].map(str::as_bytes));
        if let Some(image) = self.store.add_with_stored_disk(&recipe, &key)? {
            return Ok(image);
        }
        steps.begin("Packing the root disk", None);
        let tree = self.tree(last).map_err(|cause| failure("unpack the image".into(), cause))?;
        let (disk, inherited) = root::pack_container(&tree, container, self.work.path())?;
        self.store.add_new_disk(&recipe, &key, (&disk, inherited), &self.work)
    }
}

/// For each source of a step, what it takes from the context.
type Listed = Vec<Vec<Selected>>;

enum Source {
    Nothing,
    Context,
    Stage(usize),
}

/// A copy has one, and a command one for each mount.
fn sources_of(action: &Action) -> Vec<Source> {
    let source = |stage: Option<usize>, reads_context| match stage {
        Some(stage) => Source::Stage(stage),
        None if reads_context => Source::Context,
        None => Source::Nothing,
    };
    match action {
        Action::Copy(copy) => vec![source(copy.stage, !copy.sources.is_empty())],
        Action::Run(run) => {
            run.mounts.iter().map(|it| source(it.stage, it.kind == MountKind::Bind)).collect()
        }
        Action::CreateDir { .. } => Vec::new(),
    }
}

fn select(files: Files, action: &Action, index: usize) -> Result<Vec<Selected>, String> {
    match action {
        Action::Copy(copy) => files.select(copy),
        Action::Run(run) => Ok(vec![files.select_one(&run.mounts[index].source)?]),
        Action::CreateDir { .. } => Ok(Vec::new()),
    }
}

/// An image that starts from one of the store's keeps that one's language and machine.
fn recipe_of(definition: &BuildDefinition, state: &State) -> Recipe {
    let mut recipe = Recipe::for_container(&definition.name);
    if let Some(base) = state.base.as_ref().and_then(|base| base.recipe()) {
        let Recipe { machine, sandbox_env, grants, language, .. } = base.clone();
        recipe = Recipe { machine, sandbox_env, grants, language, ..recipe };
        recipe.machine.user = None;
    }
    if let Some(language) = &mut recipe.language {
        (language.aliases, language.interpreters, language.build_packages) = Default::default();
    }
    recipe.description = match definition.source {
        BuildSource::Steps(..) => "Built from a list of steps".into(),
        _ => "Built from a Dockerfile".into(),
    };
    let machine = &mut recipe.machine;
    machine.memory_mib = definition.memory_mib.unwrap_or(machine.memory_mib);
    machine.vcpus = definition.vcpus.unwrap_or(machine.vcpus);
    machine.scratch_mib = definition.scratch_mib.or(machine.scratch_mib);
    recipe.root.from = Some(recipe::Base::of_layers(state.id.clone()));
    recipe
}

fn failure(action: String, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::DiskFull { action },
        _ => Error::Build { action, detail: cause.to_string() },
    }
}
