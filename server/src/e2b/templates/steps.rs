//! Turns a template's definition into the steps of an image's build.

use std::path::Path;

use oncevm_executor::BuildStep;
use serde::{Deserialize, Serialize};

use super::template::DEFAULT_HOME;
use crate::e2b::wire::{Others, unsupported};
use crate::http::Problem;
use crate::util::set;

pub(super) const MAX_STEPS: usize = 1000;
const DEFAULT_USER: &str = "user";
/// E2B gives every image this account, with sudo if the image has or later gets that.
const ADD_USER: &str = "id user >/dev/null 2>&1 || useradd -m -s /bin/bash user 2>/dev/null \
    || adduser -D user; mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' \
    >/etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Definition {
    pub(super) from_image: Option<String>,
    pub(super) from_template: Option<String>,
    #[serde(default)]
    pub(super) force: bool,
    #[serde(default)]
    pub(super) steps: Vec<Step>,
    pub(super) start_cmd: Option<String>,
    pub(super) ready_cmd: Option<String>,
    #[serde(flatten)]
    pub(super) others: Others,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Step {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    pub(super) files_hash: Option<String>,
    #[serde(default)]
    force: bool,
}

/// What a build starts from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BaseKind {
    Registry,
    /// One of the service's images.
    Image,
    /// An earlier build, whose user and directory stay.
    Template,
}

/// `user` is the base's. The files of each copy are in a directory of `files`, under their hash.
pub(super) fn convert(
    steps: &[Step],
    base: BaseKind,
    user: Option<&str>,
    files: &Path,
) -> Result<Vec<BuildStep>, Problem> {
    let mut all = Vec::new();
    if base == BaseKind::Registry {
        all.push(BuildStep::run(ADD_USER).as_user("root"));
    }
    if base != BaseKind::Template {
        all.extend([BuildStep::user(DEFAULT_USER), BuildStep::workdir(DEFAULT_HOME)]);
    }
    all.push(BuildStep::instruction(r#"SHELL ["/bin/bash", "-c"]"#));
    let mut user = user.unwrap_or(DEFAULT_USER);
    for (index, step) in steps.iter().enumerate() {
        let invalid = |problem| Problem::invalid(&format!("steps[{index}]"), problem);
        let optional =
            |at: usize| step.args.get(at).map(String::as_str).filter(|it| !it.is_empty());
        let converted = match (&*step.r#type, &step.args[..]) {
            ("RUN", [command, ..]) => {
                vec![set(BuildStep::run(command), optional(1), BuildStep::as_user)]
            }
            ("WORKDIR", [path]) => vec![BuildStep::workdir(path)],
            ("USER", [name]) => {
                user = name;
                vec![BuildStep::user(name)]
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                pairs.chunks(2).map(|pair| BuildStep::env(&pair[0], &pair[1])).collect()
            }
            ("COPY", [source, destination, ..]) => {
                let hash =
                    step.files_hash.as_ref().ok_or_else(|| invalid("it has no filesHash"))?;
                let mode = optional(3).map(|text| u32::from_str_radix(text, 8)).transpose();
                let mode = mode.map_err(|_| invalid("its mode must be octal"))?;
                let copy = BuildStep::copy([source], destination).context(files.join(hash));
                vec![set(copy.as_user(optional(2).unwrap_or(user)), mode, BuildStep::mode)]
            }
            ("RUN" | "WORKDIR" | "USER" | "ENV" | "COPY", _) => {
                return Err(invalid("its args do not suit its type"));
            }
            (other, _) => return Err(unsupported(format_args!("a step of type {other:.20}"))),
        };
        all.extend(converted.into_iter().map(|it| if step.force { it.no_cache() } else { it }));
    }
    Ok(all)
}

/// The user that these steps leave, if they set one.
pub(super) fn last_user(steps: &[Step]) -> Option<&str> {
    steps.iter().rfind(|step| step.r#type == "USER")?.args.first().map(String::as_str)
}
