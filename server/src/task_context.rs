//! What a task passes on to the executor's blocking threads.

use std::any::Any;
use std::sync::Arc;

use oncevm_executor::Builder;
use opentelemetry::Context;

tokio::task_local! {
    static GUARDS: Arc<dyn Any + Send + Sync>;
}

/// Propagates the trace context, and the guards of [`with_guard`].
pub(crate) fn propagate(builder: Builder) -> Builder {
    builder.propagate_context(
        || (Context::current(), GUARDS.try_with(Arc::clone).ok()),
        |(context, guards)| (context.attach(), guards),
    )
}

/// Keeps `guard` until `future` and the executor's blocking work for it have both ended. Work such
/// as a boot continues after a client disconnects, and must still count against its tenant.
pub(crate) async fn with_guard<F: Future>(guard: impl Any + Send + Sync, future: F) -> F::Output {
    let outer = GUARDS.try_with(Arc::clone).ok();
    GUARDS.scope(Arc::new((outer, guard)), future).await
}
