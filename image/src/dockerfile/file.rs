//! A Dockerfile's stages, as written.

use super::instruction::{From, Instruction};
use super::lines::{self, Problem};

/// Planning recurses through the stages.
const MAX_STAGES: usize = 256;

#[derive(Debug)]
pub(crate) struct Dockerfile {
    pub(super) escape: char,
    /// The `ARG`s before the first `FROM`.
    pub(super) arguments: Vec<Located>,
    /// Never empty.
    pub(super) stages: Vec<WrittenStage>,
}

#[derive(Debug)]
pub(super) struct WrittenStage {
    pub(super) line: usize,
    pub(super) from: From,
    pub(super) instructions: Vec<Located>,
}

#[derive(Clone, Debug)]
pub(super) struct Located {
    pub(super) line: usize,
    pub(super) text: String,
    pub(super) instruction: Instruction,
    /// Whether it runs even if the cache has it. A Dockerfile cannot say this.
    pub(super) is_forced: bool,
}

/// The text of a Dockerfile or a `.dockerignore`. A byte that is not UTF-8 becomes U+FFFD, which is
/// harmless in a comment.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    if bytes.contains(&0) {
        return Err("it has a NUL byte, as UTF-16 does; save it as UTF-8".into());
    }
    let text = String::from_utf8_lossy(bytes);
    let line_end = if text.contains('\n') { "\r\n" } else { "\r" };
    Ok(text.trim_start_matches('\u{feff}').replace(line_end, "\n"))
}

pub(super) fn instructions(text: &str, escape: char) -> Result<Vec<Located>, Problem> {
    let parse = |line: lines::Line| {
        let is_damaged = |text: &str| text.contains(char::REPLACEMENT_CHARACTER);
        let instruction =
            match is_damaged(&line.text) || line.heredocs.iter().any(|it| is_damaged(&it.raw)) {
                true => Err("it is not UTF-8".into()),
                false => Instruction::parse(&line, escape),
            };
        let instruction = instruction.map_err(|text| Problem { line: line.number, text })?;
        Ok(Located { line: line.number, text: line.text, instruction, is_forced: false })
    };
    lines::split(text, escape)?.into_iter().map(parse).collect()
}

impl Dockerfile {
    pub(crate) fn parse(text: &str) -> Result<Dockerfile, Problem> {
        let escape = lines::escape_of(text)?;
        Self::new(instructions(text, escape)?, escape)
    }

    pub(super) fn new(instructions: Vec<Located>, escape: char) -> Result<Dockerfile, Problem> {
        let (mut arguments, mut stages) = (Vec::new(), Vec::<WrittenStage>::new());
        for located in instructions {
            let (line, is_full) = (located.line, stages.len() == MAX_STAGES);
            let refuse = |text| Err(Problem { line, text });
            match (&located.instruction, stages.last_mut()) {
                (Instruction::From(_), _) if is_full => {
                    return refuse(format!("FROM: there are more than {MAX_STAGES} stages"));
                }
                (Instruction::From(from), _) => {
                    stages.push(WrittenStage {
                        line,
                        from: from.clone(),
                        instructions: Vec::new(),
                    });
                }
                (_, Some(stage)) => stage.instructions.push(located),
                (Instruction::Arg(_), None) => arguments.push(located),
                _ => return refuse("only ARG can come before the first FROM".into()),
            }
        }
        if stages.is_empty() {
            return Err(Problem { line: 0, text: "it has no FROM".into() });
        }
        Ok(Dockerfile { escape, arguments, stages })
    }
}
