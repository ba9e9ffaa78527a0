//! Reads one instruction. Its words keep their quotes and variables until it is planned.

use std::path::PathBuf;

use super::lines::{Heredoc, Line, words};
use super::mount::{self, NO_SSH, boolean};

#[derive(Clone, Debug)]
pub(super) enum Instruction {
    From(From),
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    Expose(Vec<String>),
    Volume(Vec<String>),
    StopSignal(String),
    OnBuild(String),
    Run(Run),
    Copy(Copy),
    /// `MAINTAINER` and `HEALTHCHECK`.
    Ignored,
    /// Docker takes it. This says why it is refused, which happens only if its stage is needed.
    Unsupported(String),
}

#[derive(Clone, Debug)]
pub(super) struct From {
    pub(super) base: String,
    /// In lower case.
    pub(super) name: Option<String>,
    pub(super) platform: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) enum Command {
    Shell(String),
    Exec(Vec<String>),
    /// A heredoc that starts with `#!`.
    Script(String),
}

#[derive(Clone, Debug)]
pub(super) struct Run {
    pub(super) command: Command,
    pub(super) mounts: Vec<String>,
    pub(super) has_network: bool,
    /// In place of the stage's. A Dockerfile cannot say this.
    pub(super) user: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Copy {
    pub(super) sources: Vec<String>,
    pub(super) heredocs: Vec<Heredoc>,
    pub(super) destination: String,
    pub(super) from: Option<String>,
    /// In place of the build's. A Dockerfile cannot say this.
    pub(super) context: Option<PathBuf>,
    pub(super) owner: Option<String>,
    pub(super) mode: Option<String>,
    pub(super) excludes: Vec<String>,
    pub(super) keeps_parents: bool,
    pub(super) unpacks: bool,
}

type Flags = Vec<(String, String)>;

pub(super) const NO_URL: &str = "a URL or a git repository as a source is not supported: download \
                                 it with RUN, and grant the build that egress";

impl Instruction {
    pub(super) fn parse(line: &Line, escape: char) -> Result<Instruction, String> {
        let (keyword, rest) = first_word(&line.text);
        let keyword = keyword.to_ascii_uppercase();
        let known: &[&str] = match keyword.as_str() {
            "FROM" => &["platform"],
            "RUN" => &["mount", "network", "security", "device"],
            "COPY" => &["from", "chown", "chmod", "link", "exclude", "parents"],
            "ADD" => &["chown", "chmod", "link", "exclude", "unpack", "checksum", "keep-git-dir"],
            "HEALTHCHECK" => &["interval", "timeout", "start-period", "start-interval", "retries"],
            "ARG" | "CMD" | "ENTRYPOINT" | "ENV" | "EXPOSE" | "LABEL" | "MAINTAINER"
            | "ONBUILD" | "SHELL" | "STOPSIGNAL" | "USER" | "VOLUME" | "WORKDIR" => &[],
            _ => {
                return Err(format!(
                    "{:.40} is not an instruction",
                    keyword.escape_debug().to_string()
                ));
            }
        };
        let parsed = take_flags(rest, escape, known).and_then(|(flags, rest)| {
            if rest.is_empty() && !matches!(keyword.as_str(), "CMD" | "ENTRYPOINT") {
                return Err("it needs an argument".into());
            }
            Self::with_arguments(&keyword, flags, rest, line, escape)
        });
        match parsed {
            Ok(Self::Unsupported(why)) => Ok(Self::Unsupported(format!("{keyword}: {why}"))),
            parsed => parsed.map_err(|problem| format!("{keyword}: {problem}")),
        }
    }

