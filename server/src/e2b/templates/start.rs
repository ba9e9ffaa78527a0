//! Runs a template's start command, and waits until its ready command succeeds.

use std::sync::Arc;
use std::time::Duration;

use oncevm_executor::unstable::Spawn;
use oncevm_executor::{Job, Process, ProcessOutput, Sandbox};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::access::spawn_recorded;
use crate::caller::Caller;
use crate::e2b::labels::{Labels, READY_COMMAND, START_COMMAND};
use crate::http::{Code, Problem};
use crate::service::Service;

const READY_LIMIT: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The commands are among `labels`. `log` gets their output.
pub(in crate::e2b) async fn start_command(
    service: &Arc<Service>,
    caller: &Caller,
    sandbox: &Arc<Sandbox>,
    labels: &Labels,
    log: impl Fn(&[u8]),
) -> Result<(), Problem> {
    let spawn = async |label| {
        let Some(command) = labels.get(label) else { return Ok(None) };
        let (job, options) = (Job::exec(["/bin/bash", "-l", "-c", command]), Spawn::default());
        let (service, caller, sandbox) = (service.clone(), caller.clone(), sandbox.clone());
        spawn_blocking(move || spawn_recorded(&service, &caller, &sandbox, job, options))
            .await?
            .map(Some)
    };
    let read = async |process: &Process, wait| -> Result<ProcessOutput, Problem> {
        let output = process.read_async(wait).await?;
        log(&output.stdout);
        log(&output.stderr);
        Ok(output)
    };
    let failed = |detail: &str| Problem::new(Code::GuestRefused, detail);
    let started: Option<Process> = spawn(START_COMMAND).await?;
    let wait = async {
        while let Some(check) = spawn(READY_COMMAND).await? {
            let mut output = ProcessOutput::default();
            while !output.has_ended() {
                output = read(&check, RETRY_INTERVAL).await?;
                let Some(started) = &started else { continue };
                let start = read(started, Duration::ZERO).await?;
                if start.has_ended() && start.exit_code != Some(0) {
                    let code =
                        start.exit_code.map_or("a signal".into(), |it| format!("exit code {it}"));
                    return Err(failed(&format!("the start command has ended with {code}")));
                }
            }
            sandbox.remove_process_async(check.id()).await?;
            if output.exit_code == Some(0) {
                break;
            }
            sleep(RETRY_INTERVAL).await;
        }
        Ok(())
    };
    timeout(READY_LIMIT, wait)
        .await
        .map_err(|_| failed("the ready command has not succeeded in ten minutes"))?
}
