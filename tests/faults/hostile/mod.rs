//! Real VMs whose agent misbehaves on its channel, beside an honest neighbour.

mod batches;
mod harness;
mod jobs;
mod sandboxes;
mod script;

/// One test, since each would boot both images.
#[test]
#[ignore = "boots twice, and floods"]
fn every_attack_ends_in_bounded_time_and_memory_and_spares_a_neighbour() {
    let harness = harness::Harness::new();
    jobs::nonsense_and_reboots(&harness);
    jobs::silence(&harness);
    jobs::floods(&harness);
    jobs::false_successes(&harness);
    jobs::false_diffs(&harness);
    jobs::false_displays(&harness);
    jobs::a_flood_in_the_pool(&harness);
    batches::no_answer_and_no_other_input_reaches_a_guest(&harness);
    batches::false_verdicts(&harness);
    batches::hidden_work(&harness);
    batches::hidden_memory(&harness);
    sandboxes::lies_and_silence(&harness);
    sandboxes::false_answers(&harness);
    let stats = harness.executor.stats();
    assert_eq!((stats.running, stats.sandboxes), (0, 0));
}
