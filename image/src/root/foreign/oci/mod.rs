//! Reads an image from an OCI layout, or from what `docker save` wrote.

mod checksum;
mod documents;
mod registry;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;

pub(crate) use registry::pull;

use super::compression;
use super::input::{invalid, read_small, within};
use super::unpacker::Unpacker;
use crate::Container;
use crate::progress::Steps;
use crate::root::tree::Tree;
use checksum::Digest;
use documents::{Config, Descriptor, Index, Manifest, Platform, Saved};

const INDEX: &str = "index.json";
const SAVED: &str = "manifest.json";
/// Indexes may nest, and name the same one many times over.
const MAX_DOCUMENTS: u32 = 64;
const MAX_LAYERS: usize = 1024;

/// Wraps a [`Tree`], so that no name or symlink in the layout can reach other host files.
pub(crate) struct Layout(Tree);

/// One image of a layout.
pub(crate) struct Chosen {
    /// The config's digest, which covers every layer's content.
    pub(crate) id: String,
    config: Config,
    layers: Vec<Layer>,
}

impl Chosen {
    pub(crate) fn container(&self) -> io::Result<Container> {
        self.config.container()
    }
}

struct Layer {
    path: String,
    /// Older versions of `docker save` write none.
    descriptor: Option<Descriptor>,
}

#[derive(Default)]
struct Search {
    documents: u32,
    other_platforms: BTreeSet<String>,
}

impl Layout {
    pub(crate) fn new(dir: &Path) -> Layout {
        Layout(Tree::new(dir.into()))
    }

    /// The image for linux/amd64. `tag` is needed only if there are several.
    pub(crate) fn choose(&self, tag: Option<&str>) -> io::Result<Chosen> {
        let mut search = Search::default();
        let found = if self.open(INDEX).is_ok() {
            let Index { mut manifests } = parse(INDEX, &self.read(INDEX)?)?;
            manifests.retain(|it| (it.is_index() || it.is_manifest()) && !it.is_attestation());
            if tag.is_none() {
                // One image may be listed under each of its tags.
                manifests.dedup_by_key(|it| it.digest.to_string());
            }
            self.first_supported(with_tag(manifests, tag, Descriptor::tags)?, &mut search)?
        } else if self.open(SAVED).is_ok() {
            let saved: Vec<Saved> = parse(SAVED, &self.read(SAVED)?)?;
            let first = with_tag(saved, tag, |it| it.repo_tags.clone())?.into_iter().next();
            first
                .map(|it| self.saved(it))
                .transpose()?
                .filter(|it| search.accepts(&it.config.platform))
        } else {
            return Err(invalid(format!(
                "it has no {INDEX} or {SAVED}; for a plain root, use root.from.folder or .tar"
            )));
        };
        found.ok_or_else(|| match search.other_platforms {
            others if others.is_empty() => invalid("it holds no image"),
            others => invalid(format!("it has no image for linux/amd64, only for {others:?}")),
        })
    }

    pub(crate) fn unpack(
        &self,
        Chosen { config, layers, .. }: Chosen,
        unpacker: &mut Unpacker,
        steps: &Steps,
    ) -> io::Result<Container> {
        let settings = config.container()?;
        let (count, diff_ids) = (layers.len(), &config.rootfs.diff_ids);
        if config.rootfs.kind != "layers" || diff_ids.len() != count {
            return Err(invalid(format!("its config does not describe its {count} layers")));
        }
        if count > MAX_LAYERS {
            return Err(invalid(format!("it has more than {MAX_LAYERS} layers")));
        }
        for (number, (layer, diff_id)) in (1..).zip(layers.iter().zip(diff_ids)) {
            steps.begin(&format!("Unpacking layer {number} of {count}"), None);
            self.apply(layer, diff_id, unpacker).map_err(within(format_args!("layer {number}")))?;
        }
        Ok(settings)
    }

    fn apply(&self, layer: &Layer, diff_id: &Digest, unpacker: &mut Unpacker) -> io::Result<()> {
        if let Some(descriptor) = &layer.descriptor {
            let file = self.open(&layer.path)?;
            check_size(descriptor, file.metadata()?.len())?;
            descriptor.digest.check(file)?;
        }
        let tar = compression::decoded(self.open(&layer.path)?)?;
        diff_id.check_while(tar, |tar| unpacker.layer(tar))
    }

