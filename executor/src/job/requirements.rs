//! Finds a job's requirements among its files, and reads the files that those include.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use oncevm_image::{Packages, Recipe};

use super::Job;
use crate::Error;
use crate::guest::Upload;
use crate::text::as_utf8;

/// Locks that say more than `package.json`, but that npm cannot read.
const FOREIGN_LOCKS: [&str; 3] = ["yarn.lock", "pnpm-lock.yaml", "bun.lock"];

impl Job {
    /// Provides the packages that the job's own files ask for: those of the lock, requirements or
    /// project file at the top of its workspace. [`Self::requirements`] takes the place of that file.
    pub fn install(self) -> Self {
        Self { install: true, ..self }
    }

    /// Like [`Self::requirements`], for a file on this host. What it includes is read from there
    /// too, so give only a file that you would give to the package manager.
    pub fn requirements_file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = read_host_file(path).map_err(|cause| {
            Error::invalid("requirements", format!("{}: {cause}", path.display()))
        })?;
        Ok(Self { requirements_dir: path.parent().map(PathBuf::from), ..self.requirements(text) })
    }

    /// The job's packages, and a warning for each thing in its requirements that was passed over.
    pub(crate) fn read_packages(
        &self,
        recipe: &Recipe,
    ) -> Result<(Option<Packages>, Vec<String>), oncevm_image::Error> {
        let (mut warnings, mut found) = (Vec::new(), None);
        if self.install && self.requirements.is_none() {
            let names = Packages::file_names(recipe);
            let refuse = |problem| oncevm_image::Error::Packages { field: "install", problem };
            let name = names.iter().find(|name| self.file_at(name).is_some());
            let name = name.ok_or_else(|| match names {
                [] => refuse(format!("image {} takes no packages", recipe.name)),
                _ => refuse(format!("the files have none of {}", names.join(", "))),
            })?;
            let text = self.read_own_file(name.as_ref());
            found = Some((name, text.map_err(|cause| refuse(format!("{name}: {cause}")))?));
            let unread = FOREIGN_LOCKS
                .iter()
                .filter(|it| *name == "package.json" && self.file_at(it).is_some());
            warnings
                .extend(unread.map(|it| format!("{it} was passed over: npm chooses the releases")));
        }
        let read = |path: &Path| match &self.requirements_dir {
            // A line such as `-e .` is relative to the project, and not to the file that has it.
            Some(_) if path.ends_with("pyproject.toml") && self.file_at(path).is_some() => {
                self.read_own_file(path)
            }
            Some(dir) => read_host_file(&dir.join(path)),
            None => self.read_own_file(path),
        };
        let text = found.as_ref().map(|(_, text)| &**text).or(self.requirements.as_deref());
        let file = text.map(|text| (text, &read as _));
        let packages =
            Packages::new(recipe, &self.packages, file, self.code.as_deref(), &mut warnings);
        match (packages, found) {
            (
                Err(oncevm_image::Error::Packages { field: "requirements", problem }),
                Some((name, _)),
            ) => {
                let problem = format!("{name}: {problem}");
                Err(oncevm_image::Error::Packages { field: "install", problem })
            }
            (packages, _) => Ok((packages?, warnings)),
        }
    }

    fn read_own_file(&self, path: &Path) -> Result<String, String> {
        match self.file_at(path) {
            Some(Upload::Bytes(bytes, _)) => decode(bytes),
            // A link may lead out of the project, and an error would quote what is there.
            Some(Upload::Host(path)) if path.symlink_metadata().is_ok_and(|it| it.is_file()) => {
                read_host_file(path)
            }
            Some(_) => Err("it is not a regular file".into()),
            None => Err("it is not among the job's files".into()),
        }
    }
}

fn read_host_file(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = |file: File| file.take(Packages::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
    File::open(path).and_then(read).map_err(|cause| cause.to_string())?;
    decode(&bytes)
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    if bytes.len() > Packages::MAX_FILE_BYTES {
        return Err(format!("it is larger than {} MiB", Packages::MAX_FILE_BYTES >> 20));
    }
    // Invalid UTF-8 can only be in a comment, so replacing it is harmless.
    Ok(String::from_utf8_lossy(&as_utf8(bytes).map_err(|it| it.to_string())?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(language: &str, job: Job) -> Result<(Option<Packages>, Vec<String>), String> {
        job.read_packages(&Recipe::builtin(language).unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn install_takes_the_most_exact_file_of_the_images_language() {
        let project = Job::default()
            .file("pyproject.toml", "[project]\ndependencies = ['loose']")
            .file("requirements.txt", "-i https://a.test\n-r more/base.txt")
            .file("more/base.txt", "exact==1")
            .file("package.json", r#"{"dependencies": {"node-only": "*"}}"#)
            .file("yarn.lock", "");
        assert_eq!(read("python", project.clone()).unwrap(), (None, vec![]));
        for (language, package, warning) in
            [("python", "exact==1", "-i"), ("ts", "node-only", "yarn")]
        {
            let (packages, warnings) = read(language, project.clone().install()).unwrap();
            assert_eq!(packages, read(language, Job::default().packages([package])).unwrap().0);
            assert!(matches!(&warnings[..], [only] if only.starts_with(warning)), "{warnings:?}");
        }
        let error = read("ruby", project.install()).unwrap_err();
        assert_eq!(error, "install: the files have none of Gemfile.lock");
    }

    #[test]
    fn only_a_file_of_the_host_includes_files_of_the_host() {
        let dir = tempfile::tempdir().unwrap();
        let [secret, file] = ["secret", "requirements.txt"].map(|name| dir.path().join(name));
        std::fs::write(&secret, "hidden").unwrap();
        let include = format!("-r {}", secret.display());
        std::fs::write(&file, &include).unwrap();
        assert!(
            read("python", Job::default().requirements_file(&file).unwrap()).unwrap().0.is_some()
        );

        std::os::unix::fs::symlink(&secret, dir.path().join("link")).unwrap();
        let job = Job::default().project(&crate::Project::open(dir.path()).unwrap());
        for (job, cause) in [
            (job.clone().install(), "not among the job's files"),
            (job.clone().requirements(include), "not among the job's files"),
            (job.requirements("-r link"), "not a regular file"),
        ] {
            let error = read("python", job).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
