//! Chooses where a job's source is saved, so that it never overwrites one of the user's files.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use oncevm_image::Recipe;
use oncevm_protocol::paths;

use super::{Job, Mode};
use crate::guest::Upload;
use crate::images::setup::{SEPARATE_STEM, main_name, separate_name};
use crate::{Change, ChangeKind, Error};

/// The file that holds a job's source.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    main_name: String,
    pub(crate) kind: SourceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SourceKind {
    /// `main.EXT`, in a VM whose files are not read back.
    Main,
    /// `main.EXT`, which is one of the job's files and has the same content.
    UsersFile,
    /// A reserved name, which leaves `main.EXT` to the user.
    Separate,
}

impl Source {
    /// `None` if the job saves no source.
    pub(crate) fn of(job: &Job, recipe: &Recipe, is_in_sandbox: bool) -> Option<Self> {
        let (code, main_name) = (job.main_source()?, main_name(recipe)?);
        let kind = match job.file_at(&main_name) {
            _ if job.directory().is_some() => SourceKind::Separate,
            Some(upload) if has_content(upload, code) => SourceKind::UsersFile,
            None if !job.diff && !is_in_sandbox => SourceKind::Main,
            _ => SourceKind::Separate,
        };
        Some(Self { main_name, kind })
    }

    pub(crate) fn name(&self) -> String {
        match self.kind {
            SourceKind::Separate => separate_name(&self.main_name),
            _ => self.main_name.clone(),
        }
    }

    pub(crate) fn path(&self) -> PathBuf {
        Path::new(paths::WORKSPACE).join(self.name())
    }

    /// Replaces the word `main.EXT` in `command` with the source's name.
    pub(crate) fn substitute(&self, command: &[String]) -> Vec<String> {
        let is_separator = |c: char| !c.is_alphanumeric() && !"_./-".contains(c);
        let replace = |piece: &str| {
            let word = piece.trim_end_matches(is_separator);
            match word.strip_suffix(&self.main_name) {
                Some(directory @ ("" | "./" | "/workspace/")) => {
                    format!("{directory}{}{}", self.name(), &piece[word.len()..])
                }
                _ => piece.to_owned(),
            }
        };
        command.iter().map(|it| it.split_inclusive(is_separator).map(replace).collect()).collect()
    }

    /// Refuses a recipe whose command does not name `main.EXT`, since it would run the user's file
    /// instead of the source.
    pub(crate) fn check_is_named(&self, job: &Job, recipe: &Recipe) -> Result<(), Error> {
        let Some(language) = &recipe.language else { return Ok(()) };
        let (field, command) = match (&language.compile, &language.runner) {
            (Some(command), _) => ("language.compile", command),
            (_, Some(runner)) => ("language.runner.command", &runner.command),
            _ => ("language.command", &language.command),
        };
        if self.kind != SourceKind::Separate
            || job.effective_mode() == Mode::Command
            || self.substitute(command) != *command
        {
            return Ok(());
        }
        let (image, main) = (&recipe.name, &self.main_name);
        let problem = format!(
            "image {image} cannot run code with a diff, in a sandbox or beside another {main}, \
             since its {field} does not name {main}; add that to its recipe"
        );
        Err(Error::invalid("code", problem))
    }
}

/// The reserved path, which no diff shows.
pub(crate) fn separate_path(recipe: &Recipe) -> Option<PathBuf> {
    main_name(recipe).map(|name| Path::new(paths::WORKSPACE).join(separate_name(&name)))
}

/// Whether a change is to the reserved path, or is a copy of `code` that a wildcard moved or
/// copied.
pub(crate) fn is_source(change: &Change, recipe: &Recipe, code: Option<&[u8]>) -> bool {
    let name = change.path.file_name().unwrap_or_default().to_string_lossy();
    name.contains(SEPARATE_STEM)
        && (separate_path(recipe).as_ref() == Some(&change.path)
            || (change.change == ChangeKind::Added
                && code.is_some_and(|code| change.content.as_deref() == Some(code))))
}

/// Fails if the absolute `path` is the one reserved for a job's source.
pub(crate) fn check_not_reserved(field: &str, path: &Path, recipe: &Recipe) -> Result<(), Error> {
    if separate_path(recipe).as_deref() == Some(path) {
        return Err(Error::invalid(field, format!("{path:?} is reserved for a job's source")));
    }
    Ok(())
}

impl Job {
    pub(crate) fn check_no_file_is_reserved(&self, recipe: &Recipe) -> Result<(), Error> {
        let given = separate_path(recipe).filter(|it| self.file_at(it).is_some());
        given.map_or(Ok(()), |path| check_not_reserved("files", &path, recipe))
    }
}

fn has_content(upload: &Upload, content: &[u8]) -> bool {
    match upload {
        Upload::Bytes(bytes, _) => **bytes == *content,
        Upload::Host(path) => {
            let mut bytes = Vec::new();
            let read = |file: File| file.take(content.len() as u64 + 1).read_to_end(&mut bytes);
            path.symlink_metadata().is_ok_and(|it| it.is_file())
                && File::open(path).and_then(read).is_ok()
                && bytes == content
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(job: &Job, is_in_sandbox: bool) -> Option<Source> {
        Source::of(job, &Recipe::builtin("python").unwrap(), is_in_sandbox)
    }

    #[test]
    fn the_source_is_named_main_only_if_that_hides_no_user_file() {
        let job = || Job::new("python", "code");
        for (job, is_in_sandbox, name) in [
            (job(), false, "main.py"),
            (job().file("test_main.py", "import main"), false, "main.py"),
            (job().file("./main.py", "code").diff(), true, "main.py"),
            (job().file("main.py", "theirs"), false, "_oncevm_main.py"),
            (job().diff(), false, "_oncevm_main.py"),
            (job(), true, "_oncevm_main.py"),
        ] {
            assert_eq!(source(&job, is_in_sandbox).unwrap().name(), name);
        }
        assert!(source(&job().mode(Mode::Cell), true).is_none());
    }

    #[test]
    fn only_the_images_own_extension_is_reserved() {
        let recipe = Recipe::builtin("python").unwrap();
        let check = |name| Job::new("python", "").file(name, "").check_no_file_is_reserved(&recipe);
        check("_oncevm_main.csv").unwrap();
        let error = check("./_oncevm_main.py").unwrap_err().to_string();
        assert!(error.contains("reserved for a job's source"), "{error}");
    }

    #[test]
    fn only_the_whole_word_is_substituted() {
        let source = source(&Job::new("python", ""), true).unwrap();
        let command = ["main.py", "cat ./main.py>x;wc 'main.py'", "lib/main.py domain.py main.pyc"];
        assert_eq!(
            source.substitute(&command.map(String::from)),
            ["_oncevm_main.py", "cat ./_oncevm_main.py>x;wc '_oncevm_main.py'", command[2]]
        );
    }

    #[test]
    fn a_command_that_does_not_name_the_source_is_refused() {
        let (job, mut recipe) = (Job::new("bash", "").diff(), Recipe::builtin("bash").unwrap());
        let source = Source::of(&job, &recipe, false).unwrap();
        source.check_is_named(&job, &recipe).unwrap();
        let language = recipe.language.as_mut().unwrap();
        (language.command, language.runner) = (vec!["/opt/run".into()], None);
        let error = source.check_is_named(&job, &recipe).unwrap_err().to_string();
        assert!(error.contains("language.command does not name main.sh"), "{error}");
    }
}
