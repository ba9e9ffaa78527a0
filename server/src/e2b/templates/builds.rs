//! The builds that clients have asked for, and their logs. A restart forgets them.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use oncevm_executor::{Machine, Progress};
use serde_json::{Value, json};

use crate::http::{Code, Problem};
use crate::util::{lock, timestamp};

/// For each tenant. The oldest that is not running makes room for a new one.
const MAX_BUILDS: usize = 64;
/// A log drops its oldest lines beyond this. Each counts some more than its text.
const MAX_LOG_BYTES: usize = 256 << 10;
const LINE_OVERHEAD: usize = 64;
const MAX_LINE_BYTES: usize = 4096;
const LINES_PER_RESPONSE: usize = 100;

#[derive(Default)]
pub(super) struct Builds(Mutex<HashMap<String, OfTenant>>);

#[derive(Default)]
struct OfTenant {
    /// Oldest first.
    builds: VecDeque<Arc<Build>>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

pub(super) struct Build {
    pub(super) id: String,
    /// The snapshots that it is saved as. The first is the template's id.
    pub(super) names: Vec<String>,
    pub(super) machine: Machine,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    status: Status,
    lines: VecDeque<(SystemTime, String)>,
    /// How many lines came before these.
    dropped: usize,
    bytes: usize,
    unfinished: Vec<u8>,
}

#[derive(Default, PartialEq)]
enum Status {
    /// For its definition.
    #[default]
    Waiting,
    Building,
    Ready,
    Failed(String),
}

/// Writes each step into a build's log.
pub(super) struct StepLog(pub(super) Arc<Build>);

impl Builds {
    pub(super) fn add(
        &self,
        tenant: &str,
        id: String,
        names: Vec<String>,
        machine: Machine,
    ) -> Result<(), Problem> {
        let mut all = lock(&self.0);
        let builds = &mut all.entry(tenant.into()).or_default().builds;
        if builds.len() >= MAX_BUILDS {
            let spare = builds.iter().position(|it| lock(&it.state).status != Status::Building);
            let full =
                || Problem::new(Code::Overloaded, format!("the tenant has {MAX_BUILDS} builds"));
            builds.remove(spare.ok_or_else(full)?);
        }
        builds.push_back(Arc::new(Build { id, names, machine, state: Mutex::default() }));
        Ok(())
    }

    pub(super) fn find(&self, tenant: &str, id: &str) -> Result<Arc<Build>, Problem> {
        let found = lock(&self.0)
            .get(tenant)
            .and_then(|own| own.builds.iter().find(|it| it.id == id).cloned());
        found.ok_or_else(|| Problem::new(Code::NotFound, "there is no such build"))
    }

    /// How many are running or wait for their turn.
    pub(super) fn count_started(&self, tenant: &str) -> usize {
        let all = lock(&self.0);
        let own = all.get(tenant).into_iter().flat_map(|own| &own.builds);
        own.filter(|it| lock(&it.state).status == Status::Building).count()
    }

    /// A tenant's builds run one at a time.
    pub(super) fn turn(&self, tenant: &str) -> Arc<tokio::sync::Mutex<()>> {
        lock(&self.0).entry(tenant.into()).or_default().turn.clone()
    }
}

impl Build {
    pub(super) fn begin(&self) -> Result<(), Problem> {
        let status = &mut lock(&self.state).status;
        if *status != Status::Waiting {
            return Err(Problem::new(Code::InvalidRequest, "the build has already started"));
        }
        *status = Status::Building;
        Ok(())
    }

    pub(super) fn end(&self, outcome: Result<(), String>) {
        self.say(outcome.as_ref().err().map_or("The template is ready", |cause| cause));
        lock(&self.state).status = outcome.map_or_else(Status::Failed, |()| Status::Ready);
    }

    pub(super) fn say(&self, line: &str) {
        let mut state = lock(&self.state);
        state.end_line();
        state.unfinished = line.into();
        state.end_line();
    }

    /// Adds a command's output, which is not trusted.
    pub(super) fn write(&self, output: &[u8]) {
        let mut state = lock(&self.state);
        for &byte in output {
            if byte == b'\n'
                || state.unfinished.len() >= MAX_LINE_BYTES && byte & 0xc0 != 0x80
                || state.unfinished.len() > MAX_LINE_BYTES + 3
            {
                state.end_line();
            }
            state.unfinished.extend((byte != b'\n').then_some(byte));
        }
    }

    /// `offset` is the number of lines that the client has had.
    pub(super) fn describe(&self, offset: usize, limit: usize) -> Value {
        let state = lock(&self.state);
        // A client counts the lines that it gets, so each that was dropped needs one in its place.
        let gap = (SystemTime::now(), "(a line was dropped)".to_owned());
        let lines = std::iter::repeat_n(&gap, state.dropped).chain(&state.lines);
        let lines = Vec::from_iter(lines.skip(offset).take(limit.min(LINES_PER_RESPONSE)));
        let entry = |(time, line): &&(SystemTime, String)| json!({"timestamp": timestamp(*time), "level": "info", "message": line});
        let mut described = json!({
            "templateID": self.names[0],
            "buildID": self.id,
            "logs": Value::from_iter(lines.iter().map(|(_, line)| line.as_str())),
            "logEntries": Value::from_iter(lines.iter().map(entry)),
        });
        described["status"] = json!(match &state.status {
            Status::Waiting => "waiting",
            Status::Building => "building",
            Status::Ready => "ready",
            Status::Failed(message) => {
                described["reason"] = json!({"message": message});
                "error"
            }
        });
        described
    }
}

impl State {
    fn end_line(&mut self) {
        let line =
            String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).trim_end().to_owned();
        if !line.is_empty() {
            self.bytes += line.len() + LINE_OVERHEAD;
            self.lines.push_back((SystemTime::now(), line));
        }
        while self.bytes > MAX_LOG_BYTES
            && let Some((_, oldest)) = self.lines.pop_front()
        {
            (self.bytes, self.dropped) =
                (self.bytes - oldest.len() - LINE_OVERHEAD, self.dropped + 1);
        }
    }
}

impl Progress for StepLog {
    fn step(&self, label: &str, _total: Option<u64>) {
        // A reason in parentheses is for the operator, and may name the host's files.
        let is_own = label.starts_with('[');
        self.0.say(label.split_once(" (").filter(|_| !is_own).map_or(label, |(what, _)| what));
    }

    fn advance(&self, _done: u64) {}

    fn finish(&self) {}
}
