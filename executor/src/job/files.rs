//! A job's input files.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use oncevm_protocol::paths;

use super::Job;
use crate::guest::{Session, Upload, Writer};
use crate::{Error, Project};

const MAX_NAME_BYTES: usize = 255;

impl Job {
    /// Adds a file at `path`, which is relative to `/workspace`. Parent directories are created.
    pub fn file(mut self, path: impl Into<PathBuf>, content: impl AsRef<[u8]>) -> Self {
        self.files.push((path.into(), Upload::Bytes(content.as_ref().into(), None)));
        self
    }

    /// Like [`Self::file`], with permission bits such as `0o755`.
    pub fn file_with_mode(
        mut self,
        path: impl Into<PathBuf>,
        content: impl AsRef<[u8]>,
        mode: u32,
    ) -> Self {
        self.files.push((path.into(), Upload::Bytes(content.as_ref().into(), Some(mode))));
        self
    }

    /// Copies a project's files into `/workspace`. They are read as they are sent, and only the
    /// image's writable space limits them.
    pub fn project(mut self, project: &Project) -> Self {
        // The project goes first, so that a file added separately overrides the project's.
        self.files.splice(..0, project.uploads());
        self.temporary_files.extend(project.temporary_files());
        self
    }

    /// Whether its project brings a repository's history.
    pub(crate) fn has_history(&self) -> bool {
        !self.temporary_files.is_empty()
    }

    /// The files that are held in memory, and not read from the host.
    pub(super) fn inline_files(&self) -> impl Iterator<Item = (&Path, &[u8], Option<u32>)> {
        self.files.iter().filter_map(|(path, upload)| match upload {
            Upload::Bytes(bytes, mode) => Some((&**path, &**bytes, *mode)),
            Upload::Host(_) => None,
        })
    }

    pub(super) fn check_files(&self) -> Result<(), Error> {
        let refuse = |path: &Path, problem: &str| {
            Err(Error::invalid("files", format!("{:.300} {problem}", format!("{path:?}"))))
        };
        let mut seen = BTreeSet::new();
        for (path, _, mode) in self.inline_files() {
            let is_plain = |part: Component| match part {
                Component::Normal(name) => name.len() <= MAX_NAME_BYTES,
                other => other == Component::CurDir,
            };
            let absolute = match Session::locate(path) {
                Ok(absolute) => absolute,
                Err(error) => return refuse(path, &format!("is unusable: {error}")),
            };
            let inside = absolute.strip_prefix(paths::WORKSPACE).ok();
            let inside =
                inside.filter(|it| it.file_name().is_some() && it.components().all(is_plain));
            if inside.is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
                return refuse(
                    path,
                    "must be a file in /workspace, with no .. and no name over 255 bytes",
                );
            } else if mode.is_some_and(|mode| mode > 0o777) {
                return refuse(path, "has a mode above 0o777; in JSON, write 493 or \"755\"");
            } else if !seen.insert(absolute) {
                return refuse(path, "is given twice");
            }
        }
        let mut pairs = seen.iter().zip(seen.iter().skip(1));
        match pairs.find(|(first, second)| second.starts_with(first)) {
            Some((path, _)) => refuse(path, "is both a file and a directory"),
            None => Ok(()),
        }
    }

    /// The file that the job puts at this path in the workspace.
    pub(super) fn file_at(&self, name: impl AsRef<Path>) -> Option<&Upload> {
        let absolute = in_workspace(name.as_ref());
        self.files
            .iter()
            .rfind(|(path, _)| in_workspace(path) == absolute)
            .map(|(_, upload)| upload)
    }

    pub(crate) fn put_files(&self, writer: &mut Writer) -> Result<(), Error> {
        self.files.iter().try_for_each(|(path, upload)| writer.upload(path, upload))
    }
}

fn in_workspace(path: &Path) -> PathBuf {
    Path::new(paths::WORKSPACE).join(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(files: &str) -> Result<(), String> {
        let job = Job::from_json(format!(r#"{{"code": "a", "files": [{files}]}}"#).as_bytes());
        job.and_then(|job| job.check_files()).map_err(|error| error.to_string())
    }

    #[test]
    fn common_forms_of_paths_and_modes_are_accepted() {
        for files in [
            r#"{"path": "./a//b", "text": "", "mode": "0755"}, {"path": "a/c", "base64": "YQ"}"#,
            r#"{"path": "/workspace/a", "text": "", "mode": 493}, {"path": "a.b", "text": ""}"#,
            r#"{"path": "main.py", "text": "b"}"#,
        ] {
            assert_eq!(check(files), Ok(()));
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        let named = |path: &str| format!(r#"{{"path": "{path}", "text": ""}}"#);
        for (files, cause) in [
            (named("../a"), "must be a file in /workspace"),
            (named("/etc/passwd"), "must be a file in /workspace"),
            (named(""), "must be a file in /workspace"),
            (named("a/"), "must be a file in /workspace"),
            (named(&"a".repeat(256)), "over 255 bytes"),
            (named(&"a/".repeat(3000)), "longer than 4,095"),
            (named("a\\u0000"), "NUL"),
            ([named("a"), named("./a")].join(","), "given twice"),
            ([named("a/b"), named("a.b"), named("a")].join(","), "both a file and a directory"),
            (r#"{"path": "a"}"#.into(), "files[0].text: give either"),
            (r#"{"path": "a", "base64": "!"}"#.into(), "files[0].base64"),
            (r#"{"path": "a", "text": "", "mode": 755}"#.into(), "write 493"),
            (r#"{"path": "a", "text": "", "mode": "rwx"}"#.into(), "files[0].mode"),
        ] {
            let error = check(&files).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
