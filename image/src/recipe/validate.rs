//! The rules for a recipe's values. Each message names the field and the value.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::{Language, Machine, Recipe, Root, Runner};

pub(super) const FORMAT: u32 = 1;

type Checked = Result<(), String>;

impl Recipe {
    pub(crate) fn check(&self) -> Checked {
        check_format(self.format)?;
        check_name("name", &self.name)?;
        let is_one_line = !self.description.contains(char::is_control);
        require(is_one_line, "description", &self.description, "one line of text")?;
        check_root(&self.root)?;
        check_machine(&self.machine)?;
        match self.root.from {
            Some(_) => check_foreign_env(&self.env)?,
            None => check_env("env", &self.env)?,
        }
        check_env("sandbox_env", &self.sandbox_env)?;
        check_env("grants.egress_env", &self.grants.egress_env)?;
        if self.root.from.is_some() && self.build_tools().is_some() {
            return Err("root.from excludes language.build_packages".into());
        }
        self.language.as_ref().map_or(Ok(()), check_language)
    }
}

/// What must hold for one recipe's file before the files that it names are read.
pub(super) fn check_named_files(recipe: &Recipe) -> Checked {
    check_format(recipe.format)?;
    let root = &recipe.root;
    for (path, file) in &root.copy {
        check_path("root.copy", path)?;
        let is_free = !root.files.contains_key(path) && !root.symlinks.contains_key(path);
        require(is_free, "root.copy", path, "absent from root.files and root.symlinks")?;
        check_relative("root.copy", file)?;
    }
    if recipe.container.is_some() {
        return Err("container cannot be set: it comes from docker:// or a Dockerfile".into());
    }
    if !root.binaries.is_empty() {
        return Err("root.binaries cannot be set: use root.copy".into());
    }
    let Some(runner) = recipe.language.as_ref().and_then(|it| it.runner.as_ref()) else {
        return Ok(());
    };
    if !runner.source.is_empty() || !runner.helper_sources.is_empty() {
        return Err("language.runner.source cannot be set: it is read from `file`".into());
    }
    if recipe.extends.is_none() || !runner.file.is_empty() {
        check_relative("language.runner.file", &runner.file)?;
    }
    check_helpers(runner)
}

pub(super) fn check_format(format: u32) -> Checked {
    if format == FORMAT {
        return Ok(());
    }
    Err(format!("format is {format}, but this version of oncevm reads format {FORMAT}"))
}

fn check_root(root: &Root) -> Checked {
    if let Some(base) = &root.from {
        base.checked()?;
        if root.suite != Root::default().suite || !root.packages.is_empty() {
            return Err("root.from excludes root.suite and root.packages".into());
        }
        if !root.conda.is_empty() || !root.without.is_empty() {
            return Err("root.from excludes root.conda and root.without".into());
        }
        if root.apt {
            return Err("root.from excludes root.apt".into());
        }
        if !root.prepare.is_empty() {
            return Err(
                "root.from excludes root.prepare, which runs on the host: use root.steps".into()
            );
        }
    }
    for (path, ids) in &root.owners {
        check_path("root.owners", path)?;
        ids.iter().try_for_each(|id| check_range("root.owners", *id, 0..=u32::MAX - 1))?;
    }
    root.steps.iter().try_for_each(|command| check_command("root.steps", command))?;
    require(is_word(&root.suite, "-"), "root.suite", &root.suite, "a Debian release's name")?;
    check_packages("root.packages", &root.packages)?;
    check_packages("root.without", &root.without)?;
    for spec in &root.conda {
        let is_spec = is_word(spec.trim_start_matches('_'), " !*+,-.<=>_|~");
        require(is_spec, "root.conda", spec, "a package such as \"nodejs\" or \"nodejs 24.*\"")?;
    }
    root.directories.iter().try_for_each(|path| check_path("root.directories", path))?;
    root.files.keys().try_for_each(|path| check_path("root.files", path))?;
    root.binaries.keys().try_for_each(|path| check_path("root.copy", path))?;
    for (path, target) in &root.symlinks {
        check_path("root.symlinks", path)?;
        require(!target.is_empty() && !target.contains('\0'), "root.symlinks", target, "a path")?;
        require(!root.files.contains_key(path), "root.symlinks", path, "absent from root.files")?;
    }
    root.prepare.iter().try_for_each(|command| check_command("root.prepare", command))
}

fn check_packages(field: &str, packages: &[String]) -> Checked {
    packages.iter().try_for_each(|package| {
        // To apt, a leading dash is a flag and a trailing one means "remove".
        let is_name = |it: &str| it.len() >= 2 && is_word(it, "+-.") && !it.ends_with('-');
        let is_package = package.splitn(2, '/').all(is_name);
        require(is_package, field, package, "a Debian package's name")
    })
}

fn check_machine(machine: &Machine) -> Checked {
    check_range("machine.memory_mib", machine.memory_mib, Machine::MEMORY_MIB)?;
    check_range("machine.vcpus", machine.vcpus.into(), Machine::VCPUS)?;
    check_range("machine.writable_mib", machine.writable_mib, 1..=*Machine::MEMORY_MIB.end())?;
    check_range("machine.processes", machine.processes, 1..=32768)?;
    let optional =
        |field, value: Option<u32>, range| value.map_or(Ok(()), |it| check_range(field, it, range));
    optional("machine.scratch_mib", machine.scratch_mib, Machine::SCRATCH_MIB)?;
    optional("machine.scratch_mib_per_second", machine.scratch_mib_per_second, 1..=100_000)?;
    if machine.scratch_mib.is_none() && machine.scratch_mib_per_second.is_some() {
        return Err("machine.scratch_mib_per_second needs machine.scratch_mib".into());
    }
    let mut ids = machine.user.iter().flatten();
    ids.try_for_each(|id| check_range("machine.user", *id, 0..=u32::MAX - 1))?;
    machine.cached.iter().try_for_each(|path| check_path("machine.cached", path))?;
    if let Some(command) = &machine.start {
        check_command("machine.start", command)?;
    }
    let arguments = &machine.kernel_arguments;
    let fits = arguments.len() <= 1024 && arguments.chars().all(|c| matches!(c, ' '..='~'));
    require(fits, "machine.kernel_arguments", arguments, "at most 1024 printable ASCII characters")
}

