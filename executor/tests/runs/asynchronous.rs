//! The async API, on runtimes with so few blocking threads that a call which held one for its wait
//! would stop the others.

use std::cell::Cell;
use std::sync::mpsc;
use std::task::Poll;
use std::time::Duration;

use oncevm_executor::{
    Attach, Builder, Cancel, Error, Executor, Job, RunEvent, RunStream, SandboxSpec, Status,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::{JoinSet, spawn_blocking};

use crate::support::*;

const ENDLESS: &str = "print('started', flush=True)\nwhile True: pass";

fn on_runtime(blocking_threads: usize, test: impl Future<Output = ()>) {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(blocking_threads).build().unwrap();
    let outcome = runtime.block_on(async { tokio::time::timeout(LONG_TIMEOUT, test).await });
    // A stuck thread must not keep the failure from being reported.
    runtime.shutdown_background();
    outcome.expect("the test is stuck");
}

fn builder() -> Builder {
    Executor::builder().share_snapshots(true).memory_mib(u64::MAX).queue_timeout(LONG_TIMEOUT)
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Lets spawned tasks run, and then waits for all that they gave to the one blocking thread.
async fn drain_blocking_thread() {
    for _ in 0..3 {
        tokio::task::yield_now().await;
        spawn_blocking(|| ()).await.unwrap();
    }
}

async fn first_output(events: &mut RunStream) {
    while !matches!(events.next().await.unwrap().unwrap(), RunEvent::Output { .. }) {}
}

#[test]
fn queued_jobs_hold_no_thread_and_leave_the_queue_when_dropped() {
    let (executor, cancel) = (builder().max_running(1).start().unwrap(), Cancel::new().unwrap());
    // A blocking run takes the only slot, and keeps it until `release` is dropped.
    let (release, released) = mpsc::channel::<()>();
    let attach = Attach::new().on_start(move |_| {
        released.recv().unwrap_err();
        Ok(())
    });
    let own = executor.clone();
    let holder = std::thread::spawn(move || own.run_attached(python(""), attach));
    on_runtime(1, async {
        until(|| executor.stats().running == 1).await;
        let enqueue = |count, cancel: &Cancel| {
            JoinSet::from_iter((0..count).map(|_| {
                let (executor, attach) = (executor.clone(), Attach::new().cancel(cancel));
                async move { executor.run_attached_async(python("print(1)"), attach).await }
            }))
        };
        let (mut dropped, cancelled) = (enqueue(50, &cancel), enqueue(5, &cancel));
        let kept = enqueue(2, &Cancel::new().unwrap());
        until(|| executor.stats().queued == 57).await;
        let refused = executor.run_async(Job::default()).await;
        assert!(matches!(refused, Err(Error::InvalidRequest { .. })));

        dropped.shutdown().await;
        assert_eq!((executor.stats().queued, cancel.is_cancelled()), (7, false));
        cancel.cancel();
        for run in cancelled.join_all().await {
            assert_eq!(run.unwrap().status, Status::Cancelled);
        }
        drop(release);
        for run in kept.join_all().await {
            assert_eq!(run.unwrap().stdout, "1\n");
        }
    });
    assert_eq!(holder.join().unwrap().unwrap().status, Status::Ok);
}

#[test]
fn dropping_a_stream_kills_its_vm_even_while_its_output_is_held_up() {
    let executor = builder().start().unwrap();
    on_runtime(1, async {
        for code in [ENDLESS, "while True: print('x' * 9999)"] {
            let mut events = executor.stream(python(code), Attach::new().discard_output());
            first_output(&mut events).await;
            assert_eq!(executor.stats().running, 1);
            drop(events);
            until(|| executor.stats().memory_mib == 0).await;
        }
    });
}

#[test]
fn a_stream_yields_the_start_the_output_and_the_run_and_calls_its_listeners() {
    thread_local!(static CONTEXT: Cell<u32> = const { Cell::new(0) });
    let executor = builder().propagate_context(|| CONTEXT.get(), |it| CONTEXT.set(it));
    let (executor, (hook, calls)) = (executor.start().unwrap(), mpsc::channel());
    let listener = hook.clone();
    let attach = Attach::new()
        .on_start(move |_| hook.send(CONTEXT.get().to_string()).map_err(std::io::Error::other))
        .on_output(move |chunk| listener.send(chunk.text.into()).unwrap());
    CONTEXT.set(7);
    on_runtime(1, async {
        let mut events = executor.stream(python("print('a' * 300_000)"), attach);
        let Some(Ok(RunEvent::Started { id, .. })) = events.next().await else { panic!() };
        let mut stdout = String::new();
        let run = loop {
            match events.next().await.unwrap().unwrap() {
                RunEvent::Output { text, .. } => stdout += &text,
                RunEvent::Finished(run) => break run,
                other => panic!("{other:?}"),
            }
        };
        assert!(events.next().await.is_none());
        assert!(run.id == id && run.stdout == stdout && stdout.len() == 300_001);
        assert!(calls.try_iter().collect::<String>() == format!("7{stdout}"));

        let mut events = executor.stream(Job::default(), Attach::new());
        assert!(matches!(events.next().await, Some(Err(Error::InvalidRequest { .. }))));
        assert!(events.next().await.is_none());
    });
}

#[test]
fn cells_that_wait_hold_no_thread_and_a_dropped_cell_is_interrupted() {
    // The running cell takes one thread.
    on_runtime(2, async {
        let sandbox = EXECUTOR.sandbox_async(SandboxSpec::new("python")).await.unwrap();
        let mut endless = sandbox.stream(Job::cell(format!("n = 0\n{ENDLESS}")), Attach::new());
        first_output(&mut endless).await;
        let waiting = JoinSet::from_iter((0..4).map(|_| {
            let sandbox = sandbox.clone();
            async move { sandbox.run_async(Job::cell("n += 1")).await }
        }));
        drain_blocking_thread().await;
        assert!(sandbox.list_async("/tmp").await.is_ok());

        drop(endless);
        for run in waiting.join_all().await {
            assert_eq!(run.unwrap().status, Status::Ok);
        }
        let mut events = sandbox.stream(Job::cell("display(n)"), Attach::new());
        events.next().await.unwrap().unwrap();
        let Some(Ok(RunEvent::Display(formats))) = events.next().await else { panic!() };
        assert_eq!(formats[0].text(), Some("4"));
    });
}

#[test]
fn idle_polls_hold_no_thread_and_lose_no_output_when_dropped() {
    on_runtime(1, async {
        let sandbox = EXECUTOR.sandbox_async(SandboxSpec::new("bash")).await.unwrap();
        let cat = sandbox.spawn_async(Job::exec(["cat"])).await.unwrap();
        for _ in 0..2 {
            let mut polls = JoinSet::from_iter((0..16).map(|_| {
                let cat = cat.clone();
                async move { cat.read_async(Duration::MAX).await }
            }));
            drain_blocking_thread().await;
            assert!(sandbox.list_async("/tmp").await.is_ok() && polls.try_join_next().is_none());
            polls.shutdown().await;
        }
        assert!(cat.read_async(Duration::from_millis(1)).await.unwrap().stdout.is_empty());
        let (output, written) = tokio::join!(cat.read_async(LONG_TIMEOUT), cat.write_async(b"a"));
        assert_eq!((output.unwrap().stdout, written.unwrap()), (b"a".into(), ()));
        cat.signal_async(15).await.unwrap();
        assert_eq!(cat.read_async(LONG_TIMEOUT).await.unwrap().signal, Some(15));
    });
}

#[test]
fn files_go_in_and_out_and_a_dropped_write_or_spawn_leaves_nothing() {
    on_runtime(1, async {
        let sandbox = EXECUTOR.sandbox_async(SandboxSpec::new("bash")).await.unwrap();
        let content = Vec::from_iter((0..200_000).map(|index| (index % 251) as u8));
        sandbox.write_file_async("a", &*content).await.unwrap();

        let (mut source, unfinished) = tokio::io::duplex(1);
        tokio::select! {
            outcome = sandbox.write_file_async("a", unfinished) => panic!("{outcome:?}"),
            written = source.write_all(b"the start") => written.unwrap(),
        }
        let mut read = Vec::new();
        sandbox.read_file_async("a").await.unwrap().read_to_end(&mut read).await.unwrap();
        assert!(read == content);
        assert_eq!(summary(&sandbox.diff_async().await.unwrap()), ["Added File /workspace/a"]);
        sandbox.remove_async("a").await.unwrap();
        assert_eq!(sandbox.list_async(".").await.unwrap(), []);

        let mut spawn = Box::pin(sandbox.spawn_async(Job::exec(["cat"])));
        std::future::poll_fn(|context| Poll::Ready(spawn.as_mut().poll(context).is_pending()))
            .await;
        until(|| sandbox.processes().len() == 1).await;
        drop(spawn);
        until(|| sandbox.processes().is_empty()).await;
    });
}

#[test]
#[ignore = "runs a server, and saves a VM"]
fn a_port_of_a_fork_is_read_and_written_without_holding_a_thread() {
    let server = "import socket, threading\n\
        listener = socket.create_server(('127.0.0.1', 8000))\n\
        def echo():\n    with listener.accept()[0] as peer:\n        \
        while data := peer.recv(65536): peer.sendall(data)\n\
        threading.Thread(target=echo, daemon=True).start()";
    on_runtime(1, async {
        let original = EXECUTOR.sandbox_async(SandboxSpec::new("python")).await.unwrap();
        assert_eq!(original.run_async(Job::cell(server)).await.unwrap().status, Status::Ok);
        let copy = original.fork_async().await.unwrap();
        assert!(matches!(copy.connect_async(8001).await, Err(Error::Guest { .. })));
        let (mut reader, mut writer) = tokio::io::split(copy.connect_async(8000).await.unwrap());
        let echo = tokio::spawn(async move {
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes).await.map(|_| bytes)
        });
        drain_blocking_thread().await;
        writer.write_all(&[7; 100_000]).await.unwrap();
        writer.shutdown().await.unwrap();
        assert!(echo.await.unwrap().unwrap() == [7; 100_000]);
    });
}
