//! Streams a request to a server, and its response back.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};

use super::{Body, Framing, Request, Response, Url};
use crate::secret::Redactor;

/// The maximum size of one transfer, chosen to fit in one frame to the guest.
const CHUNK_BYTES: usize = 60 << 10;

/// Sends a request, and returns the response's head and body.
pub(crate) fn send_request<S: Read + Write>(
    mut server: S,
    url: &Url,
    request: &mut Request,
    body: impl BufRead,
) -> io::Result<(Response, Body<BufReader<S>>)> {
    request.headers.0.insert(0, ("Host".into(), url.host().into()));
    let path = if url.path.is_empty() { "/" } else { &url.path };
    let framing = request.framing;
    let head = request.headers.encode(&format!("{} {path} HTTP/1.1", request.method), framing);
    match copy(head, Body::new(body, framing), framing, &mut Redactor::default(), &mut server) {
        // The server may have responded without reading the body.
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
    mut redactor: Redactor,
    client: &mut impl Write,
) -> io::Result<()> {
    let framing = match response.framing {
        // With chunks, the client can tell a failure from the end.
        Framing::Chunked | Framing::UntilClose if request.supports_chunked => Framing::Chunked,
        Framing::Chunked => Framing::UntilClose,
        other => other,
    };
    let first_line = format!("HTTP/1.1 {} {}", response.status, response.phrase);
    let head = redactor.redact(&response.headers.encode(&first_line, framing), true);
    copy(head, body, framing, &mut redactor, client)
}

fn copy(
    head: Vec<u8>,
    mut body: impl Read,
    framing: Framing,
    redactor: &mut Redactor,
    to: &mut impl Write,
) -> io::Result<()> {
    let (mut out, mut buffer) = (head, vec![0; CHUNK_BYTES]);
    // A body of unknown length may be slow to start, so its head is sent at once. Otherwise the
    // head shares a write with the first part of the body.
    let mut should_write = !matches!(framing, Framing::Length(_));
    loop {
        if std::mem::replace(&mut should_write, true) {
            to.write_all(&std::mem::take(&mut out))?;
        }
        let count = body.read(&mut buffer)?;
        let bytes = redactor.redact(buffer.get(..count).unwrap_or_default(), count == 0);
        if !bytes.is_empty() {
            framing.wrap(&bytes, &mut out);
        }
        if count == 0 {
            framing.wrap(&[], &mut out);
            return to.write_all(&out).and_then(|()| to.flush());
        }
    }
}
