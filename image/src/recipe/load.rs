//! Reads recipes from files and from the embedded tables.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use toml::{Table, Value};

use super::extend::extend;
use super::validate::{check_format, check_named_files};
use super::{Recipe, Reference, unversioned};
use crate::{Error, digest, embedded};

/// Far above any real recipe or runner; it stops a wrong path from filling memory.
const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_PARENTS: usize = 16;

/// Each is parsed on first use, since a command that runs one job needs only one.
static BUILTINS: [OnceLock<Recipe>; embedded::RECIPES.len()] =
    [const { OnceLock::new() }; embedded::RECIPES.len()];

/// Where a recipe's text is, and so where the files that it names are.
enum Origin {
    File(PathBuf),
    Builtin(&'static str),
}

/// A recipe merged with its parents, with the content of the files that they name.
struct Loaded {
    table: Table,
    /// The directory that `root.from` is relative to.
    base_dir: Option<PathBuf>,
}

impl Recipe {
    /// The built-in recipe with this name or alias, in any letter case, and perhaps `@VERSION`.
    pub fn builtin(name_or_alias: &str) -> Option<Recipe> {
        find_builtin(name_or_alias).map(|index| builtin_at(index).clone())
    }

    /// Whether this is its name or an alias, in any letter case, alone or with its `@VERSION`.
    pub fn answers_to(&self, name: &str) -> bool {
        if Reference::without_scheme(name).is_some() {
            return Reference::parse(name).is_ok_and(|it| it.image_name() == self.name);
        }
        let is_version_right = match name.split_once('@') {
            Some((_, version)) => self.version() == Some(version),
            None => !self.name.contains('@'),
        };
        let aliases = self.language.iter().flat_map(|language| &language.aliases);
        let is_known = |it: &String| unversioned(it).eq_ignore_ascii_case(unversioned(name));
        self.name.eq_ignore_ascii_case(name)
            || (is_version_right && aliases.chain([&self.name]).any(is_known))
    }

    /// Every built-in recipe.
    pub fn builtins() -> Vec<Recipe> {
        builtin_indices().map(|index| builtin_at(index).clone()).collect()
    }

    /// Reads and checks a TOML recipe, and loads the recipes and the files that it names.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Recipe, Error> {
        let path = path.as_ref();
        // The working directory may change before the build.
        let absolute =
            std::path::absolute(path).map_err(|cause| format!("cannot read it: {cause}"));
        absolute
            .and_then(|file| Origin::File(file).load(0)?.finish())
            .map_err(|problem| Error::Recipe { origin: path.display().to_string(), problem })
    }
}

/// A file whose name starts with `_` is only for others to extend.
fn builtin_indices() -> impl Iterator<Item = usize> {
    (0..embedded::RECIPES.len()).filter(|&index| !embedded::RECIPES[index].0.starts_with('_'))
}

fn find_builtin(name: &str) -> Option<usize> {
    let file = format!("{name}.toml");
    let by_file = builtin_indices().find(|&it| embedded::RECIPES[it].0.eq_ignore_ascii_case(&file));
    let may_answer =
        |index: &usize| name.contains('@') || !embedded::RECIPES[*index].0.contains('@');
    by_file.or_else(|| {
        builtin_indices().filter(may_answer).find(|&it| builtin_at(it).answers_to(name))
    })
}

fn builtin_at(index: usize) -> &'static Recipe {
    let (file, _) = embedded::RECIPES[index];
    BUILTINS[index].get_or_init(|| match Origin::Builtin(file).load(0).and_then(Loaded::finish) {
        Ok(recipe) => Recipe { builtin: true, ..recipe },
        // Fixed at compile time, and every one is loaded by the tests.
        Err(problem) => panic!("built-in recipe {file}: {problem}"),
    })
}

impl Origin {
    fn load(&self, depth: usize) -> Result<Loaded, String> {
        let text = match self {
            Self::File(path) => read_text(path)?,
            Self::Builtin(file) => lookup(embedded::RECIPES, file)?.1.to_owned(),
        };
        // The first parse gives errors with line numbers, and the second tells which keys are set.
        let own: Recipe = toml::from_str(&text).map_err(|error| explain(&text, &error))?;
        let mut table: Table = toml::from_str(&text).map_err(|error| explain(&text, &error))?;
        check_named_files(&own)?;
        self.add_copies(&own, &mut table)?;
        self.add_runner(&own, &mut table)?;
        let base_dir = match self {
            Self::File(path) if own.root.from.is_some() => path.parent().map(Path::to_owned),
            _ => None,
        };
        table.remove("extends");
        let Some(name) = &own.extends else { return Ok(Loaded { table, base_dir }) };
        if depth == MAX_PARENTS {
            return Err("the recipes extend each other in a cycle".into());
        }
        let parent = self.parent(name).and_then(|parent| parent.load(depth + 1));
        let parent = parent.map_err(|problem| match problem.ends_with("in a cycle") {
            true => problem,
            false => format!("extends {name:?}: {problem}"),
        })?;
        Ok(Loaded { table: extend(parent.table, table), base_dir: base_dir.or(parent.base_dir) })
    }

