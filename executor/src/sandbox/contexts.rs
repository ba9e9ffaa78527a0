//! Contexts: further interpreters in a sandbox, each with its own cells and variables.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use oncevm_image::Recipe;
use oncevm_protocol::{Program, Request};
use serde::{Deserialize, Serialize};

use super::Sandbox;
use crate::admission::queue::{Lock, Slot};
use crate::guest::refused;
use crate::images::catalog::runs_language;
use crate::images::setup::{context_runner_directory, environment, runner_of};
use crate::job::user::blame_request;
use crate::scheduler::{Scheduler, block_on};
use crate::{Error, Job, lock};

const MAX_CONTEXTS: usize = 64;

/// The built-in images whose runners can start in any image that has their interpreter.
static LANGUAGES: LazyLock<Vec<Recipe>> = LazyLock::new(|| {
    let is_language = |recipe: &Recipe| {
        let language = recipe.language.as_ref().filter(|_| !recipe.name.contains('@'));
        language.is_some_and(|it| it.context.is_some() && !it.interpreters.is_empty())
    };
    Recipe::builtins().into_iter().filter(is_language).collect()
});

/// A request for a [`Context`]. What it leaves out is the sandbox's.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct ContextSpec {
    /// `python`, `javascript`, `typescript`, `ruby` or `bash`, or an alias.
    language: Option<String>,
    /// Where its interpreter starts: absolute, or relative to `/workspace`.
    cwd: Option<String>,
    /// Who runs it.
    user: Option<String>,
}

/// An interpreter in a [`Sandbox`], whose cells share their variables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Context {
    /// What a cell names it by. Zero is the image's own interpreter.
    pub id: u32,
    /// The language of its cells.
    pub language: String,
    /// Where its interpreter starts, if not in `/workspace`.
    pub cwd: Option<String>,
    /// Who runs it, if not the image's user.
    pub user: Option<String>,
    /// How many cells it has begun since it was made or restarted.
    pub cells: u64,
    /// Whether it is the one for cells that name only their language.
    pub is_default: bool,
}

/// What a copy of the sandbox inherits.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct InheritedContexts {
    main_cells: u64,
    further: Vec<Context>,
}

pub(super) struct Contexts {
    state: Mutex<State>,
    /// Held while one is made, and during a save.
    creating: Lock,
}

#[derive(Default)]
struct State {
    main_cells: u64,
    /// Each with the lock that its running cell holds.
    further: BTreeMap<u32, (Context, Arc<Lock>)>,
}

impl ContextSpec {
    /// For a language or its alias. The sandbox's image must have that interpreter on its `PATH`.
    pub fn new(language: impl Into<String>) -> Self {
        Self { language: Some(language.into()), ..Self::default() }
    }

    /// Like [`Job::cwd`].
    pub fn cwd(self, directory: impl Into<String>) -> Self {
        Self { cwd: Some(directory.into()), ..self }
    }

    /// Like [`Job::user`].
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }
}

impl Contexts {
    pub(super) fn new() -> Self {
        Self { state: Mutex::default(), creating: Lock::new() }
    }

    pub(super) fn inherited(&self) -> InheritedContexts {
        let state = lock(&self.state);
        let further = state.further.values().map(|(context, _)| context.clone()).collect();
        InheritedContexts { main_cells: state.main_cells, further }
    }

    pub(super) fn adopt(&self, InheritedContexts { main_cells, further }: InheritedContexts) {
        let further = further.into_iter().map(|it| (it.id, (it, Arc::new(Lock::new())))).collect();
        *lock(&self.state) = State { main_cells, further };
    }

    /// A context other than zero, and its lock.
    pub(super) fn find(&self, id: u32) -> Result<(Context, Arc<Lock>), Error> {
        let missing = || refused(ErrorKind::NotFound, "there is no such context");
        lock(&self.state).further.get(&id).cloned().ok_or_else(missing)
    }

    pub(super) fn count_cells(&self, id: u32, change: impl FnOnce(u64) -> u64) {
        let State { main_cells, further } = &mut *lock(&self.state);
        let count = further.get_mut(&id).map(|(context, _)| &mut context.cells);
        if let Some(count) = count.or((id == 0).then_some(main_cells)) {
            *count = change(*count);
        }
    }
}

/// The built-in image of a context's language.
pub(super) fn language(name: &str) -> Result<&'static Recipe, Error> {
    LANGUAGES.iter().find(|it| !name.contains('@') && it.answers_to(name)).ok_or_else(|| {
        let known = Vec::from_iter(LANGUAGES.iter().map(|it| &*it.name)).join(", ");
        Error::invalid("language", format!("{:?} has no cells; {known} do", format!("{name:.64}")))
    })
}

impl Sandbox {
    /// Adds an interpreter, which starts at its first [cell](Job::context). Cells of different
    /// contexts run at the same time.
    ///
    /// ```no_run
    /// use oncevm_executor::{ContextSpec, Executor, Job, SandboxSpec};
    ///
    /// let sandbox = Executor::builder().start()?.sandbox(SandboxSpec::new("dev"))?;
    /// let node = sandbox.create_context(ContextSpec::new("javascript"))?.id;
    /// sandbox.run(Job::cell("const n = 21").context(node))?;
    /// assert_eq!(sandbox.run(Job::cell("n * 2").context(node))?.result, Some(42.into()));
    /// # Ok::<(), oncevm_executor::Error>(())
    /// ```
    pub fn create_context(&self, spec: ContextSpec) -> Result<Context, Error> {
        let _turn = block_on(self.contexts.creating.acquire(&Scheduler::Thread, None))?;
        self.open_context(spec, false)
    }

