//! The staging directory in which a volume is assembled, and its limits.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::host::files;
use crate::progress::Steps;
use crate::root::erofs;
use crate::root::tree::Tree;
use crate::{Error, Guests, Image};

/// Where the volume is mounted in the guest.
pub(super) const MOUNT_POINT: &str = "/opt/packages";

const MAX_VOLUME: Size = Size { bytes: 1 << 30, files: 200_000 };
/// An archive, what it unpacks to and a copy of that may all be there at once.
pub(super) const COPIES: u64 = 3;
/// The timeout for all of a volume's downloads together.
pub(super) const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Gives the image of the recipe's `language.build_packages`, which is built on first use.
pub(crate) type BuildTools<'a> = &'a dyn Fn() -> Result<Option<Image>, Error>;

pub(super) struct Staging<'a> {
    pub(super) image: &'a Image,
    pub(super) guests: &'a dyn Guests,
    pub(super) tools: BuildTools<'a>,
    pub(super) steps: &'a Steps<'a>,
    pub(super) work: PathBuf,
    /// What the guest will have at [`MOUNT_POINT`].
    pub(super) volume: Tree,
    pub(super) limit: Size,
    /// What is left of [`DOWNLOAD_TIMEOUT`].
    pub(super) time_left: std::cell::Cell<Duration>,
    field: &'static str,
}

impl<'a> Staging<'a> {
    pub(super) fn new(
        image: &'a Image,
        guests: &'a dyn Guests,
        tools: BuildTools<'a>,
        work: &Path,
        steps: &'a Steps<'a>,
        field: &'static str,
    ) -> Result<Self, Error> {
        // Clients report real paths, and start in other directories.
        let work = work.canonicalize().context("resolve", work)?;
        let volume = Tree::new(work.join("volume"));
        fs::create_dir_all(volume.path()).context("create", volume.path())?;
        let max_bytes = guests.working_space_mib().saturating_mul(1 << 20) / COPIES;
        let limit = Size { bytes: MAX_VOLUME.bytes.min(max_bytes), ..MAX_VOLUME };
        let time_left = DOWNLOAD_TIMEOUT.into();
        Ok(Staging { image, guests, tools, steps, work, volume, limit, time_left, field })
    }

    pub(super) fn request_error(&self, problem: String) -> Error {
        Error::Packages { field: self.field, problem }
    }

    /// Returns a working subdirectory, creating it if needed.
    pub(super) fn dir(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.work.join(name);
        fs::create_dir_all(&path).context("create", &path)?;
        Ok(path)
    }

    /// Writes a file into the directory where clients start.
    pub(super) fn write(&self, name: &str, text: &str) -> Result<PathBuf, Error> {
        let path = self.dir("client")?.join(name);
        fs::write(&path, text).context("write", &path)?;
        Ok(path)
    }

    /// `variables`, and a `PATH` that has the volume's directory `programs` first, apart from where
    /// the user installs programs later.
    pub(super) fn env(
        &self,
        programs: &str,
        variables: &[(&str, &str)],
    ) -> BTreeMap<String, String> {
        let inherited =
            self.image.recipe().env.get("PATH").map_or(crate::DEFAULT_PATH, String::as_str);
        let (own, mut dirs) =
            (format!("{MOUNT_POINT}/{programs}"), Vec::from_iter(inherited.split(':')));
        dirs.insert(dirs.iter().take_while(|dir| dir.starts_with("/home/user/.")).count(), &own);
        let path = ("PATH".to_owned(), dirs.join(":"));
        variables.iter().map(|&(name, value)| (name.into(), value.into())).chain([path]).collect()
    }

    pub(super) fn check_size(&self, size: Size) -> Result<(), Error> {
        if size.exceeds(self.limit) { Err(self.too_large()) } else { Ok(()) }
    }

    pub(super) fn too_large(&self) -> Error {
        self.request_error(format!(
            "the packages are larger than a volume's {} MiB or {} files; build an image instead",
            self.limit.bytes >> 20,
            self.limit.files
        ))
    }

    pub(super) fn pack(&self, disk: &Path) -> Result<(), Error> {
        self.make_readable()?;
        self.volume.normalize()?;
        erofs::pack(&self.volume, &self.work, disk)
    }

    /// Nothing is set-ID, and the guest's user can read it whoever owns it. Also checks its size.
    pub(super) fn make_readable(&self) -> Result<(), Error> {
        self.volume.forget_attributes();
        files::walk(self.volume.path(), &mut |path, metadata| {
            let is_executable = metadata.is_dir() || metadata.permissions().mode() & 0o111 != 0;
            if metadata.is_symlink() {
                return Ok(());
            }
            files::set_mode(path, if is_executable { 0o755 } else { 0o644 })
        })?;
        self.check_size(Size::of(self.volume.path()))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    pub(super) bytes: u64,
    pub(super) files: u64,
}

impl Size {
    /// Measures a directory that a client may be changing. Files that vanish are skipped.
    pub(super) fn of(dir: &Path) -> Size {
        let (mut size, mut dirs) = (Size::default(), vec![dir.to_owned()]);
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
                let Ok(metadata) = entry.metadata() else { continue };
                size.files += 1;
                size.bytes = size.bytes.saturating_add(metadata.size());
                if metadata.is_dir() {
                    dirs.push(entry.path());
                }
            }
        }
        size
    }

    pub(super) fn exceeds(self, limit: Size) -> bool {
        self.bytes > limit.bytes || self.files > limit.files
    }
}

/// Reads a file from a package. A missing, special or huge file reads as empty.
pub(super) fn read_text(path: &Path) -> String {
    const MAX_BYTES: u64 = 32 << 20;
    let is_regular = path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_BYTES);
    let bytes = is_regular.then(|| fs::read(path).ok()).flatten().unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned()
}

/// The last component of a path.
pub(super) fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// What a guest needs in order to use a volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) links: Vec<(String, String)>,
    pub(crate) imports: Vec<String>,
}
