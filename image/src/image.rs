//! One stored image, and its manifest.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::blob::Blob;
use crate::manifest;
use crate::recipe::Inherited;
use crate::{Error, Recipe, digest};

/// The store's directory of root disks.
pub(crate) const DISKS: &str = "disks";

/// A recipe together with the root disk that was built from it.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) manifest: ImageManifest,
    root_disk: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ImageManifest {
    digest: String,
    builtin: bool,
    /// Images with the same key can share a disk.
    pub(crate) root_key: String,
    pub(crate) disk: Blob,
    recipe: Recipe,
    /// Already part of `recipe`. It is kept for other recipes that come to share the disk.
    #[serde(default, skip_serializing_if = "Inherited::is_empty")]
    pub(crate) inherited: Inherited,
    /// When this store built the disk, in milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) built_ms: Option<u64>,
}

/// The recipe as it was written, without the defaults of fields that are newer than it.
#[derive(Deserialize)]
struct AsWritten {
    recipe: Box<RawValue>,
}

impl AsWritten {
    /// The recipe's compact JSON. It does not go through a `Value`, whose order of keys depends on
    /// a feature of serde_json.
    fn read(path: &Path) -> Option<Box<RawValue>> {
        let Self { recipe } = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let (mut json, mut is_quoted, mut is_escaped) = (recipe.get().to_owned(), false, false);
        json.retain(|character| {
            is_quoted ^= character == '"' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            is_quoted || !character.is_ascii_whitespace()
        });
        RawValue::from_string(json).ok()
    }
}

impl ImageManifest {
    fn new(recipe: &Recipe, root_key: &str, disk: Blob, inherited: Inherited) -> Self {
        let recipe = inherited.apply_to(recipe);
        ImageManifest {
            digest: disk.digest_with(&recipe),
            // Once a caller changes a built-in recipe, it is the caller's own.
            builtin: recipe.builtin && Recipe::builtin(&recipe.name).as_ref() == Some(&recipe),
            root_key: root_key.into(),
            disk,
            recipe,
            inherited,
            built_ms: None,
        }
    }

    /// The path of the disk, in the store at `store`.
    pub(crate) fn disk_path(&self, store: &Path) -> PathBuf {
        store.join(DISKS).join(format!("{}.erofs", digest::hex(&self.disk.digest)))
    }

    /// The manifest without its store-specific fields.
    pub(crate) fn for_export(&self) -> Self {
        Self { built_ms: None, ..self.clone() }
    }

    /// Whether the digest matches the disk and the recipe. `path` is where the manifest was read
    /// from.
    fn is_intact(&self, path: &Path) -> bool {
        let is_intact_as_written =
            || AsWritten::read(path).is_some_and(|it| self.disk.digest_with(&it) == self.digest);
        self.disk.digest_with(&self.recipe) == self.digest || is_intact_as_written()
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
        Self::from_manifest(store, ImageManifest::new(recipe, root_key, disk, inherited))
    }

    /// An image that a build boots and never publishes.
    pub(crate) fn unlisted(recipe: &Recipe, disk: &Path) -> Result<Image, Error> {
        let manifest = ImageManifest::new(recipe, "", Blob::hash(disk)?, Inherited::default());
        Ok(Image { manifest, root_disk: disk.into() })
    }

    /// Checks a manifest that another store wrote.
    pub(crate) fn from_archive(store: &Path, manifest: ImageManifest) -> Result<Image, String> {
        manifest
            .recipe
            .check()
            .map_err(|problem| format!("holds an invalid recipe ({problem})"))?;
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
        // Digests are used in paths, and callers rely on the recipe being valid.
        let problem = match manifest.recipe.check() {
            Err(problem) => format!("holds an invalid recipe ({problem})"),
            Ok(()) if path.file_stem() != Some(manifest.recipe.name.as_ref()) => {
                format!("describes another image, {}", manifest.recipe.name)
            }
            Ok(())
                if !digest::is_well_formed(&manifest.digest)
                    || !digest::is_well_formed(&manifest.disk.digest) =>
            {
                "holds a malformed digest".into()
            }
            Ok(()) if !manifest.is_intact(path) => "does not match its digest".into(),
            Ok(()) => return Ok(Some(Self::from_manifest(store, manifest))),
        };
        Err(Error::Damaged { path: path.into(), problem })
    }

    fn from_manifest(store: &Path, mut manifest: ImageManifest) -> Image {
        manifest.recipe.builtin = manifest.builtin;
        Image { root_disk: manifest.disk_path(store), manifest }
    }

    /// An image that has no disk.
    #[cfg(test)]
    pub(crate) fn unbuilt(recipe: Recipe) -> Image {
        let disk = Blob { digest: String::new(), size_bytes: 0 };
        let (digest, builtin, root_key, inherited, built_ms) = Default::default();
        let manifest =
            ImageManifest { digest, builtin, root_key, disk, recipe, inherited, built_ms };
        Image { manifest, root_disk: PathBuf::new() }
    }

    pub(crate) fn check_disk(&self) -> Result<(), Error> {
        self.manifest.disk.check(&self.root_disk)
    }

    /// Hashes the whole root disk. If it does not match, the image is marked as damaged.
    pub fn verify(&self) -> Result<(), Error> {
        self.manifest.disk.verify(&self.root_disk)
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
        let recipe = AsWritten::read(file.path()).unwrap();
        assert_eq!(recipe.get(), r#"{"z":"a \" b \\","a":[1,"c d"]}"#);
    }
}
