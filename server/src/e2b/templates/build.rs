//! Builds a template: an image from its steps, and then a snapshot in which its start command runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use oncevm_executor::unstable::owned_image_name;
use oncevm_executor::{Error, ImageBuild, Job, Machine};
use oncevm_image::{TempDir, unpack_context};
use opentelemetry::Context;
use serde_json::json;
use tokio::task::{block_in_place, spawn_blocking};

use super::builds::{Build, StepLog};
use super::start::start_command;
use super::steps::{self, BaseKind, Definition, MAX_STEPS};
use super::template::{self, Template};
use super::uploads::{Upload, Uploads};
use crate::caller::Caller;
use crate::e2b::labels::{BUILD, BUILD_USER, Labels, READY_COMMAND, START_COMMAND};
use crate::e2b::wire::{refuse_others, unsupported};
use crate::http::Problem;
use crate::lifecycle::{self, record};
use crate::service::Service;
use crate::text::error_message;

/// The images of E2B's own that its clients build on by default, and ours for them.
const STAND_INS: [(&str, &str); 2] =
    [("e2bdev/base", "base"), ("e2bdev/code-interpreter", "code-interpreter")];
/// For the sandbox in which the start command runs.
const LIFETIME: Duration = Duration::from_secs(1800);

/// A build that has passed its checks.
pub(super) struct Plan {
    service: Arc<Service>,
    caller: Caller,
    build: Arc<Build>,
    image: ImageBuild,
    labels: Labels,
    /// Each is unpacked into `files`, under its hash.
    uploads: BTreeMap<String, Arc<Upload>>,
    files: TempDir,
}

impl Plan {
    pub(super) async fn new(
        (service, caller): (Arc<Service>, Caller),
        build: Arc<Build>,
        definition: Definition,
        uploads: &Uploads,
    ) -> Result<Self, Problem> {
        refuse_others("", &definition.others)?;
        if definition.steps.len() > MAX_STEPS {
            return Err(Problem::invalid("steps", format!("there are more than {MAX_STEPS}")));
        }
        let (tenant, (base, kind, mut labels)) =
            (caller.tenant_name(), base(&service, &caller, &definition).await?);
        let hashes = definition.steps.iter().filter_map(|step| step.files_hash.as_ref());
        let uploaded = hashes.map(|hash| {
            let missing = || Problem::invalid("filesHash", "its files have not been uploaded");
            Ok((hash.clone(), uploads.complete(tenant, hash).ok_or_else(missing)?))
        });
        let uploads = uploaded.collect::<Result<_, Problem>>()?;
        let files = block_in_place(|| service.executor.temp_dir())?;
        let user = labels.get(BUILD_USER).map(String::as_str);
        let steps = steps::convert(&definition.steps, kind, user, files.path())?;

        labels.insert(BUILD.into(), build.id.clone());
        labels.extend(steps::last_user(&definition.steps).map(|it| (BUILD_USER.into(), it.into())));
        let commands =
            [(START_COMMAND, &definition.start_cmd), (READY_COMMAND, &definition.ready_cmd)];
        for (label, command) in commands {
            labels.extend(command.clone().filter(|it| !it.is_empty()).map(|it| (label.into(), it)));
        }
        if let Some(audit) = &service.audit {
            block_in_place(|| {
                audit.build(&caller, &build.id, (&build.names[0], &base), json!(definition.steps))
            })
            .map_err(|error| Problem::audit_failure("the build", &error))?;
        }
        let (output, grants) = (build.clone(), service.settings().config.egress_grants(tenant));
        let image = ImageBuild::steps(owned_image_name(tenant, &build.id), base, steps)
            .tenant(tenant)
            .grants(grants)
            .machine(build.machine)
            .progress(StepLog(build.clone()))
            .on_output(move |bytes| output.write(bytes));
        let image = if definition.force { image.no_cache() } else { image };
        Ok(Self { service, caller, build, image, labels, uploads, files })
    }

