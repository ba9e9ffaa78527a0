//! Saves a program's displays to files, and prints their paths.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use oncevm_executor::DisplayData;
use oncevm_server::PLAIN_TEXT;

use crate::output::notify;

/// The guest never chooses a file's name.
const EXTENSIONS: [(&str, &str); 10] = [
    ("application/json", "json"),
    ("application/pdf", "pdf"),
    ("image/gif", "gif"),
    ("image/jpeg", "jpg"),
    ("image/png", "png"),
    ("image/svg+xml", "svg"),
    ("text/html", "html"),
    ("text/latex", "tex"),
    ("text/markdown", "md"),
    (PLAIN_TEXT, "txt"),
];

#[derive(Default)]
pub(crate) struct DisplaySaver {
    /// By default a new temporary directory.
    directory: Option<PathBuf>,
    number: u64,
    failure: Option<Error>,
}

impl DisplaySaver {
    pub(crate) fn new(directory: Option<&Path>) -> Result<Self> {
        // Fail now, not after the run.
        if let Some(directory) = directory {
            fs::create_dir_all(directory)
                .with_context(|| format!("cannot save displays in {}", directory.display()))?;
        }
        Ok(Self { directory: directory.map(Path::to_owned), ..Self::default() })
    }

    pub(crate) fn save(&mut self, forms: &[DisplayData]) {
        match self.write(forms) {
            Ok(paths) => notify(format_args!("saved {}", paths.join(" and "))),
            Err(error) => self.failure = Some(Error::new(error).context("cannot save a display")),
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }

    /// Uses the next number that overwrites no file.
    fn write(&mut self, forms: &[DisplayData]) -> io::Result<Vec<String>> {
        let directory = match &mut self.directory {
            Some(directory) => directory,
            none => none.insert(tempfile::TempDir::with_prefix("oncevm-displays-")?.keep()),
        };
        let mut paths = Vec::new();
        self.number += 1;
        for DisplayData { mime, bytes, .. } in forms {
            let extension = EXTENSIONS.iter().find(|it| it.0 == mime).map_or("bin", |it| it.1);
            let path = |number| directory.join(format!("display-{number}.{extension}"));
            while path(self.number).symlink_metadata().is_ok() {
                self.number += 1;
            }
            File::create_new(path(self.number))?.write_all(bytes)?;
            paths.push(path(self.number).display().to_string());
        }
        Ok(paths)
    }
}

/// A display's text to print. An image has none, since its text is only a placeholder.
pub(crate) fn plain_text(forms: &[DisplayData]) -> Option<&str> {
    let is_image = forms.iter().any(|it| it.mime.starts_with("image/"));
    forms.iter().find(|it| it.mime == PLAIN_TEXT && !is_image)?.text()
}
