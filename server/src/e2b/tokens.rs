//! API keys, a sandbox's own tokens, and signed URLs.

use std::time::{Duration, SystemTime};

use axum::http::HeaderMap;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use oncevm_executor::unstable::SandboxSecret;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use crate::http::{Code, Problem};
use crate::tokens::TokenHash;

pub(super) const ACCESS_HEADER: &str = "x-access-token";
pub(super) const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";
const MAX_QUERY_BYTES: usize = 8 << 10;

/// A tenant's token, as it is or with the prefix that older clients insist on.
pub(super) fn api_key(headers: &HeaderMap) -> Option<Vec<TokenHash>> {
    let key = headers.get("x-api-key")?.as_bytes();
    let own = key.strip_prefix(b"e2b_").map(|digits| [b"oncevm_", digits].concat());
    Some([Some(key), own.as_deref()].into_iter().flatten().map(TokenHash::of).collect())
}

/// Opens a sandbox's commands, files and interpreter.
pub(super) fn access(secret: &SandboxSecret) -> String {
    derive("oncevm e2b access token", secret)
}

/// Opens its other ports.
pub(super) fn traffic(secret: &SandboxSecret) -> String {
    derive("oncevm e2b traffic token", secret)
}

fn derive(purpose: &str, secret: &SandboxSecret) -> String {
    blake3::Hash::from(blake3::derive_key(purpose, secret.0.as_bytes())).to_string()
}

pub(super) fn has(headers: &HeaderMap, name: &str, token: &str) -> bool {
    headers.get(name).is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into())
}

/// The parameters of a URL that lets its holder read or write one file.
pub(super) struct SignedUrl {
    path: String,
    operation: &'static str,
    user: String,
    expiration: Option<String>,
    signature: String,
}

impl SignedUrl {
    pub(super) fn parse(query: &str, is_write: bool) -> Option<Self> {
        let get = |name: &str| {
            let mut pairs = form_urlencoded::parse(query.as_bytes());
            pairs.find(|(it, _)| it == name).map(|(_, value)| value.into_owned())
        };
        Some(Self {
            path: get("path").unwrap_or_default(),
            operation: if is_write { "write" } else { "read" },
            user: get("username").unwrap_or_default(),
            expiration: get("signature_expiration"),
            signature: get("signature")?,
        })
        // It may be hashed once for each sandbox, and anyone can send one.
        .filter(|_| query.len() <= MAX_QUERY_BYTES)
    }

    pub(super) fn is_of(&self, secret: &SandboxSecret) -> bool {
        let Self { path, operation, user, expiration, signature } = self;
        let expiration = expiration.as_ref().map(|it| format!(":{it}")).unwrap_or_default();
        let text = format!("{path}:{operation}:{user}:{}{expiration}", access(secret));
        let hash = BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, text.as_bytes()));
        // With a colon in the user, the same text could stand for another path and operation.
        !user.contains(':') && format!("v1_{hash}").as_bytes().ct_eq(signature.as_bytes()).into()
    }

    pub(super) fn check_expiration(&self) -> Result<(), Problem> {
        let Some(seconds) = &self.expiration else { return Ok(()) };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        match seconds.parse().map(Duration::from_secs) {
            Ok(end) if now <= end => Ok(()),
            _ => Err(Problem::new(Code::Unauthorized, "signature is already expired")),
        }
    }
}