    /// Call it in the tenant's turn. The error is for the build's log.
    pub(super) async fn run(self) -> Result<(), String> {
        let Self { service, caller, build, image, labels, uploads, files } = self;
        let (tenant, executor) = (caller.tenant_name(), &service.executor);
        let mut room = service.ceilings(tenant).disk_mib << 20;
        let unpack = move || {
            for (hash, upload) in uploads {
                unpack_context(upload.open()?, &files.path().join(hash), &mut room)?;
            }
            Ok::<_, std::io::Error>(files)
        };
        let files = spawn_blocking(unpack).await.map_err(|error| Problem::from(error).detail)?;
        let files = files.map_err(|error| format!("cannot unpack the uploaded files: {error}"))?;
        let built = executor.build_image_async(image).await;
        spawn_blocking(move || drop(files));
        let name = built.map_err(explain)?.name;
        let job = Job::new(&name, "").tenant(tenant);
        let image =
            executor.prepare_for_async(job, StepLog(build.clone())).await.map_err(explain)?;
        save(&service, &caller, &build, Template::Image(image), &labels)
            .await
            .map_err(|it| it.detail)
    }
}

/// The image to start from, and the labels that a template passes on.
async fn base(
    service: &Arc<Service>,
    caller: &Caller,
    definition: &Definition,
) -> Result<(String, BaseKind, Labels), Problem> {
    let name = match (&definition.from_template, &definition.from_image) {
        (Some(name), None) => name.as_str(),
        (None, Some(reference)) => {
            let untagged = reference.strip_suffix(":latest").unwrap_or(reference);
            match STAND_INS.iter().find(|(theirs, _)| *theirs == untagged) {
                Some((_, ours)) => return Ok(((*ours).into(), BaseKind::Image, Labels::new())),
                None => {
                    return Ok((
                        format!("docker://{reference}"),
                        BaseKind::Registry,
                        Labels::new(),
                    ));
                }
            }
        }
        _ => return Err(Problem::invalid("fromImage", "give this or fromTemplate")),
    };
    match template::find(service, caller, name).await? {
        Template::Image(image) => Ok((image.name, BaseKind::Image, Labels::new())),
        Template::Snapshot(saved) if saved.labels.contains_key(BUILD) => {
            Ok((saved.image_name, BaseKind::Template, saved.labels))
        }
        Template::Snapshot(_) => Err(unsupported("a build that starts from a sandbox's snapshot")),
    }
}

/// A step's failure is the tenant's to read, unlike that of one of the service's own images.
fn explain(error: Error) -> String {
    match error {
        Error::BuildFailed { problem, .. } => problem,
        Error::Boot { .. } => error_message(&error),
        other => Problem::from(other).detail,
    }
}

async fn save(
    service: &Arc<Service>,
    caller: &Caller,
    build: &Build,
    image: Template,
    labels: &Labels,
) -> Result<(), Problem> {
    let (tenant, config) = (caller.tenant_name(), &service.settings().config);
    let lifetime = LIFETIME.min(Duration::from_millis(service.ceilings(tenant).lifetime_ms));
    let spec = template::spec(service, caller, &image, Machine::new()).lifetime(lifetime);
    let spec = labels.iter().fold(spec, |spec, (name, value)| spec.label(name, value));
    // No client claims it, so it ends with this function.
    let started = lifecycle::start(
        service,
        caller,
        spec.grants(config.egress_grants(tenant)),
        Context::new(),
    )
    .await?;
    let sandbox = &started.entries()[0].sandbox;
    if labels.contains_key(START_COMMAND) {
        build.say("Running the start command");
    }
    start_command(service, caller, sandbox, labels, |bytes| build.write(bytes)).await?;
    for name in &build.names {
        block_in_place(|| record(service, caller, "snapshot", Some(sandbox.id()), Some(name)))?;
        sandbox.replace_snapshot_async(name).await?;
    }
    Ok(())
}

/// Takes the tenant's images that no template needs out of the store. Call it in the tenant's turn.
pub(super) async fn remove_unused_images(
    service: Arc<Service>,
    tenant: String,
) -> Result<(), Problem> {
    Ok(spawn_blocking(move || service.executor.remove_unused_images(&tenant)).await??)
}
