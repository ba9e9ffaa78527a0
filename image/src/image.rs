//! One stored image, and its manifest.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::blob::Blob;
use crate::host::files;
use crate::manifest;
use crate::recipe::Inherited;
use crate::{Error, Recipe, digest};

/// The store's directory of root disks.
pub(crate) const DISKS: &str = "disks";
const KEPT_MANIFEST: &str = "image.json";
const KEPT_DISK: &str = "root.erofs";

/// A recipe together with the root disk that was built from it.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) manifest: ImageManifest,
    root_disk: PathBuf,
    is_resized: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ImageManifest {
    digest: String,
    builtin: bool,
    /// Images with the same key can share a disk.
    pub(crate) root_key: String,
    pub(crate) disk: Blob,
    pub(crate) recipe: Recipe,
    /// Already part of `recipe`. It is kept for other recipes that come to share the disk.
    #[serde(default, skip_serializing_if = "Inherited::is_empty")]
    pub(crate) inherited: Inherited,
    /// When this store built the disk, in milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) built_ms: Option<u64>,
}

/// A manifest's recipe as compact JSON, without the defaults of fields that are newer than it. It
/// does not go through a `Value`, whose order of keys depends on a feature of serde_json.
fn recipe_as_written(path: &Path) -> Option<Box<RawValue>> {
    let fields: BTreeMap<String, Box<RawValue>> =
        serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    let recipe = fields.get("recipe")?;
    let (mut json, mut is_quoted, mut is_escaped) = (recipe.get().to_owned(), false, false);
    json.retain(|character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_quoted || !character.is_ascii_whitespace()
    });
    RawValue::from_string(json).ok()
}

impl ImageManifest {
    /// The path of the disk, in the store at `store`.
    pub(crate) fn disk_path(&self, store: &Path) -> PathBuf {
        store.join(DISKS).join(format!("{}.erofs", digest::hex(&self.disk.digest)))
    }

    fn check_recipe(&self) -> Result<(), String> {
        self.recipe.check().map_err(|problem| format!("holds an invalid recipe ({problem})"))
    }

    /// Digests are used in paths, and callers rely on the recipe. `path` is the manifest's file.
    fn check(&self, path: &Path) -> Result<(), String> {
        self.check_recipe()?;
        if path.file_stem() != Some(self.recipe.name.as_ref()) {
            return Err(format!("describes another image, {}", self.recipe.name));
        }
        if !digest::is_well_formed(&self.digest) || !digest::is_well_formed(&self.disk.digest) {
            return Err("holds a malformed digest".into());
        }
        let is_intact = self.disk.digest_with(&self.recipe) == self.digest
            || recipe_as_written(path).is_some_and(|it| self.disk.digest_with(&it) == self.digest);
        if is_intact { Ok(()) } else { Err("does not match its digest".into()) }
    }
}

impl Image {
    pub(crate) fn new(
        store: &Path,
        recipe: &Recipe,
        root_key: &str,
        disk: Blob,
        inherited: Inherited,
    ) -> Image {
        let recipe = inherited.apply_to(recipe);
        let manifest = ImageManifest {
            digest: disk.digest_with(&recipe),
            // Once a caller changes a built-in recipe, it is the caller's own.
            builtin: recipe.builtin && Recipe::builtin(&recipe.name).as_ref() == Some(&recipe),
            root_key: root_key.into(),
            disk,
            recipe,
            inherited,
            built_ms: None,
        };
        Self::from_manifest(store, manifest)
    }

    /// An image that a build boots and never publishes.
    pub(crate) fn unlisted(recipe: &Recipe, disk: &Path) -> Result<Image, Error> {
        let image = Image::new(Path::new(""), recipe, "", Blob::hash(disk)?, Inherited::default());
        Ok(Image { root_disk: disk.into(), ..image })
    }

    /// Checks a manifest that another store wrote.
    pub(crate) fn from_archive(store: &Path, manifest: ImageManifest) -> Result<Image, String> {
        manifest.check_recipe()?;
        // Not marked as built in, or another release would replace it with its own.
        let recipe = Recipe { builtin: false, ..manifest.recipe };
        // A distinct key keeps local recipes with the same `[root]` section from reusing the disk.
        let root_key = digest::of_parts(["imported", &manifest.disk.digest].map(str::as_bytes));
        let image = Image::new(store, &recipe, &root_key, manifest.disk, Inherited::default());
        if image.digest() != manifest.digest || !digest::is_well_formed(image.root_digest()) {
            return Err("does not match the image's digest".into());
        }
        Ok(image)
    }