    fn with_arguments(
        keyword: &str,
        flags: Flags,
        rest: &str,
        line: &Line,
        escape: char,
    ) -> Result<Instruction, String> {
        Ok(match keyword {
            "FROM" => Self::From(from(flags, rest)?),
            "RUN" => run(flags, rest, &line.heredocs)?,
            "COPY" | "ADD" => copy(flags, rest, &line.heredocs, keyword == "ADD")?,
            "ARG" => {
                Self::Arg(words(rest, escape).into_iter().map(pair).collect::<Result<_, _>>()?)
            }
            "ENV" => Self::Env(pairs(rest, escape)?),
            "LABEL" => Self::Label(pairs(rest, escape)?),
            "WORKDIR" => Self::Workdir(rest.into()),
            "USER" => Self::User(rest.into()),
            "STOPSIGNAL" => Self::StopSignal(rest.into()),
            "CMD" => Self::Cmd(command(rest)?),
            "ENTRYPOINT" => Self::Entrypoint(command(rest)?),
            "EXPOSE" => Self::Expose(rest.split_whitespace().map(String::from).collect()),
            "VOLUME" => Self::Volume(list(rest)?),
            "SHELL" => Self::Shell(
                json(rest)?
                    .filter(|words| !words.is_empty())
                    .ok_or("it takes a JSON array, such as [\"/bin/bash\", \"-c\"]")?,
            ),
            "ONBUILD" => match &*first_word(rest).0.to_ascii_uppercase() {
                inner @ ("ONBUILD" | "FROM" | "MAINTAINER") => {
                    return Err(format!("it cannot hold {inner}"));
                }
                _ => Self::OnBuild(with_heredocs(rest, &line.heredocs)),
            },
            "HEALTHCHECK" if !["CMD", "NONE"].contains(&&*first_word(rest).0.to_uppercase()) => {
                return Err("it takes CMD and a command, or NONE".into());
            }
            _ => Self::Ignored,
        })
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

/// A flag without a value has the value `true`.
fn take_flags<'a>(
    mut rest: &'a str,
    escape: char,
    known: &[&str],
) -> Result<(Flags, &'a str), String> {
    let mut flags = Flags::new();
    for word in words(rest, escape).into_iter().take_while(|word| word.starts_with("--")) {
        rest = rest[word.len()..].trim_start();
        if word == "--" {
            break;
        }
        let is_switch = ["--link", "--parents", "--unpack", "--keep-git-dir"].contains(&word);
        let (name, value) = word[2..].split_once('=').unwrap_or((&word[2..], "true"));
        if !known.contains(&name) {
            return Err(format!("it has no flag --{}", name.escape_debug()));
        } else if !is_switch && !word.contains('=') {
            return Err(format!("--{name} needs = and a value"));
        } else if !["mount", "exclude", "device"].contains(&name)
            && flags.iter().any(|(earlier, _)| earlier == name)
        {
            return Err(format!("--{name} is repeated"));
        }
        flags.push((name.into(), value.replace(['"', '\''], "")));
    }
    Ok((flags, rest))
}

fn from(mut flags: Flags, rest: &str) -> Result<From, String> {
    let (base, name) = match rest.split_whitespace().collect::<Vec<_>>()[..] {
        [base] => (base, None),
        [base, word, name] if word.eq_ignore_ascii_case("AS") => (base, Some(name.to_lowercase())),
        _ => return Err("it takes an image, and then perhaps AS and a name".into()),
    };
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if let Some(name) = name.as_ref().filter(|name| !is_name(name)) {
        return Err(format!("{name:?} must be a letter, and then letters, digits and \"-_.\""));
    }
    Ok(From { base: base.into(), name, platform: flags.pop().map(|(_, value)| value) })
}

fn run(flags: Flags, rest: &str, heredocs: &[Heredoc]) -> Result<Instruction, String> {
    let command = match heredocs {
        [] => command(rest)?,
        [only] if words(rest, '\\').len() == 1 => match only.content() {
            script if script.starts_with("#!") => Command::Script(script),
            text => Command::Shell(text),
        },
        _ => Command::Shell(with_heredocs(rest, heredocs)),
    };
    if matches!(&command, Command::Exec(words) if words.is_empty()) {
        return Err("its command is empty".into());
    }
    let mut run = Run { command, mounts: Vec::new(), has_network: true, user: None };
    for (name, value) in flags {
        let is_ssh = || mount::fields(&value).any(|(name, value)| name == "type" && value == "ssh");
        match (name.as_str(), value.as_str()) {
            ("mount", _) if is_ssh() => return Ok(Instruction::Unsupported(NO_SSH.into())),
            ("mount", _) => run.mounts.push(value),
            ("network", "none") => run.has_network = false,
            ("network", "default") | ("security", "sandbox") => {}
            _ => return Ok(Instruction::Unsupported(format!("--{name}={value} is not supported"))),
        }
    }
    Ok(Instruction::Run(run))
}

fn copy(
    flags: Flags,
    rest: &str,
    heredocs: &[Heredoc],
    unpacks: bool,
) -> Result<Instruction, String> {
    let mut sources = match heredocs {
        [] => list(rest)?,
        _ => words(rest, '\\').into_iter().map(String::from).collect(),
    };
    let destination = sources.pop().filter(|it| !sources.is_empty() && !it.starts_with("<<"));
    let destination = destination.ok_or("it needs a source and a destination")?;
    sources.retain(|source| Heredoc::opened_by(source).is_none());
    if sources.iter().any(|source| is_remote(source)) {
        return Ok(Instruction::Unsupported(NO_URL.into()));
    }
    let heredocs = heredocs.to_vec();
    let mut copy = Copy { sources, heredocs, destination, unpacks, ..Copy::default() };
    for (name, value) in flags {
        let is_on = || boolean(&value).ok_or_else(|| format!("--{name} is true or false"));
        match name.as_str() {
            "from" => copy.from = Some(value),
            "chown" => copy.owner = Some(value),
            "chmod" => copy.mode = Some(value),
            "exclude" => copy.excludes.push(value),
            "parents" => copy.keeps_parents = is_on()?,
            "unpack" => copy.unpacks = is_on()?,
            // It lets Docker reuse the layer on another base. The files are the same without it.
            "link" => _ = is_on()?,
            _ => {
                return Ok(Instruction::Unsupported(format!(
                    "--{name} is for a URL, and {NO_URL}"
                )));
            }
        }
    }
    Ok(Instruction::Copy(copy))
}

pub(super) fn is_remote(source: &str) -> bool {
    let source = source.trim_start_matches(['"', '\'']);
    ["http://", "https://", "git://", "ssh://", "git@"].iter().any(|it| source.starts_with(it))
}

fn with_heredocs(line: &str, heredocs: &[Heredoc]) -> String {
    heredocs.iter().fold(line.into(), |text, it| format!("{text}\n{}{}", it.raw, it.name))
}

/// `None` if it is not JSON, and so is in the shell's form.
fn json(text: &str) -> Result<Option<Vec<String>>, String> {
    if serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).is_err() {
        return Ok(None);
    }
    serde_json::from_str(text).map_err(|_| "its JSON array may hold only strings".into())
}

fn command(text: &str) -> Result<Command, String> {
    Ok(match json(text)? {
        None if !text.is_empty() => Command::Shell(text.into()),
        words => Command::Exec(words.unwrap_or_default()),
    })
}

fn list(text: &str) -> Result<Vec<String>, String> {
    Ok(json(text)?.unwrap_or_else(|| text.split_whitespace().map(String::from).collect()))
}

fn pair(word: &str) -> Result<(String, Option<String>), String> {
    match word.split_once('=') {
        Some(("", _)) => Err(format!("{word:?} has no name before its =")),
        Some((name, value)) => Ok((name.into(), Some(value.into()))),
        None => Ok((word.into(), None)),
    }
}

/// Reads `A=1 B=2`, or the older form `A the rest of the line`.
fn pairs(text: &str, escape: char) -> Result<Vec<(String, String)>, String> {
    let words = words(text, escape);
    if words.len() > 1 && !words[0].contains('=') {
        return Ok(vec![(words[0].into(), text[words[0].len()..].trim_start().into())]);
    }
    let with_value = |word| match pair(word)? {
        (name, Some(value)) => Ok((name, value)),
        (name, None) => Err(format!("{name:?} is not NAME=value")),
    };
    words.into_iter().map(with_value).collect()
}
