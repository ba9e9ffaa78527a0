//! Cuts a Dockerfile into instructions: directives, comments, continuations and heredocs.

/// What is wrong, and the line on which its instruction starts.
#[derive(Debug)]
pub(crate) struct Problem {
    pub(crate) line: usize,
    pub(crate) text: String,
}

/// One instruction, with its continuations joined.
pub(super) struct Line {
    pub(super) number: usize,
    pub(super) text: String,
    pub(super) heredocs: Vec<Heredoc>,
}

#[derive(Clone, Debug)]
pub(super) struct Heredoc {
    pub(super) name: String,
    /// A quoted name turns variables off.
    pub(super) expands: bool,
    strips_tabs: bool,
    /// As written, for a shell that reads the heredoc itself.
    pub(super) raw: String,
}

impl Heredoc {
    /// Reads a word such as `<<EOF`, `<<-"EOF"` or `3<<EOF`.
    pub(super) fn opened_by(word: &str) -> Option<Heredoc> {
        let rest = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
        let (strips_tabs, written) = (rest.starts_with('-'), rest.trim_start_matches('-').trim());
        let name = written.replace(['"', '\'', '\\'], "");
        let expands = name == written;
        (!name.is_empty() && !name.contains('<')).then(|| Heredoc {
            name,
            expands,
            strips_tabs,
            raw: String::new(),
        })
    }

    pub(super) fn content(&self) -> String {
        self.raw.split_inclusive('\n').map(|line| self.without_tabs(line)).collect()
    }

    fn without_tabs<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }
}

/// Reads the parser directives, and returns the escape character.
pub(super) fn escape_of(text: &str) -> Result<char, Problem> {
    let (mut escape, mut seen) = ('\\', Vec::new());
    for (line, text) in (1..).zip(text.lines()) {
        let refuse = |text| Err(Problem { line, text });
        let directive = text.trim_start().strip_prefix('#').and_then(|it| it.split_once('='));
        let Some((name, value)) = directive else { break };
        let (name, value) = (name.trim().to_ascii_lowercase(), value.trim());
        match (name.as_str(), value) {
            (_, "") => break,
            _ if seen.contains(&name) => {
                return refuse(format!("the directive {name} is repeated"));
            }
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("escape", _) => return refuse(format!("escape must be \\ or `, not {value:?}")),
            ("syntax", _) if value.contains("docker/dockerfile") => {}
            ("syntax", _) => {
                return refuse(format!("syntax={value} is not supported: only docker/dockerfile"));
            }
            _ => break,
        }
        seen.push(name);
    }
    Ok(escape)
}

pub(super) fn split(text: &str, escape: char) -> Result<Vec<Line>, Problem> {
    let is_content = |(_, line): &(usize, &str)| {
        !line.trim_start().is_empty() && !line.trim_start().starts_with('#')
    };
    let (mut physical, mut lines) = ((1..).zip(text.lines()), Vec::new());
    while let Some((number, first)) = physical.find(is_content) {
        let (mut text, mut next) = (String::new(), Some(first));
        while let Some(part) = next.take() {
            match without_continuation(part, escape) {
                Some(part) => {
                    text += part;
                    next = physical.find(is_content).map(|(_, line)| line);
                }
                None => text += part,
            }
        }
        let mut heredocs = heredocs_of(&text);
        for heredoc in &mut heredocs {
            loop {
                let Some((_, line)) = physical.next() else {
                    let text = format!(
                        "its heredoc must end with a line that is exactly {:?}",
                        heredoc.name
                    );
                    return Err(Problem { line: number, text });
                };
                if heredoc.without_tabs(line) == heredoc.name {
                    break;
                }
                heredoc.raw.extend([line, "\n"]);
            }
        }
        if !text.trim().is_empty() {
            lines.push(Line { number, text: text.trim().into(), heredocs });
        }
    }
    Ok(lines)
}

fn without_continuation(line: &str, escape: char) -> Option<&str> {
    let rest = line.trim_end_matches([' ', '\t', '\r']).strip_suffix(escape)?;
    (!rest.ends_with(escape)).then_some(rest)
}

fn heredocs_of(line: &str) -> Vec<Heredoc> {
    let words = words(line, '\\');
    let keyword = words.iter().find(|it| !it.eq_ignore_ascii_case("ONBUILD"));
    let takes_them = |it: &&str| ["ADD", "COPY", "RUN"].contains(&&*it.to_ascii_uppercase());
    if !keyword.is_some_and(takes_them) {
        return Vec::new();
    }
    words.into_iter().filter_map(Heredoc::opened_by).collect()
}

/// Splits at spaces that are not quoted or escaped, and keeps the quotes and the escapes. A heredoc's
/// name may stand apart from its `<<`.
pub(super) fn words(text: &str, escape: char) -> Vec<&str> {
    let (mut words, mut start, mut quote) = (Vec::new(), None, None);
    let mut characters = text.char_indices();
    while let Some((at, character)) = characters.next() {
        if character.is_whitespace() && quote.is_none() {
            if !matches!(start.map(|start| text[start..at].trim_end()), Some("<<" | "<<-")) {
                words.extend(start.take().map(|start| &text[start..at]));
            }
            continue;
        }
        start.get_or_insert(at);
        match (character, quote) {
            _ if character == escape && quote != Some('\'') => _ = characters.next(),
            ('"' | '\'', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            _ => {}
        }
    }
    words.extend(start.map(|start| &text[start..]));
    words
}
