//! Compares the config that we asked for with the one that Kconfig produced.

/// The lines of a config that set or unset an option.
pub(super) fn settings(config: &str) -> impl Iterator<Item = &str> {
    let is_setting = |line: &&str| {
        (!line.is_empty() && !line.starts_with('#')) || disabled_option(line).is_some()
    };
    config.lines().map(str::trim).filter(is_setting)
}

/// Kconfig silently drops an option that is misspelt or whose dependencies are off.
pub(super) fn ignored_settings<'a>(wanted: &'a str, result: &str) -> Vec<&'a str> {
    let took_effect = |line: &str| match disabled_option(line) {
        Some(option) => !result.lines().any(|set| set.split('=').next() == Some(option)),
        None => result.lines().any(|set| set == line),
    };
    settings(wanted).filter(|line| !took_effect(line)).collect()
}

fn disabled_option(line: &str) -> Option<&str> {
    let commented = || line.strip_prefix("# ")?.strip_suffix(" is not set");
    line.strip_suffix("=n").or_else(commented).filter(|option| option.starts_with("CONFIG_"))
}