    fn first_supported(
        &self,
        mut entries: Vec<Descriptor>,
        search: &mut Search,
    ) -> io::Result<Option<Chosen>> {
        entries.retain(|it| it.is_index() || it.is_manifest());
        entries.retain(|it| it.platform.as_ref().is_none_or(|platform| search.accepts(platform)));
        entries.sort_by_key(|it| !it.platform.as_ref().is_none_or(Platform::is_baseline));
        for entry in entries {
            search.documents += 1;
            if search.documents > MAX_DOCUMENTS {
                return Err(invalid(format!("its indexes lead to over {MAX_DOCUMENTS} manifests")));
            }
            let found = match entry.is_index() {
                true => self.first_supported(self.blob::<Index>(&entry)?.manifests, search)?,
                false => self.image(&entry)?.filter(|it| search.accepts(&it.config.platform)),
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Returns `None` for a manifest of something other than an image, such as a signature.
    fn image(&self, entry: &Descriptor) -> io::Result<Option<Chosen>> {
        let Manifest { config, layers } = self.blob(entry)?;
        if !config.is_config() {
            return Ok(None);
        }
        let (id, config) = (config.digest.to_string(), self.blob::<Config>(&config)?);
        let layer = |descriptor: Descriptor| {
            // Attestations are stored as images for no platform, with layers of their own kind.
            if config.platform.is_linux_amd64() {
                descriptor.check_is_layer()?;
            }
            Ok(Layer { path: descriptor.digest.blob_path()?, descriptor: Some(descriptor) })
        };
        let layers = layers.into_iter().map(layer).collect::<io::Result<_>>()?;
        Ok(Some(Chosen { id, config, layers }))
    }

    fn saved(&self, saved: Saved) -> io::Result<Chosen> {
        let bytes = self.read(&saved.config)?;
        // The file is named by its digest, in one of several spellings.
        let name = saved.config.trim_end_matches(".json").rsplit(['/', ':']).next();
        if let Some(hex) = name.filter(|name| name.len() == 64) {
            Digest(format!("sha256:{hex}")).check(&bytes[..]).map_err(within("its config"))?;
        }
        let layers = saved.layers.into_iter().map(|path| Layer { path, descriptor: None });
        let config = parse("its config", &bytes)?;
        Ok(Chosen { id: Digest::of(&bytes).to_string(), config, layers: layers.collect() })
    }

    fn blob<T: DeserializeOwned>(&self, descriptor: &Descriptor) -> io::Result<T> {
        let path = descriptor.digest.blob_path()?;
        let bytes = self.read(&path)?;
        check_size(descriptor, bytes.len() as u64)
            .and_then(|()| descriptor.digest.check(&bytes[..]))
            .map_err(within(&path))?;
        parse(&path, &bytes)
    }

    fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        read_small(self.open(name)?).map_err(within(name.escape_debug()))
    }

    fn open(&self, name: &str) -> io::Result<File> {
        let path = self.0.resolve(name).map_err(io::Error::other)?;
        // Opening a pipe would wait for ever.
        if !path.is_file() {
            return Err(invalid(format!("{name:?} is missing or is not a file")));
        }
        File::open(path).map_err(within(name.escape_debug()))
    }
}

impl Search {
    fn accepts(&mut self, platform: &Platform) -> bool {
        if !platform.is_linux_amd64() {
            self.other_platforms.insert(platform.to_string());
        }
        platform.is_linux_amd64()
    }
}

/// The entries that have `tag`. Without a tag, all entries must have the same tags.
fn with_tag<T>(
    mut entries: Vec<T>,
    tag: Option<&str>,
    tags_of: impl Fn(&T) -> Vec<String>,
) -> io::Result<Vec<T>> {
    let all: BTreeSet<_> = entries.iter().flat_map(&tags_of).collect();
    let Some(tag) = tag else {
        if entries.windows(2).all(|pair| tags_of(&pair[0]) == tags_of(&pair[1])) {
            return Ok(entries);
        }
        return Err(invalid(format!(
            "it holds several images; set root.from.tag to one of {all:?}"
        )));
    };
    entries.retain(|entry| tags_of(entry).iter().any(|it| it == tag));
    if entries.is_empty() {
        return Err(invalid(format!("no image in it has the tag {tag:?}; its tags are {all:?}")));
    }
    Ok(entries)
}

fn check_size(descriptor: &Descriptor, size: u64) -> io::Result<()> {
    if size == descriptor.size {
        return Ok(());
    }
    Err(invalid(format!("it has {size} bytes instead of {}", descriptor.size)))
}

fn parse<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> io::Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| invalid(format!("{name} is malformed ({cause})")))
}
