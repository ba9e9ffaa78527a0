//! Serves calls of host functions.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::connection::Client;
use crate::function::Function;
use crate::gateway::ticket::Ticket;
use crate::gateway::{Gateway, State, lock};
use crate::grant::Kind;
use crate::http::{Body, Failure, Framing, Headers, Request, json_response};
use crate::{Call, Grant, Holder, Upstream};

/// Further calls are queued. Parsed JSON takes far more memory than its text.
pub(crate) const MAX_CALLS_PER_VM: usize = 8;
/// The limit per tenant. A closure that never returns keeps its thread.
pub(crate) const MAX_UNFINISHED: usize = 256;
const MAX_ERROR_CHARS: usize = 2000;

pub(crate) fn serve(
    gateway: &Arc<Gateway>,
    name: &str,
    request: &Request,
    client: &mut Client,
) -> Result<(), Failure> {
    let attempt = gateway.attempt("function", name);
    let (account, function) = attempt.find(name, |grant| match &grant.kind {
        Kind::Function(function) => Some(function),
        _ => None,
    })?;
    let check = || read_arguments(request, client, &account.grant);
    let mut result = String::new();
    attempt.execute(account, check, |ticket, text| {
        let acquire_slot =
            |state: &mut State| (state.calls < MAX_CALLS_PER_VM).then(|| state.calls += 1);
        gateway.wait_for(account.grant.timeout, acquire_slot).ok_or_else(|| timed_out(ticket))?;
        let outcome = execute_call(gateway, ticket, function, &text);
        gateway.update(|state| state.calls -= 1);
        outcome.map(|json| result = json)
    })?;
    Ok(client.write_all(&json_response(200, "OK", &result))?)
}

fn read_arguments(
    request: &Request,
    client: &mut Client,
    grant: &Grant,
) -> Result<Vec<u8>, Failure> {
    if request.method != "POST" {
        return Err(Failure::new(405, "a function is called with POST"));
    }
    client.send_continue(request)?;
    let limit = grant.message_bytes;
    let text = Body::new(client, request.framing).read_all(limit).map_err(Failure::bad_request)?;
    text.ok_or_else(|| Failure::new(413, format!("the arguments are over {limit} bytes")))
}

fn execute_call(
    gateway: &Arc<Gateway>,
    ticket: &Ticket,
    function: &Arc<Function>,
    text: &[u8],
) -> Result<String, Failure> {
    let arguments = serde_json::from_slice(if text.is_empty() { b"null" } else { text })
        .map_err(|error| Failure::bad_request(format!("the arguments are not JSON: {error}")))?;
    let call =
        Call { name: ticket.account.name.clone(), holder: gateway.holder.clone(), arguments };
    let result = match &**function {
        Function::Webhook(server) => return post(ticket, server, &call).map(|it| it.to_string()),
        Function::Closure(..) => {
            ticket.charge_sent(text.len())?;
            run_closure(gateway, ticket, function.clone(), call)?.to_string()
        }
    };
    if result.len() as u64 > ticket.account.grant.message_bytes {
        return Err(too_large(ticket));
    }
    Ok(ticket.charge_received(result.len()).map(|()| result)?)
}

fn run_closure(
    gateway: &Arc<Gateway>,
    ticket: &Ticket,
    function: Arc<Function>,
    call: Call,
) -> Result<Value, Failure> {
    let ((sender, receiver), own) = (mpsc::channel(), gateway.clone());
    thread::Builder::new().name("oncevm-function".into()).spawn(move || {
        let Function::Closure(closure, unfinished) = &*function else { return };
        let tenant = &call.holder.tenant;
        let count = *lock(unfinished).entry(tenant.clone()).and_modify(|it| *it += 1).or_insert(1);
        let outcome = match count <= MAX_UNFINISHED {
            true => catch_unwind(AssertUnwindSafe(|| closure(&call).map_err(failed)))
                .unwrap_or_else(|_| Err(failed("the function panicked"))),
            false => Err(Failure::new(503, "the function has too many calls under way")),
        };
        lock(unfinished).retain(|name, count| {
            *count -= usize::from(name == tenant);
            *count > 0
        });
        own.update(|_| _ = sender.send(outcome));
    })?;
    let ended = || Err(Failure::new(503, "the VM has ended"));
    let outcome = gateway.wait_for(ticket.account.grant.timeout, |state| {
        receiver.try_recv().ok().or_else(|| state.is_closed.then(ended))
    });
    outcome.unwrap_or_else(|| Err(timed_out(ticket)))
}

fn post(ticket: &Ticket, server: &Upstream, call: &Call) -> Result<Value, Failure> {
    let Call { name, holder: Holder { tenant, run, sandbox }, arguments } = call;
    let tenant = Some(tenant).filter(|name| !name.is_empty());
    let body = json!({"function": name, "tenant": tenant, "run": run, "sandbox": sandbox, "arguments": arguments});
    let body = body.to_string();
    let mut request = Request {
        method: "POST".into(),
        target: String::new(),
        headers: Headers(vec![("Content-Type".into(), "application/json".into())]),
        framing: Framing::Length(body.len() as u64),
        supports_chunked: true,
        expects_continue: false,
    };
    let Grant { timeout, message_bytes, .. } = ticket.account.grant;
    let exchange = || {
        let ((response, body), mut redactor) =
            server.send(ticket, "", &mut request, body.as_bytes())?;
        let text = body.read_all(message_bytes)?.ok_or_else(|| too_large(ticket))?;
        let text = redactor.redact(&text, true);
        let json = serde_json::from_slice::<Value>(if text.is_empty() { b"null" } else { &text });
        match (response.status, json) {
            (200..300, Ok(result)) => Ok(result),
            (200..300, Err(_)) => Err(Failure::new(502, "the webhook's answer is not JSON")),
            (status, json) => {
                Err(match json.as_ref().ok().and_then(|it| it.get("error")?.as_str()) {
                    Some(message) => failed(message),
                    None => Failure::new(502, format!("the webhook answered with status {status}")),
                })
            }
        }
    };
    with_timeout(ticket, timeout, exchange)
}

/// Bounds the total time of `work`. Socket timeouts alone would not stop a server that trickles.
fn with_timeout<T>(
    ticket: &Ticket,
    timeout: Duration,
    work: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let (done, is_done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let watch = move || {
            let has_expired = is_done.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout);
            has_expired.then(|| ticket.disconnect())
        };
        let watcher =
            thread::Builder::new().name("oncevm-function".into()).spawn_scoped(scope, watch)?;
        let outcome = work();
        drop(done);
        if matches!(watcher.join(), Ok(None)) { outcome } else { Err(timed_out(ticket)) }
    })
}

fn failed(error: impl ToString) -> Failure {
    Failure::new(500, error.to_string().chars().take(MAX_ERROR_CHARS).collect::<String>())
}

fn timed_out(ticket: &Ticket) -> Failure {
    let ms = ticket.account.grant.timeout.as_millis();
    Failure::new(504, format!("the function took longer than {ms} ms"))
}

fn too_large(ticket: &Ticket) -> Failure {
    Failure::new(502, format!("the result is over {} bytes", ticket.account.grant.message_bytes))
}
