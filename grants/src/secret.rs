//! A credential, and the filter that keeps it out of what a guest receives.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use crate::GrantError;

const MAX_BYTES: u64 = 16 << 10;

/// A credential that the host adds to requests. It is never printed.
#[derive(Clone)]
pub struct Secret {
    source: Source,
    pub(crate) prefix: String,
}

#[derive(Clone)]
enum Source {
    Value(String),
    File(PathBuf),
}

impl Secret {
    /// A literal secret. Surrounding whitespace is trimmed.
    pub fn new(value: impl AsRef<str>) -> Result<Self, GrantError> {
        let value =
            clean(value.as_ref()).map_err(|why| GrantError::new(format!("a secret {why}")))?;
        Ok(Self { source: Source::Value(value), prefix: String::new() })
    }

    /// The current value of a variable in the host's environment.
    pub fn env(name: &str) -> Result<Self, GrantError> {
        let value = std::env::var(name).map_err(|_| "is not set");
        let value = value.and_then(|value| clean(&value));
        Self::new(value.map_err(|why| GrantError::new(format!("the variable {name} {why}")))?)
    }

    /// The contents of a file. It is read again for each request, so it can be rotated.
    pub fn file(path: impl Into<PathBuf>) -> Result<Self, GrantError> {
        let path = path.into();
        let secret = Self { source: Source::File(path.clone()), prefix: String::new() };
        secret.read().map_err(|cause| GrantError::file(&path, cause))?;
        Ok(secret)
    }

    /// Sets non-secret text that precedes the value in the header, such as `Bearer`.
    #[must_use]
    pub fn prefix(self, text: impl Into<String>) -> Self {
        Self { prefix: text.into(), ..self }
    }

    pub(crate) fn read(&self) -> io::Result<String> {
        let path = match &self.source {
            Source::Value(value) => return Ok(value.clone()),
            Source::File(path) => path,
        };
        let mut text = String::new();
        File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
        clean(&text).map_err(|why| io::Error::other(format!("it {why}")))
    }
}

fn clean(text: &str) -> Result<String, &'static str> {
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err("is empty"),
        _ if text.len() as u64 > MAX_BYTES => Err("is longer than 16 KiB"),
        value if value.contains(char::is_control) => Err("has a line break or a control character"),
        value => Ok(value.into()),
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Secret").finish_non_exhaustive()
    }
}

/// Replaces secrets in a stream with as many asterisks, even across chunk boundaries.
#[derive(Default)]
pub(crate) struct Redactor {
    secrets: Vec<Vec<u8>>,
    /// The bytes that are held back because they may be the start of a secret.
    held: Vec<u8>,
}

impl Redactor {
    /// Adds a secret, along with its JSON-escaped and percent-encoded forms.
    pub(crate) fn add(&mut self, secret: &str) {
        let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
        let encoded = [("%", "%25"), ("+", "%2B"), ("/", "%2F"), ("=", "%3D"), (":", "%3A")]
            .iter()
            .fold(secret.to_owned(), |text, (plain, code)| text.replace(plain, code));
        let mut forms = vec![encoded, json.replace('/', "\\/"), json, secret.into()];
        forms.dedup();
        self.secrets.extend(forms.into_iter().map(String::into_bytes));
    }

    pub(crate) fn redact(&mut self, more: &[u8], is_last: bool) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend_from_slice(more);
        for secret in &self.secrets {
            for start in memchr::memmem::find_iter(&bytes, secret).collect::<Vec<_>>() {
                if let Some(found) = bytes.get_mut(start..start + secret.len()) {
                    found.fill(b'*');
                }
            }
        }
        self.held =
            bytes.split_off(bytes.len() - if is_last { 0 } else { self.holdback_len(&bytes) });
        bytes
    }

    /// How many trailing bytes to hold back. This does not depend on the secret's content:
    /// otherwise a guest could have its guesses echoed and learn the secret from the delays.
    fn holdback_len(&self, bytes: &[u8]) -> usize {
        let window = self.secrets.iter().map(|it| it.len().max(256).next_power_of_two()).max();
        bytes.iter().rev().take(window.unwrap_or(0)).take_while(|it| !it.is_ascii_control()).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_at_any_split_and_no_line_waits() {
        let text = b"a k/ey k\\/ey k%2Fey k/e k/k/ey \nk";
        for size in 1..text.len() {
            let mut redactor = Redactor::default();
            redactor.add("k/ey");
            let mut seen: Vec<u8> =
                text.chunks(size).flat_map(|it| redactor.redact(it, false)).collect();
            assert_eq!(seen, b"a **** ***** ****** k/e k/**** \n");
            seen.extend(redactor.redact(&[], true));
            assert_eq!(seen.len(), text.len());
        }
    }

    #[test]
    fn what_waits_does_not_depend_on_the_secret() {
        for guess in ["line\nkex", "line\nke", &format!("{}ke", "-".repeat(999))] {
            let [right, wrong] = ["key", "another"].map(|secret| {
                let mut redactor = Redactor::default();
                redactor.add(secret);
                redactor.redact(guess.as_bytes(), false)
            });
            assert!(!right.is_empty() && right == wrong, "{guess}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved_and_no_error_quotes_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}key\r\n").unwrap();
        let secret = Secret::file(file.path()).unwrap();
        assert_eq!(
            (secret.read().unwrap(), format!("{secret:?}")),
            ("key".into(), "Secret { .. }".into())
        );
        std::fs::write(&file, "new\nlines").unwrap();
        assert_eq!(
            secret.read().unwrap_err().to_string(),
            "it has a line break or a control character"
        );
    }
}
