//! What a recipe sets up in every guest: the agent's settings, the environment and the warm runner.

use std::collections::BTreeMap;

use oncevm_image::{Machine, Recipe, Runner, Volume};
use oncevm_protocol::{Program, Settings, paths};

/// In the workspace, so that the source's relative imports find the user's files.
pub(crate) const SEPARATE_STEM: &str = "_oncevm_main";

const PROGRAM_VARIABLE: &str = "ONCEVM_PROGRAM";

pub(crate) type Environment = BTreeMap<String, String>;

/// What the agent sets up before the snapshot. With a volume, the runner is started later.
pub(crate) fn settings(recipe: &Recipe, volume: Option<&Volume>) -> Settings {
    let files = runner_of(recipe).into_iter().flat_map(Runner::files);
    Settings {
        writable_mib: recipe.machine.writable_mib,
        processes: recipe.machine.processes,
        source_names: main_name(recipe).map(|name| [name.clone(), separate_name(&name)]),
        runner_files: files.map(|(name, source)| (name.into(), source.into())).collect(),
        start: recipe
            .machine
            .start
            .as_ref()
            .map(|it| program(it, &[], environment(recipe, volume))),
        runner: warm_runner(recipe, None).filter(|_| volume.is_none()),
        cached: recipe.machine.cached.clone(),
        user: recipe.machine.user.unwrap_or(Machine::DEFAULT_USER),
        volume_links: volume.map(|volume| volume.links().to_vec()),
        has_tools_disk: false,
        has_scratch_disk: recipe.machine.scratch_mib.is_some(),
        has_saved_files: false,
    }
}

pub(crate) fn warm_runner(recipe: &Recipe, volume: Option<&Volume>) -> Option<Program> {
    let mut env = environment(recipe, volume);
    env.extend(volume.map(|volume| ("ONCEVM_IMPORT".into(), volume.imports().join(" "))));
    runner_of(recipe).map(|runner| program(&runner.command, &[], runner_env(runner, env, "warm")))
}

pub(crate) fn runner_of(recipe: &Recipe) -> Option<&Runner> {
    recipe.language.as_ref()?.runner.as_ref()
}

/// Where a sandbox gets the runner of this built-in image, for further contexts.
pub(crate) fn context_runner_directory(language: &Recipe) -> String {
    format!("{}/{}", paths::RUNNER, language.name)
}

pub(crate) fn environment(recipe: &Recipe, volume: Option<&Volume>) -> Environment {
    let standard = [
        ("PATH", oncevm_image::DEFAULT_PATH),
        ("HOME", paths::HOME),
        ("USER", "user"),
        ("LOGNAME", "user"),
        ("LANG", "C.UTF-8"),
        ("ONCEVM_INPUTS", paths::INPUTS),
        ("ONCEVM_RESULT", paths::RESULT),
    ];
    let standard = standard.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let volume_env = volume.into_iter().flat_map(|volume| volume.env().clone());
    let compiles = recipe.language.as_ref().is_some_and(|language| language.compile.is_some());
    let program = compiles.then(|| (PROGRAM_VARIABLE.into(), paths::PROGRAM.into()));
    standard.into_iter().chain(program).chain(recipe.env.clone()).chain(volume_env).collect()
}

/// `command` is from a recipe, where no shell need expand `$ONCEVM_PROGRAM`. `args` stay as they are.
pub(crate) fn program(command: &[String], args: &[String], environment: Environment) -> Program {
    let expand = |word: &String| match word.split_once(&format!("${PROGRAM_VARIABLE}")) {
        Some((before, "")) if !before.ends_with('\\') => format!("{before}{}", paths::PROGRAM),
        _ => word.replace(&format!("${{{PROGRAM_VARIABLE}}}"), paths::PROGRAM),
    };
    let arguments = command.iter().map(expand).chain(args.iter().cloned()).collect();
    Program { arguments, environment: environment.into_iter().collect(), ..Program::default() }
}

/// Sets a recipe's variable. A value that ends in a separator is prepended to the existing one.
pub(crate) fn merge_variable(env: &mut Environment, name: &str, value_in_recipe: &str) {
    let value = match (value_in_recipe.strip_suffix([':', ' ']), env.get(name)) {
        (Some(_), Some(existing)) if !existing.is_empty() => format!("{value_in_recipe}{existing}"),
        (alone, _) => alone.unwrap_or(value_in_recipe).to_owned(),
    };
    env.insert(name.into(), value);
}

pub(crate) fn runner_env(runner: &Runner, mut env: Environment, start: &str) -> Environment {
    for (name, value_in_recipe) in &runner.env {
        merge_variable(&mut env, name, value_in_recipe);
    }
    env.insert("ONCEVM_RUNNER".into(), start.into());
    env
}

pub(crate) fn main_name(recipe: &Recipe) -> Option<String> {
    recipe.language.as_ref().map(|language| format!("main.{}", language.extensions[0]))
}

/// The name of a source that must leave `main.EXT` to the user.
pub(crate) fn separate_name(main_name: &str) -> String {
    main_name.replacen("main", SEPARATE_STEM, 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipes_commands_can_name_the_compiled_program() {
        let command =
            ["$ONCEVM_PROGRAM", "-o$ONCEVM_PROGRAM", "${ONCEVM_PROGRAM}.c", "$ONCEVM_PROGRAMS"];
        let env = environment(&Recipe::builtin("go").unwrap(), None);
        assert_eq!(env["ONCEVM_PROGRAM"], paths::PROGRAM);
        let words =
            program(&command.map(String::from), &[command[0].into()], env).arguments.join(" ");
        assert_eq!(
            words.replace(paths::PROGRAM, "P"),
            "P -oP P.c $ONCEVM_PROGRAMS $ONCEVM_PROGRAM"
        );
    }
}
