//! Bearer tokens. Only their hashes are stored.

use anyhow::{Result, anyhow};
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};
use serde::Deserialize;
use subtle::ConstantTimeEq;

/// A fast hash is enough, since a token is 256 random bits and not a password.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TokenHash(String);

impl TokenHash {
    pub(crate) fn of(token: &[u8]) -> Self {
        Self(hex(digest(&SHA256, token).as_ref()))
    }

    /// Compares in constant time.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.0.as_bytes().ct_eq(other.0.as_bytes()).into()
    }
}

impl TryFrom<String> for TokenHash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let hash = Self(text.trim().to_ascii_lowercase());
        if hash.0.len() != 64 || !hash.0.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(
                "this must be the 64 hex digits of a token's SHA-256, not the token itself",
            );
        }
        // The result of hashing an unset shell variable.
        if hash == Self::of(b"") {
            return Err("this is the SHA-256 of an empty token");
        }
        Ok(hash)
    }
}

/// A new bearer token.
pub struct Token {
    /// What the client sends.
    pub secret: String,
    /// What the configuration stores.
    pub sha256: String,
}

impl Token {
    /// Makes a token from 256 random bits.
    pub fn generate() -> Result<Self> {
        let mut bytes = [0; 32];
        SystemRandom::new().fill(&mut bytes).map_err(|_| anyhow!("cannot get random bytes"))?;
        let secret = format!("oncevm_{}", hex(&bytes));
        Ok(Self { sha256: TokenHash::of(secret.as_bytes()).0, secret })
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