fn check_language(language: &Language) -> Checked {
    language.aliases.iter().try_for_each(|alias| check_name("language.aliases", alias))?;
    if language.extensions.is_empty() {
        return Err("language.extensions is empty, but its first entry names main.EXT".into());
    }
    for extension in &language.extensions {
        let is_extension = is_word(&extension.to_ascii_lowercase(), "+-_");
        require(is_extension, "language.extensions", extension, "an extension without its dot")?;
    }
    for program in &language.interpreters {
        let is_program = is_word(&program.to_ascii_lowercase(), "+-_.");
        let rule = "a program's name, with no directory";
        require(is_program, "language.interpreters", program, rule)?;
    }
    check_command("language.command", &language.command)?;
    if let Some(command) = &language.compile {
        check_command("language.compile", command)?;
    }
    if let Some(version) = &language.version {
        require(is_word(version, "."), "language.version", version, "a version such as \"3.13\"")?;
    }
    if let Some(context) = &language.context {
        check_command("language.context.command", &context.command)?;
        check_env("language.context.env", &context.env)?;
    }
    check_packages("language.build_packages", &language.build_packages)?;
    language.packages.as_ref().map_or(Ok(()), super::Ecosystem::check)?;
    language.runner.as_ref().map_or(Ok(()), check_runner)
}

fn check_helpers(runner: &Runner) -> Checked {
    let mut names = vec![super::last_component(&runner.file)];
    for file in &runner.helpers {
        let (field, name) = ("language.runner.helpers", super::last_component(file));
        check_relative(field, file)?;
        require(!names.contains(&name), field, file, "named unlike the runner's other files")?;
        names.push(name);
    }
    Ok(())
}

fn check_runner(runner: &Runner) -> Checked {
    check_relative("language.runner.file", &runner.file)?;
    check_helpers(runner)?;
    if let Some(command) = &runner.cells {
        check_command("language.runner.cells", command)?;
    }
    if !runner.command.is_empty() {
        check_command("language.runner.command", &runner.command)?;
    }
    check_env("language.runner.env", &runner.env)?;
    runner.cold_env.iter().try_for_each(|pattern| {
        let is_pattern =
            pattern == "*" || is_variable(pattern.strip_suffix('*').unwrap_or(pattern));
        require(is_pattern, "language.runner.cold_env", pattern, "a name, or a prefix and then *")
    })
}

fn check_relative(field: &str, file: &str) -> Checked {
    let is_file = !file.starts_with('/') && file.rsplit('/').next().is_some_and(is_component);
    require(is_file, field, file, "a file's path, relative to the recipe")
}

pub(crate) fn check_name(field: &str, name: &str) -> Checked {
    let rule = "1 to 64 lower-case letters, digits and \"+-._@\", starting with a letter or digit";
    require(is_name(name), field, name, rule)
}

fn check_path(field: &str, path: &str) -> Checked {
    let is_plain = path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_component));
    require(is_plain, field, path, "an absolute path with no empty, \".\" or \"..\" part")?;
    let covering = super::EMPTY_DIRS.iter().find(|(dir, _)| {
        path.strip_prefix(dir).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    });
    covering.map_or(Ok(()), |(dir, _)| {
        require(false, field, path, &format!("outside {dir}, which is empty in every image"))
    })
}

fn check_command(field: &str, command: &[String]) -> Checked {
    let program = command.first().ok_or_else(|| format!("{field} has an empty command"))?;
    let is_program = !program.is_empty() && !program.starts_with('-') && !program.contains('=');
    require(is_program, field, program, "a program's name or path")?;
    command.iter().try_for_each(|word| require(!word.contains('\0'), field, word, "free of NUL"))
}

fn check_env(field: &str, env: &BTreeMap<String, String>) -> Checked {
    env.iter().try_for_each(|(name, value)| {
        require(is_variable(name), field, name, "a variable's name: letters, digits and \"_\"")?;
        require(!value.contains('\0'), field, value, "free of NUL")
    })
}

/// OCI images may have variables that are not valid shell names, such as `node.name`.
fn check_foreign_env(env: &BTreeMap<String, String>) -> Checked {
    env.iter().try_for_each(|(name, value)| {
        require(!name.is_empty() && !name.contains(['=', '\0']), "env", name, "a variable's name")?;
        require(!value.contains('\0'), "env", value, "free of NUL")
    })
}

fn check_range(field: &str, value: u32, range: RangeInclusive<u32>) -> Checked {
    if range.contains(&value) {
        return Ok(());
    }
    Err(format!("{field}: {value} must be from {} to {}", range.start(), range.end()))
}

fn require(is_valid: bool, field: &str, value: &str, rule: &str) -> Checked {
    if is_valid { Ok(()) } else { Err(format!("{field}: {value:?} must be {rule}")) }
}

/// Whether an image may have this name, which makes it safe as a file name.
pub(crate) fn is_name(name: &str) -> bool {
    name.len() <= 64 && is_word(name, "+-._@")
}

/// Lower-case letters and digits, and after the first of them also `punctuation`.
fn is_word(text: &str, punctuation: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_plain) && text.chars().all(|c| is_plain(c) || punctuation.contains(c))
}

fn is_variable(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn is_component(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains('\0')
}
