//! Passes a request on to a server and its answer back, each as it arrives.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};

use super::{Body, CHUNK_BYTES, Framing, Request, Response, Url};
use crate::secret::Censor;

/// Returns the head of the answer, and its body.
pub(crate) fn send_request<S: Read + Write>(
    mut server: S,
    url: &Url,
    request: &mut Request,
    body: impl BufRead,
) -> io::Result<(Response, Body<BufReader<S>>)> {
    request.headers.0.insert(0, ("Host".into(), url.host().into()));
    let path = if url.path.is_empty() { "/" } else { &url.path };
    let framing = request.framing;
    let head = request.headers.after(&format!("{} {path} HTTP/1.1", request.method), framing);
    match copy(head, Body::new(body, framing), framing, &mut Censor::default(), &mut server) {
        // It may have refused the request without waiting for the body.
        Err(error)
            if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {}
        sent => sent?,
    }
    let mut server = BufReader::with_capacity(CHUNK_BYTES, server);
    let response = Response::read(&mut server, &request.method)?;
    let body = Body::new(server, response.framing);
    Ok((response, body))
}

pub(crate) fn relay_response(
    request: &Request,
    (response, body): (Response, impl Read),
    mut censor: Censor,
    client: &mut impl Write,
) -> io::Result<()> {
    let framing = match response.framing {
        // With chunks, the client can tell a failure from the end.
        Framing::Chunked | Framing::UntilClose if request.knows_chunks => Framing::Chunked,
        Framing::Chunked => Framing::UntilClose,
        other => other,
    };
    let first_line = format!("HTTP/1.1 {} {}", response.status, response.phrase);
    let head = censor.pass(&response.headers.after(&first_line, framing), true);
    copy(head, body, framing, &mut censor, client)
}

fn copy(
    head: Vec<u8>,
    mut body: impl Read,
    framing: Framing,
    censor: &mut Censor,
    to: &mut impl Write,
) -> io::Result<()> {
    let (mut out, mut buffer) = (head, vec![0; CHUNK_BYTES]);
    // A body of unknown length may be long in coming. Any other shares a write with the head.
    let mut is_due = !matches!(framing, Framing::Length(_));
    loop {
        if std::mem::replace(&mut is_due, true) {
            to.write_all(&std::mem::take(&mut out))?;
        }
        let count = body.read(&mut buffer)?;
        let bytes = censor.pass(buffer.get(..count).unwrap_or_default(), count == 0);
        if !bytes.is_empty() {
            framing.wrap(&bytes, &mut out);
        }
        if count == 0 {
            framing.wrap(&[], &mut out);
            return to.write_all(&out).and_then(|()| to.flush());
        }
    }
}
