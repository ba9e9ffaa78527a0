//! A request of SandboxFusion's, and the job that it stands for.

use std::collections::BTreeMap;
use std::time::Duration;

use oncevm_executor::{Ceilings, Job, unstable};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::Problem;
use crate::util::set;

/// Their names for the languages that we have, ours, and whether their response has a compiler's
/// result.
const LANGUAGES: [(&str, &str, bool); 9] = [
    ("bash", "bash", false),
    ("cpp", "cpp", true),
    ("go", "go", true),
    ("java", "java", true),
    ("nodejs", "javascript", false),
    ("python", "python", false),
    ("ruby", "ruby", false),
    ("rust", "rust", true),
    ("typescript", "typescript", false),
];
const DEFAULT_SECONDS: f64 = 10.0;
/// Their Python has these, and so has this image of ours.
const DATA_IMAGE: &str = "python-data";
const DATA_MODULES: [&str; 12] = [
    "PIL",
    "matplotlib",
    "numpy",
    "openpyxl",
    "pandas",
    "plotly",
    "scipy",
    "seaborn",
    "sklearn",
    "statsmodels",
    "sympy",
    "tqdm",
];

/// SandboxFusion's request. As there, other fields are ignored.
#[derive(Deserialize, JsonSchema)]
pub(super) struct RunCodeRequest {
    code: String,
    /// `bash`, `cpp`, `go`, `java`, `nodejs`, `python`, `ruby`, `rust` or `typescript`.
    language: String,
    stdin: Option<String>,
    /// In seconds, by default 10.
    compile_timeout: Option<f64>,
    /// In seconds, by default 10.
    run_timeout: Option<f64>,
    /// The program's memory in MiB. Without a positive number, it has its image's machine.
    #[serde(rename = "memory_limit_MB")]
    memory_limit_mb: Option<i64>,
    /// From a path in the working directory to its content in base64.
    #[serde(default, deserialize_with = "unstable::bounded")]
    pub(super) files: Option<BTreeMap<String, Option<String>>>,
    /// The files to send back, if they exist after the run.
    #[serde(default, deserialize_with = "unstable::bounded")]
    pub(super) fetch_files: Option<Vec<String>>,
}

impl RunCodeRequest {
    fn language(&self) -> Option<(&'static str, &'static str, bool)> {
        LANGUAGES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(&self.language))
    }

    pub(super) fn compiles(&self) -> bool {
        self.language().is_some_and(|(.., compiles)| compiles)
    }

    pub(super) fn job(
        &self,
        ceilings: &Ceilings,
        may_use: impl Fn(&str) -> bool,
    ) -> Result<Job, Problem> {
        let Some((_, mut language, _)) = self.language() else {
            let known = LANGUAGES.map(|(name, ..)| name).join(", ");
            let given = format!("{:.100}", self.language);
            return Err(Problem::invalid(
                "language",
                format!("{given:?} is not supported; there are {known}"),
            ));
        };
        if language == "python" && imports_data_module(&self.code) && may_use(DATA_IMAGE) {
            language = DATA_IMAGE;
        }
        let time = |field, seconds: Option<f64>| {
            let ceiling = Duration::from_millis(ceilings.time_ms);
            let Some(seconds) = seconds else {
                return Ok(ceiling.min(Duration::from_secs_f64(DEFAULT_SECONDS)));
            };
            let time = Duration::try_from_secs_f64(seconds)
                .ok()
                .filter(|it| !it.is_zero() && *it <= ceiling);
            let max = ceiling.as_secs_f64();
            time.ok_or_else(|| {
                Problem::invalid(field, format!("it must be above 0, and at most {max} seconds"))
            })
        };
        let mut job = Job::new(language, &self.code)
            .wall_time(time("run_timeout", self.run_timeout)?)
            .compile_time(time("compile_timeout", self.compile_timeout)?)
            .output_bytes(ceilings.output_bytes)
            .assertions();
        job = set(job, self.stdin.as_deref(), Job::stdin);
        let memory = self.memory_limit_mb.filter(|mib| *mib > 0);
        job = set(job, memory.map(|mib| mib.try_into().unwrap_or(u32::MAX)), Job::memory_mib);
        for (path, content) in self.files.iter().flatten() {
            if let Some(content) = content {
                job = job.file(path, unstable::decode_base64(&format!("files.{path}"), content)?);
            }
        }
        Ok(if self.fetch_files.as_ref().is_some_and(|it| !it.is_empty()) {
            job.diff()
        } else {
            job
        })
    }
}

fn imports_data_module(code: &str) -> bool {
    code.split(['\n', ';', ':']).any(|statement| {
        let mut words = statement.split([' ', '\t', '\r', ',', '.']).filter(|it| !it.is_empty());
        match words.next() {
            Some("from") => words.next().is_some_and(|it| DATA_MODULES.contains(&it)),
            Some("import") => words.any(|it| DATA_MODULES.contains(&it)),
            _ => false,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_import_asks_for_the_data_image() {
        for code in
            ["import numpy as np", "if 1:\r\n\timport os, scipy.stats", "a=1; from PIL import b"]
        {
            assert!(imports_data_module(code), "{code}");
        }
        for code in ["print('numpy')", "from os import numpy", "import numpyish", "# import numpy"]
        {
            assert!(!imports_data_module(code), "{code}");
        }
    }
}
