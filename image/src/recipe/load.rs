//! Reads recipes from files and from the embedded tables.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use super::Recipe;
use super::validate::check_format;
use crate::{Error, embedded};

/// Far above any real recipe or runner; it stops a wrong path from filling memory.
const MAX_FILE_BYTES: u64 = 1 << 20;

static BUILTINS: LazyLock<Vec<Recipe>> = LazyLock::new(|| {
    let embedded_runner = |file: &str| {
        let found = embedded::RUNNERS.iter().find(|(name, _)| *name == file);
        found.map(|(_, source)| (*source).to_owned()).ok_or_else(|| "no such runner".to_owned())
    };
    let load = |(file, text): &(&str, &str)| match parse(text, embedded_runner) {
        Ok(recipe) => Recipe { builtin: true, ..recipe },
        // Fixed at compile time, and every one is loaded by the tests.
        Err(problem) => panic!("built-in recipe {file}: {problem}"),
    };
    embedded::RECIPES.iter().map(load).collect()
});

impl Recipe {
    /// The built-in recipe with this name or alias, in any letter case.
    pub fn builtin(name_or_alias: &str) -> Option<Recipe> {
        BUILTINS.iter().find(|recipe| recipe.answers_to(name_or_alias)).cloned()
    }

    /// Whether this is its name or an alias, in any letter case.
    pub fn answers_to(&self, name: &str) -> bool {
        let aliases = self.language.iter().flat_map(|language| &language.aliases);
        aliases.chain([&self.name]).any(|known| known.eq_ignore_ascii_case(name))
    }

    /// Every built-in recipe.
    pub fn builtins() -> Vec<Recipe> {
        BUILTINS.clone()
    }

    /// Reads and checks a TOML recipe, and loads the runner that it names.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Recipe, Error> {
        let path = path.as_ref();
        read_text(path)
            .and_then(|text| parse(&text, |file| read_text(&path.with_file_name(file))))
            .and_then(|recipe| resolve_base_dir(recipe, path))
            .map_err(|problem| Error::Recipe { origin: path.display().to_string(), problem })
    }
}

/// Records the directory that `root.from` is relative to, in case the working directory changes.
fn resolve_base_dir(mut recipe: Recipe, file: &Path) -> Result<Recipe, String> {
    if let Some(base) = &mut recipe.root.from {
        let file = std::path::absolute(file).map_err(|cause| format!("cannot find it: {cause}"))?;
        base.recipe_dir = file.parent().map(Path::to_owned);
    }
    Ok(recipe)
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot read it: {cause}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text")?;
    // Normalize line endings: a script with CRLF does not run.
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn parse(
    text: &str,
    read_relative: impl Fn(&str) -> Result<String, String>,
) -> Result<Recipe, String> {
    let mut recipe: Recipe = toml::from_str(text).map_err(|error| explain(text, &error))?;
    recipe.check()?;
    for (path, file) in std::mem::take(&mut recipe.root.copy) {
        let text = read_relative(&file).map_err(|cause| format!("root.copy {file:?}: {cause}"))?;
        recipe.root.files.insert(path, text);
    }
    if let Some(language) = &mut recipe.language
        && let Some(runner) = &mut language.runner
    {
        if !runner.source.is_empty() || !runner.helper_sources.is_empty() {
            return Err("language.runner.source cannot be set: it is read from `file`".into());
        }
        runner.source = read_relative(&runner.file)
            .map_err(|cause| format!("language.runner.file {:?}: {cause}", runner.file))?;
        for file in &runner.helpers {
            let explain = |cause| format!("language.runner.helpers {file:?}: {cause}");
            runner.helper_sources.push(read_relative(file).map_err(explain)?);
        }
        if runner.command.is_empty() {
            runner.command = language.command.clone();
        }
    }
    Ok(recipe)
}

fn explain(text: &str, error: &toml::de::Error) -> String {
    #[derive(serde::Deserialize)]
    struct Header {
        format: u32,
    }
    // Report a newer format version, rather than the unknown fields that come with it.
    if let Ok(Header { format }) = toml::from_str(text)
        && let Err(problem) = check_format(format)
    {
        return problem;
    }
    let Some(span) = error.span().filter(|span| span.end > 0) else {
        return error.message().to_owned();
    };
    let line = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1;
    format!("line {line}: {}", error.message())
}
