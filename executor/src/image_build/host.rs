//! Applies the executor's policy to a build: which images, grants and machine it may have.

use std::fs::File;
use std::time::Duration;

use oncevm_image::{
    BaseImage, BuildDefinition, BuildHost, Image, Machine as ImageMachine, Recipe, Reference,
    StepCommand, TempDir,
};

use super::request::{OutputListener, STORE_SCHEME, Settings};
use super::step_vm::{Failure, StepVm};
use crate::images::build_steps::BuildVms;
use crate::images::catalog;
use crate::images::golden::StepSnapshot;
use crate::scheduler::{Scheduler, block_on};
use crate::shared::Shared;
use crate::vm::VmFactory;
use crate::{Cancel, Error, Job, Machine, random};

const DEFAULT_MACHINE: Machine =
    Machine { memory_mib: Some(2048), vcpus: Some(1), disk_mib: Some(8192) };
const DEFAULT_STEP_TIME: Duration = Duration::from_secs(3600);

pub(super) struct Host<'a> {
    shared: &'a Shared,
    settings: &'a Settings,
    listener: Option<OutputListener>,
    /// It stands for the build in records of its grants' use.
    id: String,
    /// Opened for the first command that is not in the cache.
    snapshot: Option<(StepSnapshot, TempDir)>,
    /// Why the build stopped, if that was not its own fault. The image crate carries only text.
    failure: Option<Error>,
}

impl<'a> Host<'a> {
    pub(super) fn admit(
        shared: &'a Shared,
        settings: &'a Settings,
        listener: Option<OutputListener>,
        definition: &mut BuildDefinition,
    ) -> Result<Self, Error> {
        let Settings { machine, tenant, .. } = settings;
        machine.check()?;
        machine.check_ceilings(&shared.admission.tenants.ceilings(tenant), Machine::new())?;
        if settings.step_time.is_some_and(|limit| limit.is_zero()) {
            return Err(Error::invalid("step_time", "it must be more than zero"));
        }
        let host = Self {
            shared,
            settings,
            listener,
            id: random::new_id()?,
            snapshot: None,
            failure: None,
        };
        definition.network_key = shared.services.grants.describe(&host.granted(None, true)?.grants);
        definition.cache_owner.clone_from(tenant);
        (definition.memory_mib, definition.scratch_mib) = (machine.memory_mib, machine.disk_mib);
        definition.vcpus = machine.vcpus.map(|count| count as u8);
        shared.admission.spend(tenant)?;
        Ok(host)
    }

    pub(super) fn into_failure(self) -> Option<Error> {
        if self.is_cancelled() { Some(Error::Cancelled) } else { self.failure }
    }

    /// A job that holds a command's grants, and the variables that tell of them.
    fn granted(&self, base: Option<&Recipe>, has_network: bool) -> Result<Job, Error> {
        let grants = self.settings.grants.iter().filter(|_| has_network);
        let mut job = Job::default().tenant(&self.settings.tenant).grants(grants);
        self.shared.services.grants.admit(&mut job, base.unwrap_or(&Recipe::blank("scratch")))?;
        Ok(job)
    }

    fn find_base(&self, name: &str) -> Result<BaseImage, Error> {
        let is_same = |reference: &str| {
            let parsed = [reference, name].map(|it| Reference::parse(it).ok());
            reference == name || parsed[0].is_some() && parsed[0] == parsed[1]
        };
        let replaced = self.settings.replaced_bases.iter().rfind(|(it, _)| is_same(it));
        let name = replaced.map_or(name, |(_, image)| image);
        if let Some(name) = name.strip_prefix(STORE_SCHEME) {
            return Ok(BaseImage::Stored(self.stored(name)?.into()));
        }
        // As with Docker, an image that was built here comes before the registry's. A built-in one
        // does not, since a Dockerfile's `python` means another.
        let (Shared { provider, context, .. }, tenant) = (self.shared, &self.settings.tenant);
        let short = name.strip_suffix(":latest").unwrap_or(name);
        if let Some(image) = context.store.find(short).ok().flatten()
            && image.name() == short
            && !image.is_builtin()
            && provider.check_name(tenant, short).is_ok()
        {
            return Ok(BaseImage::Stored(image.into()));
        }
        let reference =
            Reference::parse(name).map_err(|problem| Error::invalid("image", problem))?;
        provider.check_name(tenant, &format!("{}{reference}", Reference::SCHEME))?;
        Ok(BaseImage::Registry(reference))
    }

