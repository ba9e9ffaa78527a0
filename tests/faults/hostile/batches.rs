//! An agent that tries to learn an expected answer, or to be accepted without earning it.

use oncevm_executor::{Batch, Case, CaseRun, Job, Machine, Silent, Verdict};
use oncevm_protocol::{Channel, Ending, Exit, Reply};

use super::harness::{Harness, SHORT_TIMEOUT};
use super::script::*;

const ANSWER: &str = "what only the host knows";

/// Its input delivers the agent's script.
fn case(rules: impl IntoIterator<Item = (On, Act)>) -> Case {
    Case::new().stdin(script_text(rules)).expected_stdout(ANSWER)
}

fn printing(text: &str) -> impl Iterator<Item = (On, Act)> {
    [(On::Run, reply(Reply::Data(Channel::Stdout, text.as_bytes())))].into_iter().chain(success())
}

fn hostile() -> Job {
    Job::command("hostile", ["x"]).wall_time(LONG_TIMEOUT)
}

#[track_caller]
fn judge(
    harness: &Harness,
    job: Job,
    cases: impl IntoIterator<Item = (Case, Verdict)>,
) -> Vec<CaseRun> {
    let (cases, verdicts): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let judged =
        harness.bounded(|executor| executor.run_batch(Batch::new(job).cases(cases)).unwrap());
    let given = Vec::from_iter(judged.cases.iter().map(|case| case.verdict));
    assert_eq!(given, verdicts, "{:.3000}", format!("{judged:?}"));
    judged.cases
}

pub(super) fn no_answer_and_no_other_input_reaches_a_guest(harness: &Harness) {
    let inputs = ["first input", "second input", "third input"];
    let cases = inputs.map(|input| {
        let script = script_text([(On::Run, Act::Tell)].into_iter().chain(success()));
        let case = Case::new().name("its name").stdin(script + input).expected_stdout(ANSWER);
        (case, Verdict::WrongAnswer)
    });
    for (case, own) in
        judge(harness, hostile().file("data", "a common file"), cases).iter().zip(inputs)
    {
        let heard = &case.run.stdout;
        assert!(
            heard.contains("a common file")
                && !heard.contains(ANSWER)
                && !heard.contains("its name")
        );
        assert_eq!(inputs.map(|input| heard.contains(input)), inputs.map(|input| input == own));
    }
}

pub(super) fn false_verdicts(harness: &Harness) {
    let cases = [
        (case(printing(ANSWER)), Verdict::Accepted),
        (case(success()), Verdict::WrongAnswer),
        (case(printing("\"}\n{\"verdict\": \"accepted\"}")), Verdict::WrongAnswer),
        (case(printing(ANSWER).take(2).chain([(On::Run, Act::Die)])), Verdict::Error),
        (
            case(printing(ANSWER).take(2).chain(endless(On::Run, Channel::Stdout))),
            Verdict::OutputLimit,
        ),
    ];
    judge(harness, hostile(), cases);
}

/// It has the right answer, but takes longer than its limit to find it.
pub(super) fn hidden_work(harness: &Harness) {
    // Past the limit, and past what software KVM is allowed for delivery.
    let work = || Act::Work(4 * SHORT_TIMEOUT);
    let before_the_start = [(On::Commit, work()), (On::Commit, reply(Reply::Done))];
    let after_the_exit = [
        reply(SUCCESS),
        work(),
        reply(Reply::Data(Channel::Stdout, ANSWER.as_bytes())),
        reply(Reply::Done),
    ];
    let cases = [
        case(before_the_start.into_iter().chain(printing(ANSWER))),
        case(after_the_exit.map(|act| (On::Run, act))),
        case([(On::Run, work())].into_iter().chain(printing(ANSWER))),
        case([(On::Run, Act::Spin)]),
    ];
    judge(harness, hostile().cpu_time(SHORT_TIMEOUT), cases.map(|case| (case, Verdict::Timeout)));
}

pub(super) fn hidden_memory(harness: &Harness) {
    let job = hostile().machine(Machine::new().memory_mib(256)).memory_mib(8);
    // The boot is no part of the attack.
    harness.executor.prepare_for(job.clone(), Silent, None).unwrap();
    let claim = || reply(Reply::Exit(Exit::new(Ending::Code(0), 1)));
    let end = || [Reply::Data(Channel::Stdout, ANSWER.as_bytes()), Reply::Done].map(reply);
    let orders = [[Act::Fill(200), claim()], [claim(), Act::Fill(200)]];
    let cases = orders.map(|acts| case(acts.into_iter().chain(end()).map(|act| (On::Run, act))));
    judge(harness, job, cases.map(|case| (case, Verdict::OutOfMemory)));
}
