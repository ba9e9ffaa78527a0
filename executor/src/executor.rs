use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use oncevm_image::{Progress, Silent, Store};
use oncevm_protocol::{JobFile, ToGuest};
use oncevm_vmm::Host;

use crate::conversation::{Inbox, Outbox, converse};
use crate::golden::{Blueprint, Golden};
use crate::instance::Instance;
use crate::output::Capture;
use crate::plan::{self, Plan};
use crate::reaper::Reaper;
use crate::watch::Watch;
use crate::{Attach, Ceilings, Error, Job, Mode, Run, Stream, catalog, outcome};

/// Settings for an [`Executor`].
pub struct Builder {
    store: Option<PathBuf>,
    progress: Box<dyn Progress>,
    ceilings: Ceilings,
}

impl Builder {
    /// The store's folder. By default `$ONCEVM_HOME`, or `oncevm` in the XDG data folder.
    pub fn store(self, path: impl Into<PathBuf>) -> Self {
        Self { store: Some(path.into()), ..self }
    }

    /// Hears of builds: a missing kernel, image or snapshot is made when it is first needed.
    pub fn progress(self, progress: impl Progress + 'static) -> Self {
        Self { progress: Box::new(progress), ..self }
    }

    /// The most that a job may ask for.
    pub fn ceilings(self, ceilings: Ceilings) -> Self {
        Self { ceilings, ..self }
    }

    /// Opens KVM and the store.
    pub fn start(self) -> Result<Executor, Error> {
        Ok(Executor(Arc::new(Shared {
            host: Host::open()?,
            store: Store::open(self.store.map_or_else(Store::default_path, Ok)?)?,
            progress: self.progress,
            ceilings: self.ceilings,
            goldens: Mutex::default(),
            reaper: Reaper::start()?,
        })))
    }
}

/// Runs jobs, each in a VM of its own. Clones share everything, and any thread may use one.
#[derive(Clone)]
pub struct Executor(Arc<Shared>);

struct Shared {
    host: Host,
    store: Store,
    progress: Box<dyn Progress>,
    ceilings: Ceilings,
    /// By the name that was asked for, in lower case.
    goldens: Mutex<HashMap<String, Arc<Golden>>>,
    reaper: Reaper,
}

impl Executor {
    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder { store: None, progress: Box::new(Silent), ceilings: Ceilings::default() }
    }

    /// Runs a job and waits for its end.
    pub fn run(&self, job: Job) -> Result<Run, Error> {
        self.run_attached(job, Attach::new())
    }

    /// Runs a job with live input, live output or a way to cancel it.
    pub fn run_attached(&self, job: Job, attach: Attach<'_>) -> Result<Run, Error> {
        let limits = self.0.ceilings.admit(&job, !attach.discards_output)?;
        let name = job.image.as_deref().or(job.language.as_deref()).unwrap_or_default();
        let golden = self.golden(name, false)?;
        let recipe = golden.image.recipe();
        if let (Some(language), Some(_)) = (&job.language, &job.image)
            && !catalog::runs_language(recipe, language)
        {
            let problem = format!("image {} does not run {language:?}", recipe.name);
            return Err(Error::invalid("language", problem));
        }
        let plan = Plan::new(&job, recipe)?;
        let id = plan::hex(&plan::entropy()?[..16]);

        let asked = Instant::now();
        let instance = Instance::restore(&golden).inspect_err(|_| self.forget(name))?;
        let restored = Instant::now();

        let mut outbox = Outbox::new(job.stdin.as_deref().unwrap_or_default(), attach.stdin);
        plan::push(&mut outbox.frames, &ToGuest::Seed { entropy: plan::entropy()?, answer: false });
        plan.frames(&limits, outbox.has_stdin(), &mut outbox.frames);
        let capture = |stream| Capture::new(stream, limits.output_bytes, !attach.discards_output);
        let is_function = job.effective_mode() == Mode::Function;
        let mut inbox = Inbox {
            outputs: [Stream::Stdout, Stream::Stderr].map(capture),
            listener: attach.listener,
            expected: is_function.then_some((JobFile::Result, limits.result_bytes)),
            collected: Vec::new(),
            error_report: Vec::new(),
        };
        let watch = Watch::start(&instance, limits.wall, limits.cpu, attach.cancel.as_ref());
        let may_block = inbox.listener.is_some() || attach.stdin.is_some();
        let talk = || converse(&instance.channel, &watch, outbox, &mut inbox);
        let end = if may_block { watch.guard(talk)? } else { talk() };
        let (ran, cpu) = (restored.elapsed(), instance.cpu_time());

        let mut run = outcome::judge(id, golden.image.digest(), end, inbox, &instance);
        run.usage.restore_ms = milliseconds(restored - asked);
        run.usage.run_ms = milliseconds(ran);
        run.usage.cpu_ms = milliseconds(cpu);
        self.0.reaper.dispose(instance);
        Ok(run)
    }

    /// Makes whatever the image or language of this name still lacks, checks its snapshot in full,
    /// and returns the image's digest. From then on this executor runs that version of the image.
    pub fn prepare(&self, name: &str) -> Result<String, Error> {
        self.forget(name);
        Ok(self.golden(name, true)?.image.digest().to_owned())
    }

    /// The language of a source file, by its extension or else by its shebang.
    pub fn language_of(&self, path: &Path, source: &[u8]) -> Result<Option<String>, Error> {
        catalog::language_of(&self.0.store, path, source)
    }

    fn golden(&self, name: &str, verify: bool) -> Result<Arc<Golden>, Error> {
        let Shared { host, store, progress, .. } = &*self.0;
        let name = name.to_lowercase();
        if let Some(golden) = self.goldens().get(&name) {
            return Ok(golden.clone());
        }
        // Builds take their own locks in the store, so other images stay usable meanwhile.
        let image = catalog::find(store, &name, &**progress)?;
        let blueprint = Blueprint::new(host, store, image, &**progress)?;
        let golden = Arc::new(Golden::open_or_build(blueprint, verify, &**progress)?);
        Ok(self.goldens().entry(name).or_insert(golden).clone())
    }

    fn forget(&self, name: &str) {
        self.goldens().remove(&name.to_lowercase());
    }

    fn goldens(&self) -> std::sync::MutexGuard<'_, HashMap<String, Arc<Golden>>> {
        self.0.goldens.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

impl fmt::Debug for Executor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Executor")
            .field("store", &self.0.store.path())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Builder").field("store", &self.store).finish_non_exhaustive()
    }
}
