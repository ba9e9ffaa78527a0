//! Saves what a program shows to files, and says where.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use oncevm_executor::DisplayData;
use oncevm_server::PLAIN_TEXT;

use crate::tell;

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
pub(crate) struct Saver {
    /// By default a new one among the temporary files.
    folder: Option<PathBuf>,
    number: u64,
    failure: Option<String>,
}

impl Saver {
    pub(crate) fn new(folder: Option<&Path>) -> Result<Self, String> {
        // Rather now than after the work.
        if let Some(folder) = folder {
            fs::create_dir_all(folder).map_err(|error| {
                format!("cannot save displays in {}: {error}", folder.display())
            })?;
        }
        Ok(Self { folder: folder.map(Path::to_owned), ..Self::default() })
    }

    pub(crate) fn save(&mut self, forms: &[DisplayData]) {
        match self.write(forms) {
            Ok(paths) => tell(format_args!("saved {}", paths.join(" and "))),
            Err(error) => self.failure = Some(format!("cannot save a display: {error}")),
        }
    }

    pub(crate) fn finish(self) -> Result<(), String> {
        self.failure.map_or(Ok(()), Err)
    }

    /// The forms get the first number that replaces no file.
    fn write(&mut self, forms: &[DisplayData]) -> io::Result<Vec<String>> {
        let folder = match &mut self.folder {
            Some(folder) => folder,
            none => none.insert(tempfile::TempDir::with_prefix("oncevm-displays-")?.keep()),
        };
        let mut paths = Vec::new();
        let mut is_new = true;
        for DisplayData { mime, bytes, .. } in forms {
            let extension = EXTENSIONS.iter().find(|it| it.0 == mime).map_or("bin", |it| it.1);
            let path = |number| folder.join(format!("display-{number}.{extension}"));
            self.number += u64::from(std::mem::take(&mut is_new));
            while path(self.number).symlink_metadata().is_ok() {
                self.number += 1;
            }
            File::create_new(path(self.number))?.write_all(bytes)?;
            paths.push(path(self.number).display().to_string());
        }
        Ok(paths)
    }
}

/// What to print of it. A picture's text says only that it is one.
pub(crate) fn plain_text(forms: &[DisplayData]) -> Option<&str> {
    let is_picture = forms.iter().any(|it| it.mime.starts_with("image/"));
    forms.iter().find(|it| it.mime == PLAIN_TEXT && !is_picture)?.text()
}
