//! Passes a build's progress to the operator, and to the caller on whose thread it runs.

use std::cell::RefCell;
use std::sync::Arc;

use crate::Progress;

thread_local! {
    static CALLER: RefCell<Option<Box<dyn Progress>>> = const { RefCell::new(None) };
}

/// Holds the operator's receiver.
pub(crate) struct Reporter(pub(crate) Arc<dyn Progress>);

/// Runs `work`, and tells `caller` of each build that it makes or waits for.
pub(crate) fn reporting_to<T>(caller: impl Progress + 'static, work: impl FnOnce() -> T) -> T {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            CALLER.take();
        }
    }
    CALLER.set(Some(Box::new(caller)));
    let _reset = Reset;
    work()
}

/// Reports a step that the operator need not hear of.
pub(crate) fn tell_caller(label: &str) {
    CALLER.with_borrow(|caller| caller.as_ref().map(|it| it.step(label, None)));
}

impl Reporter {
    fn tell(&self, report: impl Fn(&dyn Progress)) {
        report(&*self.0);
        CALLER.with_borrow(|caller| caller.as_deref().map(report));
    }
}

impl Progress for Reporter {
    fn step(&self, label: &str, total: Option<u64>) {
        self.tell(|it| it.step(label, total));
    }

    fn advance(&self, done: u64) {
        self.tell(|it| it.advance(done));
    }

    fn finish(&self) {
        self.tell(|it| it.finish());
    }
}