    /// The context for cells that name only their language. It is made on first use.
    pub fn default_context(&self, name: &str) -> Result<Context, Error> {
        let recipe = language(name)?;
        let is_wanted = |it: &Context| it.is_default && it.language == recipe.name;
        let main = self.main_context(recipe).filter(|_| self.takes_cell_options());
        let find = || self.contexts.inherited().further.into_iter().find(is_wanted);
        if let Some(context) = main.or_else(find) {
            return Ok(context);
        }
        let _turn = block_on(self.contexts.creating.acquire(&Scheduler::Thread, None))?;
        find().map_or_else(|| self.open_context(ContextSpec::new(name), true), Ok)
    }

    /// Lists the contexts, oldest first.
    pub fn contexts(&self) -> Vec<Context> {
        let main = LANGUAGES.iter().find_map(|recipe| self.main_context(recipe));
        main.into_iter().chain(self.contexts.inherited().further).collect()
    }

    /// Kills a context's interpreter, also during a cell. Its next cell starts a new one.
    pub fn restart_context(&self, id: u32) -> Result<(), Error> {
        let _active = self.activity.begin()?;
        self.session.call(Request::ResetContext { context: id, removes: false })?;
        self.contexts.count_cells(id, |_| 0);
        Ok(())
    }

    /// Kills a context's interpreter, and forgets the context. Context zero is only restarted.
    pub fn remove_context(&self, id: u32) -> Result<(), Error> {
        let _active = self.activity.begin()?;
        self.session.call(Request::ResetContext { context: id, removes: true })?;
        self.contexts.count_cells(id, |_| 0);
        lock(&self.contexts.state).further.remove(&id);
        Ok(())
    }

    /// Waits until no cell runs, and keeps new ones from starting.
    pub(super) async fn lock_runners(&self, scheduler: &Scheduler) -> Result<Vec<Slot>, Error> {
        let mut slots = Vec::from_iter(self.contexts.creating.acquire(scheduler, None).await?);
        let further = Vec::from_iter(lock(&self.contexts.state).further.values().cloned());
        for turn in further.iter().map(|(_, turn)| &**turn).chain([&self.runner_lock]) {
            slots.extend(turn.acquire(scheduler, None).await?);
        }
        Ok(slots)
    }

    fn takes_cell_options(&self) -> bool {
        self.recipe().language.as_ref().is_some_and(|it| it.context.is_some())
    }

    /// Context zero, if the image runs cells of this language.
    fn main_context(&self, language: &Recipe) -> Option<Context> {
        let runs_cells = runner_of(self.recipe()).is_some_and(|it| it.cells.is_some());
        (runs_cells && runs_language(self.recipe(), &language.name)).then(|| Context {
            id: 0,
            language: language.name.clone(),
            cwd: self.settings.cwd.clone(),
            user: self.settings.user.clone(),
            cells: lock(&self.contexts.state).main_cells,
            is_default: self.takes_cell_options(),
        })
    }

    fn open_context(&self, spec: ContextSpec, is_default: bool) -> Result<Context, Error> {
        let (_active, others) = (self.activity.begin()?, self.contexts());
        let own = others.first().filter(|it| it.id == 0).map(|it| it.language.clone());
        let name = spec.language.or(own).ok_or_else(|| Error::invalid("language", "give one"))?;
        let recipe = language(&name)?;
        if others.len() >= MAX_CONTEXTS {
            let problem = format!("there are {MAX_CONTEXTS} contexts; remove some");
            return Err(refused(ErrorKind::QuotaExceeded, problem));
        }
        let job = Job {
            user: spec.user.or_else(|| self.settings.user.clone()),
            cwd: spec.cwd.or_else(|| self.settings.cwd.clone()),
            ..Job::default()
        };
        job.check_user_and_cwd()?;
        if others.iter().all(|it| it.id == 0 || it.language != recipe.name) {
            self.check_interpreter(recipe)?;
            self.put_runner(recipe)?;
        }
        let (id, program) = (self.session.number(), job.apply_user_and_cwd(Program::default()));
        self.session.call(Request::OpenContext(id, program)).map_err(blame_request)?;
        let Job { user, cwd, .. } = job;
        let context =
            Context { id, language: recipe.name.clone(), cwd, user, cells: 0, is_default };
        lock(&self.contexts.state).further.insert(id, (context.clone(), Arc::new(Lock::new())));
        Ok(context)
    }

    fn check_interpreter(&self, recipe: &Recipe) -> Result<(), Error> {
        let program = recipe.language.as_ref().map_or("", |it| &it.command[0]);
        let of_image = environment(self.recipe(), self.settings.base.volume.as_ref());
        let path = self.settings.env.get("PATH").unwrap_or(&of_image["PATH"]);
        if path.split(':').any(|it| self.details(None, Path::new(it).join(program)).is_ok()) {
            return Ok(());
        }
        self.session.check()?;
        let problem =
            format!("{} needs {program}, which is not on the sandbox's PATH", recipe.name);
        Err(Error::invalid("language", problem))
    }

    fn put_runner(&self, language: &Recipe) -> Result<(), Error> {
        let directory = context_runner_directory(language);
        let mut writer = self.session.staged_writer_as(Some("0:0"));
        for (name, text) in runner_of(language).into_iter().flat_map(|it| it.files()) {
            writer.bytes(&Path::new(&directory).join(name), None, text.as_bytes())?;
        }
        writer.commit()
    }
}