    /// Reads a manifest, without looking at the disk that it names.
    pub(crate) fn read(store: &Path, path: &Path) -> Result<Option<Image>, Error> {
        let Some(manifest) = manifest::read::<ImageManifest>(path)? else { return Ok(None) };
        manifest.check(path).map_err(|problem| Error::Damaged { path: path.into(), problem })?;
        Ok(Some(Self::from_manifest(store, manifest)))
    }

    fn from_manifest(store: &Path, mut manifest: ImageManifest) -> Image {
        manifest.recipe.builtin = manifest.builtin;
        Image { root_disk: manifest.disk_path(store), manifest, is_resized: false }
    }

    pub(crate) fn check_disk(&self) -> Result<(), Error> {
        self.manifest.disk.check(&self.root_disk)
    }

    /// Hashes the whole root disk. If it does not match, the image is marked as damaged.
    pub fn verify(&self) -> Result<(), Error> {
        self.manifest.disk.verify(&self.root_disk)
    }

    /// The same image, whose recipe has another size of machine. `None` keeps a value.
    ///
    /// It keeps its digest, so it shares the original's volumes, compiled programs and place in
    /// lists of allowed images. Its manifest must therefore never be published.
    pub fn resized(
        &self,
        memory_mib: Option<u32>,
        vcpus: Option<u32>,
        scratch_mib: Option<u32>,
    ) -> Result<Image, Error> {
        let mut image = Image { is_resized: true, ..self.clone() };
        let machine = &mut image.manifest.recipe.machine;
        machine.memory_mib = memory_mib.unwrap_or(machine.memory_mib);
        machine.vcpus = vcpus.map_or(machine.vcpus, |it| it.try_into().unwrap_or(u8::MAX));
        machine.scratch_mib = scratch_mib.or(machine.scratch_mib);
        image.recipe().check().map_err(|problem| Error::Host { problem })?;
        Ok(image)
    }

    /// Keeps a copy in `dir`, which outlasts the image's removal from the store.
    pub fn keep_in(&self, dir: &Path) -> Result<(), Error> {
        files::link_or_copy(&self.root_disk, &dir.join(KEPT_DISK))?;
        manifest::write(&dir.join(KEPT_MANIFEST), &self.manifest)
    }

    /// Opens what [`Self::keep_in`] wrote. Its size may not be the one that its digest covers.
    pub fn kept_in(dir: &Path) -> Result<Image, Error> {
        let path = dir.join(KEPT_MANIFEST);
        let damaged = |problem| Error::Damaged { path: path.clone(), problem };
        let manifest = manifest::read::<ImageManifest>(&path)?;
        let manifest = manifest.ok_or_else(|| damaged("is missing".into()))?;
        manifest.check_recipe().map_err(damaged)?;
        let image = Image { root_disk: dir.join(KEPT_DISK), ..Self::from_manifest(dir, manifest) };
        image.check_disk().map(|()| image)
    }

    /// Whether it came from [`Self::resized`].
    pub fn is_resized(&self) -> bool {
        self.is_resized
    }

    /// The recipe's name.
    pub fn name(&self) -> &str {
        &self.manifest.recipe.name
    }

    /// `blake3:…`, over the disk's bytes, the recipe and its runner.
    pub fn digest(&self) -> &str {
        &self.manifest.digest
    }

    /// The recipe as it was at build time, with its runner's source, and with the variables and
    /// the user that it took from `root.from`.
    pub fn recipe(&self) -> &Recipe {
        &self.manifest.recipe
    }

    /// Whether the image came from an unchanged built-in recipe, of this version or another.
    pub fn is_builtin(&self) -> bool {
        self.manifest.builtin
    }

    /// The EROFS file. It is never rewritten, but it is unlinked once no image uses it.
    pub fn root_disk(&self) -> &Path {
        &self.root_disk
    }

    /// `blake3:…`, over the disk's bytes.
    pub fn root_digest(&self) -> &str {
        &self.manifest.disk.digest
    }

    /// The length of the root disk, a multiple of 4096.
    pub fn size_bytes(&self) -> u64 {
        self.manifest.disk.size_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipe_as_written_keeps_its_order_of_keys_and_its_strings() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, r#"{"format": 1, "recipe": { "z": "a \" b \\", "a": [ 1, "c d" ] }}"#)
            .unwrap();
        let recipe = recipe_as_written(file.path()).unwrap();
        assert_eq!(recipe.get(), r#"{"z":"a \" b \\","a":[1,"c d"]}"#);
    }
}
