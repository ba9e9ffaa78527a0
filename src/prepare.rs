//! `oncevm prepare`.

use anyhow::Result;
use oncevm_executor::{Ceilings, Executor, Job, Quota, Silent};
use oncevm_server::set;

use crate::output::print_line;
use crate::progress::ProgressBars;
use crate::{machine, warnings, workspace};

const EXAMPLES: &str = "\
Examples:
  oncevm prepare python-data
  oncevm prepare python --memory 8G --vcpus 4
  oncevm prepare python -p numpy -p scipy
  oncevm prepare javascript -r package.json --tenant acme";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// A language or an image
    name: String,
    #[command(flatten)]
    packages: workspace::PackageFlags,
    /// Make the snapshot for this tenant of a service that uses the same store
    #[arg(long)]
    tenant: Option<String>,
    #[command(flatten)]
    machine: machine::Flags,
}

pub(crate) fn execute(Arguments { name, packages, tenant, machine }: Arguments) -> Result<()> {
    let job = packages.add_to(Job::new(name, "").machine(machine.machine()))?;
    let builder = Executor::builder().progress(ProgressBars::default()).on_warning(warnings::show);
    // An executor with one tenant would lend it the common snapshot, and make it none.
    let names = tenant.iter().flat_map(|name| [name.as_str(), ""]);
    let builder = names.fold(builder, |builder, name| builder.tenant(name, Quota::new()));
    let builder = builder.ceilings(machine::allow_any_size(Ceilings::default()));
    let executor = builder.allow_packages(true).allow_registry_images(["*"]).start()?;
    let image = executor.prepare_for(set(job, tenant, Job::tenant), Silent, None)?;
    print_line(format_args!("{} {}", image.name, image.digest.unwrap_or_default()))
}
