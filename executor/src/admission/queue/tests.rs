use std::thread::{self, Scope, ScopedJoinHandle};

use super::*;
use crate::scheduler::block_on;

impl Queue {
    fn enter_blocking(
        self: &Arc<Self>,
        tenant: (&str, Allowance),
        memory_mib: u64,
        cancel: Option<&Cancel>,
    ) -> Result<Option<(Slot, Memory)>, Error> {
        block_on(self.enter(&Scheduler::Thread, tenant, memory_mib, cancel))
    }
}

const ANYONE: (&str, Allowance) = ("", slots(9));

const fn slots(running: usize) -> Allowance {
    Allowance { running, memory_mib: u64::MAX }
}

fn queue(running: usize, memory_mib: u64, queued: usize) -> Arc<Queue> {
    Queue::new(Bounds { running, memory_mib, queued, timeout: Duration::from_secs(600) })
}

/// Runs `enter` on a thread, and returns once the queue has seen it.
fn arrive<'a, T: Send + 'a>(
    scope: &'a Scope<'a, '_>,
    queue: &Queue,
    enter: impl FnOnce() -> T + Send + 'a,
) -> ScopedJoinHandle<'a, T> {
    let before = queue.state().clock;
    let thread = scope.spawn(enter);
    while queue.state().clock == before {
        thread::yield_now();
    }
    thread
}

#[test]
fn tenants_take_turns_and_a_full_queue_evicts_from_the_longest() {
    let queue = queue(1, 100, 4);
    let served = Mutex::new(String::new());
    let refused = thread::scope(|scope| {
        let first = queue.enter_blocking(("a", slots(9)), 1, None).unwrap();
        let jobs = ["a", "a", "a", "a", "a", "b", "c"].map(|tenant| {
            let (queue, served) = (&queue, &served);
            arrive(scope, queue, move || {
                queue
                    .enter_blocking((tenant, slots(9)), 1, None)
                    .map(|_turn| *served.lock().unwrap() += tenant)
            })
        });
        drop(first);
        jobs.map(|job| matches!(job.join().unwrap(), Err(Error::Overloaded { .. })))
    });
    assert_eq!(refused, [false, false, true, true, true, false, false]);
    assert_eq!(*served.lock().unwrap(), "abca");
    assert!(queue.state().tenants.is_empty());
}

#[test]
fn memory_stays_taken_until_the_vm_is_gone() {
    let queue = queue(9, 100, 0);
    let (slot, memory) = queue.enter_blocking(ANYONE, 60, None).unwrap().unwrap();
    drop(slot);
    assert!(matches!(queue.enter_blocking(ANYONE, 60, None), Err(Error::Overloaded { .. })));
    assert!(queue.enter_blocking(ANYONE, 40, None).unwrap().is_some());
    drop(memory);
    assert!(queue.enter_blocking(ANYONE, 100, None).unwrap().is_some());
    assert!(matches!(queue.enter_blocking(ANYONE, 101, None), Err(Error::InvalidRequest { .. })));
}

#[test]
fn a_cancelled_job_leaves_the_queue_and_unblocks_those_behind_it() {
    let queue = queue(9, 100, 9);
    let cancel = Cancel::new().unwrap();
    let _held = queue.enter_blocking(ANYONE, 60, None).unwrap();
    thread::scope(|scope| {
        let large = arrive(scope, &queue, || queue.enter_blocking(ANYONE, 60, Some(&cancel)));
        let small = arrive(scope, &queue, || queue.enter_blocking(ANYONE, 10, None));
        assert_eq!(queue.state().queued, 2);
        cancel.cancel();
        assert!(large.join().unwrap().unwrap().is_none());
        assert!(small.join().unwrap().unwrap().is_some());
    });
}

#[test]
fn waiting_too_long_is_overload() {
    let timeout = Duration::from_millis(10);
    let queue = Queue::new(Bounds { running: 1, memory_mib: 9, queued: 9, timeout });
    let _held = queue.enter_blocking(ANYONE, 1, None).unwrap();
    let error = queue.enter_blocking(ANYONE, 1, None).err().unwrap();
    assert!(error.to_string().contains("waited too long"));
    assert_eq!(queue.state().queued, 0);
}

#[test]
fn a_tenant_at_its_own_limit_does_not_block_others() {
    let queue = queue(9, 100, 1);
    let first = queue.enter_blocking(("a", slots(1)), 1, None).unwrap();
    thread::scope(|scope| {
        let second = arrive(scope, &queue, || queue.enter_blocking(("a", slots(1)), 1, None));
        assert!(queue.enter_blocking(("b", slots(1)), 1, None).unwrap().is_some());
        assert_eq!(queue.stats().queued, 1);
        drop(first);
        assert!(second.join().unwrap().unwrap().is_some());
    });
}

#[test]
fn a_tenants_sandboxes_and_jobs_together_leave_memory_to_another() {
    let queue = queue(8, 100, 0);
    let enter = |tenant, mib| queue.enter_blocking((tenant, queue.default_allowance()), mib, None);
    // A sandbox keeps its memory, and gives its slot back.
    let (_, sandbox) = enter("a", 25).unwrap().unwrap();
    let _jobs = [25, 25].map(|mib| enter("a", mib).unwrap());
    assert!(matches!(enter("a", 25), Err(Error::Overloaded { .. })));
    assert!(enter("a", 0).unwrap().is_some() && enter("b", 25).unwrap().is_some());
    drop(sandbox);
    assert!(enter("a", 25).unwrap().is_some());
}

#[test]
fn a_dropped_ticket_gives_up_its_place_or_the_slot_that_it_was_granted() {
    let queue = queue(1, 100, 9);
    let held = queue.enter_blocking(ANYONE, 1, None).unwrap();
    let [granted, waiting] = [(); 2].map(|()| {
        let waiter = queue.admit_or_enqueue("", slots(9), 10).unwrap();
        Ticket { queue: &queue, tenant: "", waiter }
    });
    drop((held, waiting));
    let stats = queue.stats();
    assert_eq!((stats.running, stats.queued, stats.memory_mib), (1, 0, 10));
    drop(granted);
    assert!(queue.state().tenants.is_empty());
}
