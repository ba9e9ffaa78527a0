//! The first line and the headers of a message.

use std::io::{self, BufRead, ErrorKind, Read};

pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
pub(crate) const MAX_HEADERS: usize = 128;
/// The maximum number of 1xx responses, such as "103 Early Hints", before the final one.
const MAX_INTERIM_RESPONSES: usize = 8;

/// These describe one connection, or how one message is framed.
const HOP_BY_HOP: [&str; 12] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// How a body's end is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Empty,
    /// A response to `HEAD`, which has a `Content-Length` but no body.
    LengthOnly(u64),
    Length(u64),
    Chunked,
    UntilClose,
}

impl Framing {
    /// Appends `bytes` with this framing. An empty slice ends the body.
    pub(super) fn wrap(self, bytes: &[u8], out: &mut Vec<u8>) {
        match self {
            Self::Chunked => {
                out.extend([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat());
            }
            _ => out.extend(bytes),
        }
    }
}

#[derive(Default)]
pub(crate) struct Headers(pub(crate) Vec<(String, Vec<u8>)>);

pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) headers: Headers,
    pub(crate) framing: Framing,
    /// False for HTTP/1.0.
    pub(crate) supports_chunked: bool,
    pub(crate) expects_continue: bool,
}

pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) phrase: String,
    pub(crate) headers: Headers,
    pub(crate) framing: Framing,
}

impl Request {
    pub(crate) fn read(source: &mut impl BufRead) -> io::Result<Self> {
        let (bytes, mut slots) = (read_head(source)?, [httparse::EMPTY_HEADER; MAX_HEADERS]);
        let mut parsed = httparse::Request::new(&mut slots);
        parsed.parse(&bytes).map_err(malformed)?;
        let (Some(method), Some(target)) = (parsed.method, parsed.path) else {
            return Err(malformed("it has no first line"));
        };
        if !target.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#') {
            return Err(malformed("its target has a character that must be percent-encoded"));
        }
        let (headers, supports_chunked) =
            (Headers::copy(parsed.headers), parsed.version == Some(1));
        let expects_continue = supports_chunked && headers.values("expect").next().is_some();
        Ok(Self {
            method: method.into(),
            target: target.into(),
            framing: headers.framing()?.unwrap_or(Framing::Empty),
            supports_chunked,
            expects_continue,
            headers: headers.for_next_hop(),
        })
    }
}

impl Response {
    /// Reads the final answer to a request with this method.
    pub(crate) fn read(source: &mut impl BufRead, method: &str) -> io::Result<Self> {
        for _ in 0..=MAX_INTERIM_RESPONSES {
            let (bytes, mut slots) = (read_head(source)?, [httparse::EMPTY_HEADER; MAX_HEADERS]);
            let mut parsed = httparse::Response::new(&mut slots);
            parsed.parse(&bytes).map_err(malformed)?;
            let Some(status @ 200..) = parsed.code else { continue };
            let headers = Headers::copy(parsed.headers);
            let framing = match headers.framing()? {
                Some(Framing::Length(length)) if method == "HEAD" => Framing::LengthOnly(length),
                _ if method == "HEAD" || matches!(status, 204 | 304) => Framing::Empty,
                given => given.unwrap_or(Framing::UntilClose),
            };
            let phrase = parsed.reason.unwrap_or_default().into();
            return Ok(Self { status, phrase, framing, headers: headers.for_next_hop() });
        }
        Err(malformed("the server gave no final answer"))
    }
}

impl Headers {
    fn copy(parsed: &[httparse::Header]) -> Self {
        Self(parsed.iter().map(|header| (header.name.into(), header.value.into())).collect())
    }

    pub(crate) fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |it| it.0.eq_ignore_ascii_case(name)).map(|it| &*it.1)
    }

    pub(crate) fn add(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.0.push((name.into(), value.as_ref().into()));
    }

    /// `is_unwanted` sees a name in lower case and with `-` for `_`, as some servers do.
    pub(crate) fn remove(&mut self, is_unwanted: impl Fn(&str) -> bool) {
        self.0.retain(|(name, _)| !is_unwanted(&name.to_ascii_lowercase().replace('_', "-")));
    }

    fn framing(&self) -> io::Result<Option<Framing>> {
        let lengths: Vec<_> = self.values("content-length").collect();
        let codings: Vec<_> = self.values("transfer-encoding").collect();
        let number = |digits: &[u8]| {
            let is_plain = digits.iter().all(u8::is_ascii_digit);
            str::from_utf8(digits).ok().filter(|_| is_plain)?.parse().ok()
        };
        let framing = match (&*lengths, &*codings) {
            ([], []) => return Ok(None),
            ([length], []) => number(length).map(Framing::Length),
            ([], [coding]) => coding.eq_ignore_ascii_case(b"chunked").then_some(Framing::Chunked),
            _ => None,
        };
        framing.map(Some).ok_or_else(|| malformed("the length of its body is unclear"))
    }

    fn for_next_hop(mut self) -> Self {
        let listed = self.values("connection").collect::<Vec<_>>().join(&b',');
        let listed = String::from_utf8_lossy(&listed).to_ascii_lowercase();
        self.remove(|name| {
            HOP_BY_HOP.contains(&name) || listed.split(',').any(|it| it.trim() == name)
        });
        self
    }

    /// Encodes a message head with these headers and `Connection: close`.
    pub(crate) fn encode(&self, first_line: &str, framing: Framing) -> Vec<u8> {
        let mut head = format!("{first_line}\r\n").into_bytes();
        for (name, value) in &self.0 {
            head.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
        }
        match framing {
            Framing::Length(length) | Framing::LengthOnly(length) => {
                head.extend(format!("Content-Length: {length}\r\n").bytes());
            }
            Framing::Chunked => head.extend(b"Transfer-Encoding: chunked\r\n"),
            Framing::Empty | Framing::UntilClose => {}
        }
        head.extend(b"Connection: close\r\n\r\n");
        head
    }
}

/// Whether it can be a method, or a header's name.
pub(crate) fn is_token(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'))
}

/// Reads up to and including the first empty line.
pub(super) fn read_head(source: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let (mut head, mut source) = (Vec::new(), source.take(MAX_HEAD_BYTES as u64));
    loop {
        let start = head.len();
        source.read_until(b'\n', &mut head)?;
        match head.get(start..).unwrap_or_default() {
            b"\r\n" | b"\n" => return Ok(head),
            [.., b'\n'] => {}
            _ if source.limit() == 0 => return Err(malformed("its headers are over 64 KiB")),
            _ => return Err(malformed("the connection ended before the headers did")),
        }
    }
}

pub(super) fn malformed(problem: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.to_string())
}
