//! An image and its kernel in one tar file, for moving them to another host.
//!
//! The file holds `manifest.json`, `root.erofs` and `vmlinux`, in that order. The manifest has the
//! digests of the other two, so its own digest covers everything.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Store;
use crate::blob::Blob;
use crate::error::Context;
use crate::host::files;
use crate::image::{Image, ImageManifest};
use crate::kernel::Plan;
use crate::manifest;
use crate::progress::Steps;
use crate::{Error, Progress, digest};

const MANIFEST: &str = "manifest.json";
const DISK: &str = "root.erofs";
const KERNEL: &str = "vmlinux";
const MAX_MANIFEST_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Contents {
    image: ImageManifest,
    kernel: Blob,
    /// A release with other kernel settings or patches has no use for this kernel.
    kernel_settings: String,
}

impl Store {
    /// Writes `image` and the guest kernel to `path`, and returns the archive's digest.
    pub fn export(
        &self,
        image: &Image,
        path: &Path,
        progress: &dyn Progress,
    ) -> Result<String, Error> {
        let vcpus = image.recipe().machine.vcpus;
        let kernel = self.kernel_for_vcpus(vcpus, progress)?;
        let steps = Steps::new(progress);
        steps.begin(&format!("Exporting {}", image.name()), None);
        image.verify()?;
        kernel.verify()?;
        let mut contents = Contents {
            image: image.manifest.clone(),
            kernel: kernel.blob.clone(),
            kernel_settings: Plan::builtin(&self.kernel_source, vcpus).settings_key(),
        };
        // The build time is this store's own.
        contents.image.built_ms = None;
        let json = manifest::encode(&contents);

        let dir = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let write = || {
            let mut archive = tar::Builder::new(tempfile::NamedTempFile::new_in(dir)?);
            append(&mut archive, MANIFEST, json.len() as u64, &json[..])?;
            append(&mut archive, DISK, image.size_bytes(), File::open(image.root_disk())?)?;
            append(&mut archive, KERNEL, contents.kernel.size_bytes, File::open(kernel.path())?)?;
            let draft = archive.into_inner()?;
            draft.as_file().sync_all()?;
            Ok::<_, io::Error>(draft.persist(path)?)
        };
        write().context("write", path)?;
        files::set_mode(path, 0o644)?;
        Ok(digest::of_parts([&json[..]]))
    }

    /// Adds the image that [`Self::export`] wrote, in place of any other of its name. The kernel is
    /// taken too, if this store has none and this release would build the same.
    ///
    /// Nothing is stored unless every digest matches, and the archive's own matches `expected`.
    pub fn import(
        &self,
        path: &Path,
        expected: Option<&str>,
        progress: &dyn Progress,
    ) -> Result<Image, Error> {
        let steps = Steps::new(progress);
        steps.begin(&format!("Importing {}", path.display()), None);
        let refuse = |problem: String| Error::Archive { path: path.into(), problem };
        let mut archive =
            tar::Archive::new(BufReader::new(File::open(path).context("open", path)?));
        // Raw mode, because a long-name header would otherwise be read into memory whatever its
        // size.
        let mut entries = archive.entries().context("read", path)?.raw(true);
        // Names are only compared, never used as paths.
        let mut next = |name: &str| {
            let entry = entries.next().and_then(Result::ok);
            let entry = entry.filter(|entry| *entry.path_bytes() == *name.as_bytes());
            entry.ok_or_else(|| {
                refuse(format!("it is truncated or is not an exported image: {name} is missing"))
            })
        };

        let mut json = Vec::new();
        next(MANIFEST)?.take(MAX_MANIFEST_BYTES).read_to_end(&mut json).context("read", path)?;
        let found = digest::of_parts([&json[..]]);
        if let Some(expected) = expected.map(|text| text.trim().to_ascii_lowercase())
            && digest::hex(&expected) != digest::hex(&found)
        {
            return Err(refuse(format!("its digest is {found}, not {expected:?}")));
        }
        let in_manifest = |problem| refuse(format!("its manifest {problem}"));
        let contents: Contents = manifest::decode(&json).map_err(in_manifest)?;
        let image = Image::from_archive(&self.path, contents.image).map_err(in_manifest)?;

        let temp = self.temp_dir()?;
        let staged_kernel = temp.create_dir("kernel")?;
        let disk = temp.path().join(DISK);
        for (name, blob, target) in [
            (DISK, &image.manifest.disk, &disk),
            (KERNEL, &contents.kernel, &staged_kernel.join(KERNEL)),
        ] {
            let mut entry = next(name)?.take(blob.size_bytes);
            let mut file = File::create(target).context("create", target)?;
            io::copy(&mut entry, &mut file).context("unpack", path)?;
            blob.verify(target).map_err(|error| match error {
                Error::Damaged { problem, .. } => refuse(format!("its {name} {problem}")),
                error => error,
            })?;
            files::set_mode(target, 0o444)?;
        }

        let vcpus = image.recipe().machine.vcpus;
        let plan = Plan::builtin(&self.kernel_source, vcpus);
        if contents.kernel_settings == plan.settings_key()
            && self.cached_kernel_for_vcpus(vcpus)?.is_none()
        {
            self.publish_kernel(&plan, &staged_kernel, &temp)?;
        }
        self.add(&image, &disk, &temp)?;
        Ok(image)
    }
}

fn append(
    archive: &mut tar::Builder<impl io::Write>,
    name: &str,
    size: u64,
    data: impl Read,
) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    archive.append_data(&mut header, name, data)
}
