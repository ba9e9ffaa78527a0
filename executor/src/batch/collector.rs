//! Gathers the results of a batch's cases, in bounded memory, and passes them to its listener.

use std::collections::BTreeMap;

use super::attach::CaseListener;
use super::{BatchRun, Case, CaseRun, Verdict};
use crate::result::run::Exact;
use crate::{Changes, Error, Run, RunError, Status, random};

/// Of the output, results, displays, errors and files of the cases that are kept.
const MAX_KEPT_BYTES: usize = 64 << 20;
/// What is left of an error's type and message past that.
const MAX_ERROR_CHARS: usize = 100;

pub(super) struct Collector<'a> {
    batch: BatchRun,
    listener: Option<CaseListener<'a>>,
    keeps_cases: bool,
    room: usize,
    stops_on_failure: bool,
    /// Cases that an earlier one may yet turn into skipped ones.
    waiting: BTreeMap<usize, CaseRun>,
    delivered: usize,
    /// The first case that is known to have stopped the batch.
    failure: Option<usize>,
}

impl<'a> Collector<'a> {
    pub(super) fn new(
        batch: BatchRun,
        listener: Option<CaseListener<'a>>,
        keeps_cases: bool,
        stops_on_failure: bool,
    ) -> Self {
        let (waiting, delivered, failure) = Default::default();
        let room = MAX_KEPT_BYTES;
        Self { batch, listener, keeps_cases, room, stops_on_failure, waiting, delivered, failure }
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// If so, no later case need start.
    pub(super) fn has_failure(&self) -> bool {
        self.failure.is_some()
    }

    /// If so, the cases that are still running will be skipped.
    pub(super) fn has_stopped(&self) -> bool {
        self.failure.is_some_and(|index| index < self.delivered)
    }

    pub(super) fn add(&mut self, case: CaseRun) {
        let (total, usage) = (&mut self.batch.usage, case.run.usage);
        total.cpu_ms += usage.cpu_ms;
        total.peak_memory_bytes = total.peak_memory_bytes.max(usage.peak_memory_bytes);
        if !self.stops_on_failure {
            return self.deliver(case);
        } else if case.verdict != Verdict::Accepted {
            self.failure = Some(self.failure.map_or(case.index, |it| it.min(case.index)));
        }
        self.waiting.insert(case.index, case);
        while !self.has_stopped()
            && let Some(case) = self.waiting.remove(&self.delivered)
        {
            self.deliver(case);
        }
    }

    /// The cases that have no result get `verdict` and `status`. They must be the last ones.
    pub(super) fn finish(
        mut self,
        cases: &[Case],
        verdict: Verdict,
        status: Status,
    ) -> Result<BatchRun, Error> {
        for (index, case) in cases.iter().enumerate().skip(self.delivered) {
            let run = Run { status, ..Run::new(random::new_id()?, &self.batch.image) };
            self.deliver(CaseRun {
                index,
                name: case.name.clone(),
                verdict,
                difference: None,
                run,
            });
        }
        self.batch.cases.sort_unstable_by_key(|case| case.index);
        Ok(self.batch)
    }

    fn deliver(&mut self, mut case: CaseRun) {
        self.delivered += 1;
        self.batch.passed += usize::from(case.verdict == Verdict::Accepted);
        if let Some(listener) = &mut self.listener {
            listener(&case);
        }
        if self.keeps_cases {
            match self.room.checked_sub(content_bytes(&case.run)) {
                Some(left) => self.room = left,
                None => drop_content(&mut case.run),
            }
            self.batch.cases.push(case);
        }
    }
}

fn content_bytes(run: &Run) -> usize {
    let errors = run.error.iter().map(|it| it.kind.len() + it.message.len() + it.traceback.len());
    let changes = run.changes.iter().flat_map(|changes| &changes.list).map(|it| {
        let names =
            [Some(&it.path), it.target.as_ref()].map(|it| it.map_or(0, |it| it.as_os_str().len()));
        size_of_val(it) + names[0] + names[1] + it.content.as_ref().map_or(0, Vec::len)
    });
    let displays = run.displays.iter().map(|it| size_of_val(it) + it.mime.len() + it.bytes.len());
    let exact = run.exact.outputs.iter().flatten().map(Vec::len);
    // As a `Value`, each of its items takes far more than its text.
    let result = run.result_json().map_or(0, str::len) * if run.result.is_some() { 16 } else { 1 };
    let parts = errors.chain(changes).chain(displays).chain(exact);
    parts.sum::<usize>() + run.stdout.len() + run.stderr.len() + result
}

fn drop_content(run: &mut Run) {
    run.stdout_truncated |= !std::mem::take(&mut run.stdout).is_empty();
    run.stderr_truncated |= !std::mem::take(&mut run.stderr).is_empty();
    run.displays_truncated |= !std::mem::take(&mut run.displays).is_empty();
    (run.result, run.exact) = (None, Exact::default());
    run.changes = run.changes.take().map(|_| Changes::UNKNOWN);
    run.error = run.error.take().map(|RunError { kind, message, .. }| {
        RunError::new(&format!("{kind:.MAX_ERROR_CHARS$}"), format!("{message:.MAX_ERROR_CHARS$}"))
    });
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Accepted, Skipped, Timeout, WrongAnswer};
    use super::*;
    use crate::Usage;

    /// Returns the batch, and the order in which the listener got its cases.
    fn collect(
        stops: bool,
        ends: &[(usize, Verdict)],
        stdout_bytes: usize,
    ) -> (BatchRun, Vec<usize>) {
        let (id, image, compile, cases, warnings) = Default::default();
        let (usage, mut heard) = (Usage::default(), Vec::new());
        let batch = BatchRun { id, image, passed: 0, total: 4, compile, cases, warnings, usage };
        let listener = Box::new(|case: &CaseRun| heard.push(case.index));
        let mut collector = Collector::new(batch, Some(listener), true, stops);
        for &(index, verdict) in ends {
            let run = Run { stdout: "a".repeat(stdout_bytes), ..Run::new(String::new(), "") };
            collector.add(CaseRun { index, name: None, verdict, difference: None, run });
        }
        (collector.finish(&vec![Case::new(); 4], Skipped, Status::Cancelled).unwrap(), heard)
    }

    #[test]
    fn what_is_skipped_does_not_depend_on_which_case_ends_first() {
        let ends = [(2, Timeout), (3, Accepted), (1, WrongAnswer), (0, Accepted)];
        let verdicts = |batch: &BatchRun| Vec::from_iter(batch.cases.iter().map(|it| it.verdict));
        let (batch, heard) = collect(true, &ends, 0);
        assert_eq!(verdicts(&batch), [Accepted, WrongAnswer, Skipped, Skipped]);
        assert_eq!((batch.passed, heard), (1, vec![0, 1, 2, 3]));
        let (batch, heard) = collect(false, &ends, 0);
        assert_eq!(verdicts(&batch), [Accepted, WrongAnswer, Timeout, Accepted]);
        assert_eq!((batch.passed, heard), (2, vec![2, 3, 1, 0]));
    }

    #[test]
    fn output_past_the_total_is_dropped_and_marked() {
        let (batch, _) = collect(false, &[0, 1, 2, 3].map(|index| (index, Accepted)), 30 << 20);
        let kept =
            batch.cases.iter().map(|it| (it.run.stdout.len() >> 20, it.run.stdout_truncated));
        assert_eq!(Vec::from_iter(kept), [(30, false), (30, false), (0, true), (0, true)]);
        assert_eq!(batch.passed, 4);
    }
}
