//! One line of the report.

use std::error::Error;
use std::fmt;

use oncevm_server::error_message;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
pub(super) struct Check {
    name: &'static str,
    pub(super) status: Level,
    pub(super) detail: String,
    pub(super) fix: Option<String>,
}

impl Check {
    pub(super) fn new(name: &'static str, status: Level, detail: impl ToString) -> Self {
        Self { name, status, detail: detail.to_string(), fix: None }
    }

    pub(super) fn failed(name: &'static str, error: &(dyn Error + 'static)) -> Self {
        Self::new(name, Level::Problem, error_message(error))
    }

    /// The outcome of a test that gives its detail if it passes.
    pub(super) fn of(name: &'static str, outcome: anyhow::Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self::new(name, Level::Ok, detail),
            Err(error) => Self::failed(name, &*error),
        }
    }

    pub(super) fn fix(self, command: impl Into<String>) -> Self {
        Self { fix: Some(command.into()), ..self }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = match self.status {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        write!(formatter, "{mark:<8} {:<12} {}", self.name, self.detail)?;
        match &self.fix {
            Some(fix) => write!(formatter, "\n{:21} fix: {fix}", ""),
            None => Ok(()),
        }
    }
}
