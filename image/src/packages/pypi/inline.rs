//! The dependencies that a script declares in a comment (PEP 723).

use serde::Deserialize;

const OPENING: &str = "# /// script";
const CLOSING: &str = "# ///";
const MAX_DEPENDENCIES: usize = 1000;

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    dependencies: Vec<String>,
}

pub(in crate::packages) fn inline_dependencies(code: &[u8]) -> Result<Vec<String>, String> {
    let code = String::from_utf8_lossy(code);
    // Fast path: this runs for every Python job.
    if !code.contains(OPENING) {
        return Ok(Vec::new());
    }
    let mut lines = code.trim_start_matches('\u{feff}').lines().map(str::trim_end);
    let mut blocks = Vec::new();
    while lines.any(|line| line == OPENING) {
        let comment = lines.by_ref().take_while(|line| *line == "#" || line.starts_with("# "));
        let comment: Vec<_> = comment.collect();
        // The last such line closes it, and a block that is not closed does not count.
        if let Some(end) = comment.iter().rposition(|line| *line == CLOSING) {
            let content = comment[..end].iter().map(|line| line.get(2..).unwrap_or_default());
            blocks.push(content.collect::<Vec<_>>().join("\n"));
        }
    }
    let block = match &blocks[..] {
        [] => return Ok(Vec::new()),
        [block] => block,
        _ => return Err(format!("it has more than one `{OPENING}` block")),
    };
    let Metadata { dependencies } = toml::from_str(block)
        .map_err(|error| format!("its `{OPENING}` block is malformed: {}", error.message()))?;
    if dependencies.len() > MAX_DEPENDENCIES {
        return Err(format!("it declares more than {MAX_DEPENDENCIES} dependencies"));
    }
    Ok(dependencies)
}
