//! A run as a stream of events.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::mpsc;

use crate::{Attach, DisplayData, Error, Run, Stream};

/// With this many events unread, the program's output waits.
const BUFFERED_EVENTS: usize = 4;

type RunFuture = Pin<Box<dyn Future<Output = Result<Run, Error>> + Send>>;

/// An item of a [`RunStream`].
#[derive(Debug)]
#[non_exhaustive]
pub enum RunEvent {
    /// The job has a VM, and is about to be sent to it.
    #[non_exhaustive]
    Started {
        /// The run's id.
        id: String,
    },
    /// The program wrote output.
    #[non_exhaustive]
    Output {
        /// Where it wrote it.
        stream: Stream,
        /// The exact bytes.
        bytes: Vec<u8>,
        /// The characters that these bytes complete, so none is split between two events.
        text: String,
    },
    /// The program showed something, which is given in each of its formats.
    Display(Vec<DisplayData>),
    /// The run has ended. This is the last event.
    Finished(Box<Run>),
}

/// The events of one run, in order. The last item is [`RunEvent::Finished`] or an error.
///
/// The job starts when the stream is first polled, and is cancelled if the stream is dropped. A
/// slow reader slows the program down, and the program's limits still apply.
#[must_use = "the job does not start until the stream is polled"]
pub struct RunStream {
    events: mpsc::Receiver<RunEvent>,
    /// `None` once it has completed.
    future: Option<RunFuture>,
    /// Held back until all earlier events have been read.
    outcome: Option<Result<Run, Error>>,
}

impl RunStream {
    /// The hook and the listeners of `attach` are called before each event is sent.
    pub(super) fn new<F: Future<Output = Result<Run, Error>> + Send + 'static>(
        mut attach: Attach<'static>,
        run: impl FnOnce(Attach<'static>) -> F,
    ) -> Self {
        let (sender, events) = mpsc::channel(BUFFERED_EVENTS);
        // Sending fails only if the stream was dropped, which also cancels the run.
        let send = move |event| _ = sender.blocking_send(event);
        let (send_start, send_output) = (send.clone(), send.clone());
        let (hook, mut on_output, mut on_display) =
            (attach.on_start.take(), attach.listener.take(), attach.on_display.take());
        let attach = attach
            .on_start(move |job| {
                hook.map_or(Ok(()), |hook| hook(job))?;
                send_start(RunEvent::Started { id: job.id.into() });
                Ok(())
            })
            .on_output(move |chunk| {
                if let Some(listener) = &mut on_output {
                    listener(chunk);
                }
                let (bytes, text) = (chunk.bytes.into(), chunk.text.into());
                send_output(RunEvent::Output { stream: chunk.stream, bytes, text });
            })
            .on_display(move |display| {
                if let Some(listener) = &mut on_display {
                    listener(display);
                }
                send(RunEvent::Display(display.into()));
            });
        Self { events, future: Some(Box::pin(run(attach))), outcome: None }
    }

    /// Waits for the next event. If the future is dropped, no event is lost.
    pub async fn next(&mut self) -> Option<Result<RunEvent, Error>> {
        poll_fn(|context| futures_core::Stream::poll_next(Pin::new(self), context)).await
    }
}

impl futures_core::Stream for RunStream {
    type Item = Result<RunEvent, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(future) = &mut self.future
            && let Poll::Ready(outcome) = future.as_mut().poll(context)
        {
            (self.future, self.outcome) = (None, Some(outcome));
            self.events.close();
        }
        match ready!(self.events.poll_recv(context)) {
            Some(event) => Poll::Ready(Some(Ok(event))),
            None if self.future.is_some() => Poll::Pending,
            None => {
                let finished = |run| RunEvent::Finished(Box::new(run));
                Poll::Ready(self.outcome.take().map(|outcome| outcome.map(finished)))
            }
        }
    }
}

impl fmt::Debug for RunStream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RunStream").finish_non_exhaustive()
    }
}
