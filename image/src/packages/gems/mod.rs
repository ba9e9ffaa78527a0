//! Ruby gems. The host only fetches them: installing one evaluates its specification and plugins.

mod request;

use std::collections::BTreeMap;

pub(super) use request::Wanted;
use serde_json::json;

use super::guest::{Step, command};
use super::site::{Site, name_of, read_text};
use super::syntax::is_made_of;
use super::{MOUNT_POINT, Usage};
use crate::Error;
use crate::host::files;

const FETCHER: &str = include_str!("../../../installers/host_gems.rb");
const INSTALLER: &str = include_str!("../../../installers/guest_gems.rb");
const MAX_LIBRARY_PATH_BYTES: usize = 16 << 10;

pub(super) fn install(
    wanted: &Wanted,
    ruby: &str,
    provided: &BTreeMap<String, String>,
    site: &Site,
) -> Result<Usage, Error> {
    let (input, archives) = (site.folder("input")?, site.folder("input/archives")?);
    let request = json!({"wanted": wanted, "ruby": ruby, "provided": provided});
    let mut fetch = site.client(("ruby", "ruby"))?;
    fetch.arg(site.write("host_gems.rb", FETCHER)?);
    fetch.arg(site.write("request.json", &request.to_string())?).arg(&archives);
    site.download("RubyGems", &mut fetch)?;

    if !files::children(&archives)?.is_empty() {
        site.in_guest(Step {
            label: "Installing the gems",
            input: &input,
            command: command(&["ruby", "-e", INSTALLER, MOUNT_POINT], []),
            output: &site.volume,
            kept: "",
        })?;
    }
    let mut imports = Vec::new();
    for name in &wanted.direct {
        imports.extend(main_file(name, site)?);
    }
    // The colon keeps the image's own gems.
    let mut env = site.env("bin", &[("GEM_PATH", &format!("{MOUNT_POINT}:"))]);
    env.extend(library_path(site)?.map(|path| ("RUBYLIB".into(), path)));
    Ok(Usage { env, links: Vec::new(), imports })
}

/// `require` takes a gem's newest release, which may be the image's, unless the load path has one.
fn library_path(site: &Site) -> Result<Option<String>, Error> {
    let list = site.volume.path().join("outranked");
    let path = read_text(&list);
    files::remove(&list)?;
    if path.is_empty() {
        return Ok(None);
    }
    let is_library = |it: &str| it.starts_with(MOUNT_POINT) && is_made_of(it, "/._-+");
    if path.len() > MAX_LIBRARY_PATH_BYTES || !path.split(':').all(is_library) {
        return Err(site.refusal("a gem has its library outside its own folder".into()));
    }
    let images = site.image.recipe().env.get("RUBYLIB");
    Ok(Some(images.map_or(path.clone(), |images| format!("{path}:{images}"))))
}

/// What a program requires in order to use a gem, if its files make that plain.
fn main_file(gem: &str, site: &Site) -> Result<Option<String>, Error> {
    let folders = files::children(&site.volume.resolve("gems")?)?;
    let is_release = |rest: &str| rest.starts_with(|it: char| it.is_ascii_digit());
    let mut names = folders.iter().map(|folder| name_of(folder));
    let prefix = format!("{gem}-");
    let Some(folder) = names.find(|it| it.strip_prefix(&prefix).is_some_and(is_release)) else {
        return Ok(None);
    };
    for name in [gem.to_owned(), gem.replace('-', "/")] {
        if site.volume.resolve(format!("gems/{folder}/lib/{name}.rb"))?.is_file() {
            return Ok(Some(name));
        }
    }
    let library = site.volume.resolve(format!("gems/{folder}/lib"))?;
    let files = if library.is_dir() { files::children(&library)? } else { Vec::new() };
    let sources: Vec<_> = files.iter().filter_map(|it| name_of(it).strip_suffix(".rb")).collect();
    Ok(if let [only] = sources[..] { Some(only.into()) } else { None })
}
