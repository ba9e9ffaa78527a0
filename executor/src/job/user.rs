//! Who runs a job, and in which directory. The guest's agent looks both up.

use std::io::ErrorKind;
use std::path::Path;

use oncevm_protocol::{BAD_DIRECTORY, BAD_USER, Program, paths};

use super::Job;
use crate::Error;
use crate::guest::Session;
use crate::images::setup::Environment;

const MAX_USER_BYTES: usize = 256;
const ACCOUNT_VARIABLES: [&str; 3] = ["HOME", "USER", "LOGNAME"];
const ROOT_PATH: [&str; 3] = ["/usr/local/sbin", "/usr/sbin", "/sbin"];

impl Job {
    /// Runs the program as `USER` or `USER:GROUP`, where each is a name or a number, such as `root`
    /// or `33:33`. By default it runs as the image's user, or the sandbox's.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Starts the program in this directory of the guest, which must exist. A relative path starts
    /// at `/workspace`, which is the default.
    pub fn cwd(self, directory: impl Into<String>) -> Self {
        Self { cwd: Some(directory.into()), ..self }
    }

    pub(crate) fn check_user_and_cwd(&self) -> Result<(), Error> {
        self.user.as_deref().map(check_user).transpose()?;
        match self.cwd.as_deref() {
            Some("") => Err(Error::invalid("cwd", "it is empty")),
            Some(cwd) => {
                Session::locate(cwd.as_ref()).map(drop).map_err(|it| Error::invalid("cwd", it))
            }
            None => Ok(()),
        }
    }

    /// The absolute path that it starts in, unless that is the workspace.
    pub(crate) fn directory(&self) -> Option<String> {
        let path = Path::new(paths::WORKSPACE).join(self.cwd.as_ref()?);
        (path != Path::new(paths::WORKSPACE)).then(|| path.to_string_lossy().into())
    }

    /// Whether a warm runner is not its user's, or not in its directory.
    pub(crate) fn has_user_or_directory(&self) -> bool {
        self.user.is_some() || self.directory().is_some()
    }

    pub(crate) fn apply_user_and_cwd(&self, program: Program) -> Program {
        Program { user: self.user.clone(), directory: self.directory(), ..program }
    }

    /// Takes out what describes the image's user. The agent adds the same for the job's.
    pub(super) fn adapt_to_user(&self, env: &mut Environment) {
        let Some(user) = &self.user else { return };
        env.retain(|name, _| !ACCOUNT_VARIABLES.contains(&&**name) || self.env.contains_key(name));
        if matches!(user.split(':').next(), Some("root" | "0"))
            && !self.env.contains_key("PATH")
            && let Some(path) = env.get_mut("PATH")
        {
            for directory in ROOT_PATH {
                if path.split(':').all(|it| it != directory) {
                    *path += &format!(":{directory}");
                }
            }
        }
    }
}

pub(crate) fn check_user(user: &str) -> Result<&str, Error> {
    let is_word = |part: &str| {
        !part.is_empty()
            && !part.contains(|it: char| it == ':' || it.is_whitespace() || it.is_control())
    };
    if user.len() > MAX_USER_BYTES {
        Err(Error::invalid("user", format!("it is longer than {MAX_USER_BYTES} bytes")))
    } else if user.splitn(2, ':').all(is_word) {
        Ok(user)
    } else {
        let problem =
            format!("{user:?} is not USER or USER:GROUP, where each is a name or a number");
        Err(Error::invalid("user", problem))
    }
}

/// The field at fault and the cause, if that is why the agent has refused a request.
pub(crate) fn refusal(kind: ErrorKind, problem: &str) -> Option<Error> {
    let fields = [("user", BAD_USER), ("cwd", BAD_DIRECTORY)];
    fields.into_iter().filter(|_| kind == ErrorKind::InvalidInput).find_map(|(field, prefix)| {
        problem.strip_prefix(prefix).map(|cause| Error::invalid(field, cause))
    })
}

/// Makes such a refusal the request's fault.
pub(crate) fn blame_request(error: Error) -> Error {
    match &error {
        Error::Guest { kind, problem } => refusal(*kind, problem).unwrap_or(error),
        _ => error,
    }
}