    fn stored(&self, name: &str) -> Result<Image, Error> {
        let Shared { provider, context, admission, .. } = self.shared;
        provider.check_name(&self.settings.tenant, name)?;
        catalog::find(&context.store, name)?.build(context, &BuildVms { context, admission })
    }

    fn try_run(&mut self, command: &StepCommand, outputs: [&mut File; 2]) -> Result<(), Failure> {
        let (Shared { context, admission, services, .. }, settings) = (self.shared, self.settings);
        let (tenant, cancel) = (&settings.tenant, settings.cancel.as_ref());
        let job = self.granted(command.base, command.has_network)?;
        let (snapshot, _) = match &mut self.snapshot {
            Some(opened) => opened,
            none => {
                let work = context.store.temp_dir().map_err(Error::Image)?;
                let machine = machine_of(self.shared, settings);
                none.insert((
                    StepSnapshot::open_or_build(context, machine, tenant, work.path())?,
                    work,
                ))
            }
        };
        let guest = snapshot.guest(command.root_disk, command.inputs_disk)?;
        let (memory_mib, disk_mib) = (guest.memory_mib, guest.scratch_mib);
        let entering =
            admission.enter(&Scheduler::Thread, tenant, memory_mib.into(), disk_mib, cancel);
        let _permit = block_on(entering)?.ok_or(Error::Cancelled)?;
        let _disk = admission.reserve_scratch_disk(tenant, disk_mib)?;
        let factory = VmFactory::open(guest, &context.host, &context.store, &context.isolation)?;
        let vm = StepVm {
            instance: factory.restore()?.into(),
            access: services
                .grants
                .access(tenant, &job.grants, |it| it.run = Some(self.id.clone())),
            variables: job.env,
            time: settings.step_time.unwrap_or(DEFAULT_STEP_TIME),
            disk_bytes: u64::from(disk_mib.unwrap_or_default()) << 20,
            cancel,
        };
        vm.run(command, outputs, self.listener.as_mut())
    }
}

/// What a build has not asked for stays within its tenant's ceilings and share of the disk.
fn machine_of(shared: &Shared, Settings { machine, tenant, .. }: &Settings) -> ImageMachine {
    let ceilings = shared.admission.tenants.ceilings(tenant);
    let disk_ceiling = ceilings.disk_mib.min(shared.admission.disk_shares.installation_mib());
    let within =
        |default: Option<u32>, ceiling: u64| default.map(|it| ceiling.min(it.into()) as u32);
    let Machine { memory_mib, vcpus, disk_mib } = machine.or(Machine {
        memory_mib: within(DEFAULT_MACHINE.memory_mib, ceilings.memory_mib),
        disk_mib: within(DEFAULT_MACHINE.disk_mib, disk_ceiling),
        ..DEFAULT_MACHINE
    });
    let mut machine = ImageMachine::default();
    (machine.memory_mib, machine.scratch_mib) = (memory_mib.unwrap_or_default(), disk_mib);
    machine.vcpus = vcpus.unwrap_or_default() as u8;
    machine
}

impl BuildHost for Host<'_> {
    fn base(&mut self, name: &str) -> Result<BaseImage, String> {
        self.find_base(name).map_err(|error| match error {
            Error::InvalidRequest { problem, .. } => problem,
            other => other.to_string(),
        })
    }

    fn run(
        &mut self,
        command: &StepCommand,
        root: &mut File,
        inputs: &mut File,
    ) -> Result<(), String> {
        self.try_run(command, [root, inputs]).map_err(|failure| match failure {
            Failure::Step(problem) => problem,
            Failure::Host(error) => self.failure.insert(error).to_string(),
        })
    }

    fn is_cancelled(&self) -> bool {
        self.settings.cancel.as_ref().is_some_and(Cancel::is_cancelled)
    }
}
