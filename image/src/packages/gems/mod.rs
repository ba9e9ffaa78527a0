//! Ruby gems. The host only fetches them: installing one evaluates its specification and plugins.

mod request;

use std::collections::BTreeMap;

pub(super) use request::Wanted;
use serde_json::json;

use super::guest::{Step, command};
use super::staging::{MOUNT_POINT, Staging, Usage, name_of, read_text};
use super::syntax::is_made_of;
use crate::Error;
use crate::host::files;

const FETCHER: &str = include_str!("../../../installers/host_gems.rb");
const INSTALLER: &str = include_str!("../../../installers/guest_gems.rb");
const MAX_LIBRARY_PATH_BYTES: usize = 16 << 10;

pub(super) fn install(
    wanted: &Wanted,
    ruby: &str,
    provided: &BTreeMap<String, String>,
    staging: &Staging,
) -> Result<Usage, Error> {
    let (input, archives) = (staging.dir("input")?, staging.dir("input/archives")?);
    let request = json!({"wanted": wanted, "ruby": ruby, "provided": provided});
    let mut fetch = staging.client("ruby")?;
    fetch.arg(staging.write("host_gems.rb", FETCHER)?);
    fetch.arg(staging.write("request.json", &request.to_string())?).arg(&archives);
    staging.download("RubyGems", &mut fetch)?;

    if !files::children(&archives)?.is_empty() {
        let step = command(&["ruby", "-e", INSTALLER, MOUNT_POINT], []);
        let needs_compiler = staging.dir("client")?.join("has-extensions").exists();
        staging.run_in_guest(Step {
            label: "Installing the gems",
            input: &input,
            command: step,
            needs_compiler,
        })?;
    }
    let mut imports = Vec::new();
    for name in &wanted.direct {
        imports.extend(main_file(name, staging)?);
    }
    // The trailing colon keeps the image's own gems on the path.
    let mut env = staging.env("bin", &[("GEM_PATH", &format!("{MOUNT_POINT}:"))]);
    env.extend(library_path(staging)?.map(|path| ("RUBYLIB".into(), path)));
    Ok(Usage { env, links: Vec::new(), imports })
}

/// Builds `RUBYLIB`. Without it `require` picks a gem's newest release, which may be the image's.
fn library_path(staging: &Staging) -> Result<Option<String>, Error> {
    let list = staging.volume.path().join("outranked");
    let path = read_text(&list);
    files::remove(&list)?;
    if path.is_empty() {
        return Ok(None);
    }
    let is_library = |it: &str| it.starts_with(MOUNT_POINT) && is_made_of(it, "/._-+");
    if path.len() > MAX_LIBRARY_PATH_BYTES || !path.split(':').all(is_library) {
        return Err(staging.request_error("a gem has its library outside its own directory".into()));
    }
    let inherited = staging.image.recipe().env.get("RUBYLIB");
    Ok(Some(inherited.map_or(path.clone(), |rest| format!("{path}:{rest}"))))
}

/// The name to pass to `require` for a gem, if its files make that unambiguous.
fn main_file(gem: &str, staging: &Staging) -> Result<Option<String>, Error> {
    let dirs = files::children(&staging.volume.resolve("gems")?)?;
    let is_release = |rest: &str| rest.starts_with(|it: char| it.is_ascii_digit());
    let mut names = dirs.iter().map(|dir| name_of(dir));
    let prefix = format!("{gem}-");
    let Some(dir) = names.find(|it| it.strip_prefix(&prefix).is_some_and(is_release)) else {
        return Ok(None);
    };
    for name in [gem.to_owned(), gem.replace('-', "/")] {
        if staging.volume.resolve(format!("gems/{dir}/lib/{name}.rb"))?.is_file() {
            return Ok(Some(name));
        }
    }
    let library = staging.volume.resolve(format!("gems/{dir}/lib"))?;
    let files = if library.is_dir() { files::children(&library)? } else { Vec::new() };
    let sources: Vec<_> = files.iter().filter_map(|it| name_of(it).strip_suffix(".rb")).collect();
    Ok(if let [only] = sources[..] { Some(only.into()) } else { None })
}