    fn parent(&self, name: &str) -> Result<Self, String> {
        let is_file = name.contains('/') || name.to_ascii_lowercase().ends_with(".toml");
        match self {
            Self::File(path) if is_file => Ok(Self::File(path.with_file_name(name))),
            Self::Builtin(_) if is_file => Ok(Self::Builtin(lookup(embedded::RECIPES, name)?.0)),
            _ => find_builtin(name).map(|it| Self::Builtin(embedded::RECIPES[it].0)).ok_or_else(|| {
                "it is neither a built-in image, which `oncevm image list` shows, nor a .toml file"
                    .into()
            }),
        }
    }

    fn read(&self, file: &str) -> Result<String, String> {
        match self {
            Self::File(path) => read_text(&path.with_file_name(file)),
            Self::Builtin(_) => Ok(lookup(embedded::RUNNERS, file)?.1.to_owned()),
        }
    }

    /// Moves text from `root.copy` into `root.files`, and any other file into `root.binaries`.
    fn add_copies(&self, own: &Recipe, table: &mut Table) -> Result<(), String> {
        let Some(Value::Table(root)) = table.get_mut("root") else { return Ok(()) };
        root.remove("copy");
        for (path, file) in &own.root.copy {
            let entry = match (self.read(file), self) {
                (Ok(text), _) if !text.contains('\0') => Ok(("files", text.into())),
                (_, Self::File(recipe)) => {
                    describe_binary(&recipe.with_file_name(file)).map(|it| ("binaries", it))
                }
                (text, Self::Builtin(_)) => text.map(|text| ("files", text.into())),
            };
            let (key, value) = entry.map_err(|cause| format!("root.copy {file:?}: {cause}"))?;
            if let Value::Table(paths) = root.entry(key).or_insert(Table::new().into()) {
                paths.insert(path.clone(), value);
            }
        }
        Ok(())
    }

    fn add_runner(&self, own: &Recipe, table: &mut Table) -> Result<(), String> {
        let runner = own.language.as_ref().and_then(|language| language.runner.as_ref());
        let fields = table.get_mut("language").and_then(|language| language.get_mut("runner"));
        let (Some(runner), Some(Value::Table(fields))) = (runner, fields) else { return Ok(()) };
        let read = |field: &str, file: &String| {
            self.read(file).map_err(|cause| format!("language.runner.{field} {file:?}: {cause}"))
        };
        if !runner.file.is_empty() {
            fields.insert("source".into(), read("file", &runner.file)?.into());
        }
        let helpers = runner.helpers.iter().map(|file| read("helpers", file));
        fields.insert("helper_sources".into(), helpers.collect::<Result<Vec<_>, _>>()?.into());
        Ok(())
    }
}

impl Loaded {
    fn finish(self) -> Result<Recipe, String> {
        let mut recipe: Recipe = self.table.try_into().map_err(|it| it.message().to_owned())?;
        recipe.check()?;
        if let Some(base) = &mut recipe.root.from {
            base.recipe_dir = self.base_dir;
        }
        if let Some(language) = &mut recipe.language
            && let Some(runner) = language.runner.as_mut().filter(|it| it.command.is_empty())
        {
            runner.command = language.command.clone();
        }
        Ok(recipe)
    }
}

type Embedded = (&'static str, &'static str);

fn lookup(table: &[Embedded], file: &str) -> Result<Embedded, String> {
    table.iter().find(|(name, _)| *name == file).copied().ok_or_else(|| "no such file".into())
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot read it: {cause}"))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text")?;
    // Normalize line endings: a script with CRLF does not run.
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// The fields of a [`super::Binary`].
fn describe_binary(path: &Path) -> Result<Value, String> {
    let metadata = path.metadata().map_err(|cause| format!("cannot read it: {cause}"))?;
    if !metadata.is_file() {
        return Err("it is not a regular file".into());
    }
    let (digest, _) = digest::of_file(path).map_err(|error| error.to_string())?;
    let is_executable = metadata.permissions().mode() & 0o100 != 0;
    let source = path.to_str().ok_or("its path is not UTF-8")?;
    let fields = [
        ("digest", digest.into()),
        ("executable", is_executable.into()),
        ("source", source.into()),
    ];
    Ok(Value::Table(fields.into_iter().map(|(key, value)| (key.into(), value)).collect()))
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
