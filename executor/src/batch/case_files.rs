//! Cases as files: `NAME.in`, with `NAME.ans` or `NAME.out`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use super::case::{Case, Content};
use crate::Error;

const MAX_NAMED: usize = 10;
/// Of two answers the first counts, since the other is often what a program has printed.
const ANSWER_EXTENSIONS: [&str; 2] = ["ans", "out"];

/// The files of one case, by their extension in lower case.
type Files = BTreeMap<String, PathBuf>;

impl Case {
    /// Finds each `NAME.in` in or below `directory`, with its answer in `NAME.ans` or `NAME.out`.
    ///
    /// The cases are in natural order, so `2` comes before `10`. A file is read only when its case
    /// runs. A byte order mark, UTF-16, CRLF and a missing last newline make no difference.
    pub fn from_directory(directory: impl AsRef<Path>) -> Result<Vec<Self>, Error> {
        let (directory, mut found) = (directory.as_ref(), BTreeMap::new());
        find(directory, "".as_ref(), &mut found)?;
        let (mut cases, mut unanswered, mut unasked) = (Vec::new(), Vec::new(), Vec::new());
        let mut found = Vec::from_iter(found);
        found.sort_by_cached_key(|(stem, _)| natural_key(stem));
        for (_, files) in &found {
            match (files.get("in"), ANSWER_EXTENSIONS.iter().find_map(|it| files.get(*it))) {
                (Some(input), Some(answer)) => cases.push(Self {
                    name: Some(input.with_extension("").to_string_lossy().into()),
                    stdin: Some(content(directory.join(input))?),
                    expected_stdout: Some(content(directory.join(answer))?),
                    ..Self::default()
                }),
                (Some(input), None) => unanswered.push(input),
                // That is a compiler's.
                (None, answer) => unasked.extend(answer.filter(|it| !it.ends_with("a.out"))),
            }
        }
        let problem = match (&unanswered[..], &unasked[..], &cases[..]) {
            ([_, ..], ..) => format!("no .out or .ans file for {}", list(&unanswered)),
            (_, [_, ..], _) => format!("no .in file for {}", list(&unasked)),
            (.., []) => "no NAME.in with NAME.out or NAME.ans".into(),
            _ => return Ok(cases),
        };
        Err(Error::invalid("cases", format!("{directory:?} has {problem}")))
    }
}

/// Adds the files below `root`, by their path in lower case without its extension.
fn find(root: &Path, below: &Path, found: &mut BTreeMap<String, Files>) -> Result<(), Error> {
    let directory = root.join(below);
    let unreadable = |cause| Error::host_file("list", directory.components().as_path(), cause);
    for entry in fs::read_dir(&directory).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let path = below.join(entry.file_name());
        let extension = path.extension().and_then(OsStr::to_str).unwrap_or("").to_ascii_lowercase();
        // Archives from macOS have a hidden twin of each file.
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        } else if entry.path().is_dir() {
            // The kernel's limit on links in one path ends a loop of them.
            find(root, &path, found)?;
        } else if extension == "in" || ANSWER_EXTENSIONS.contains(&&*extension) {
            let stem = path.with_extension("").to_string_lossy().to_lowercase();
            if let Some(other) = found.entry(stem).or_default().insert(extension, path.clone()) {
                let problem = format!("{path:?} and {other:?} differ only in letter case");
                return Err(Error::invalid("cases", problem));
            }
        }
    }
    Ok(())
}

fn content(path: PathBuf) -> Result<Content, Error> {
    match fs::metadata(&path) {
        Ok(metadata) if metadata.is_file() => Ok(Content::File(path, metadata.len())),
        Ok(_) => Err(Error::invalid("cases", format!("{path:?} is not a regular file"))),
        Err(cause) => Err(Error::host_file("read", &path, cause)),
    }
}

fn list(paths: &[&PathBuf]) -> String {
    let named = Vec::from_iter(paths.iter().take(MAX_NAMED).map(|it| format!("{it:?}"))).join(", ");
    match paths.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Runs of digits sort by their value, and before any text.
fn natural_key(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let key = |run: &[u8]| match run[0].is_ascii_digit() {
        true => {
            let digits = &run[run.iter().take_while(|it| **it == b'0').count()..];
            (digits.len(), digits.into())
        }
        false => (usize::MAX, run.into()),
    };
    runs.map(key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cases(names: &str) -> Result<Vec<Case>, String> {
        let directory = tempfile::tempdir().unwrap();
        for name in names.split_whitespace() {
            let path = directory.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, name).unwrap();
        }
        Case::from_directory(&directory).map_err(|error| error.to_string())
    }

    #[test]
    fn cases_are_paired_in_any_letter_case_and_sorted_naturally() {
        let files =
            "10.in 10.out 2.IN 2.Ans 2.out 01.in 01.out ._2.in a.out notes.txt Big.in big.OUT
            b/t10.in b/t10.ans b/t9.x.in b/t9.x.ans";
        let cases = cases(files).unwrap();
        let names = Vec::from_iter(cases.iter().map(|case| case.name.as_deref().unwrap()));
        assert_eq!(names, ["01", "2", "10", "b/t9.x", "b/t10", "Big"]);
        let answer = &cases[1].expected_stdout;
        assert!(matches!(answer, Some(Content::File(path, 5)) if path.ends_with("2.Ans")));
    }

    #[test]
    fn a_file_without_its_other_half_is_named() {
        let many = String::from_iter((1..=12).map(|number| format!("{number}.in ")));
        for (files, end) in [
            ("1.in 1.out 2.in s/3.in", r#"no .out or .ans file for "2.in", "s/3.in""#),
            (&many, r#""10.in" and 2 more"#),
            ("1.in 1.out 2.ans", r#"no .in file for "2.ans""#),
            ("1.txt", "no NAME.in with NAME.out or NAME.ans"),
            ("a.in A.in", "differ only in letter case"),
        ] {
            let error = cases(files).unwrap_err();
            assert!(error.ends_with(end), "{error}");
        }
    }
}
