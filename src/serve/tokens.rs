//! Bearer tokens. Only their hashes are kept.

use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};
use serde::Deserialize;
use subtle::ConstantTimeEq;

use crate::{Failure, print_line};

/// A fast hash is enough, since a token is 256 random bits and not a password.
#[derive(PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct TokenHash(String);

impl TokenHash {
    pub(super) fn of(token: &[u8]) -> Self {
        Self(hex(digest(&SHA256, token).as_ref()))
    }

    /// In constant time.
    pub(super) fn matches(&self, other: &Self) -> bool {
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
        // What hashing an unset shell variable gives.
        if hash == Self::of(b"") {
            return Err("this is the SHA-256 of an empty token");
        }
        Ok(hash)
    }
}

pub(crate) fn print_new_token() -> Result<(), Failure> {
    let mut secret = [0; 32];
    SystemRandom::new().fill(&mut secret).map_err(|_| "cannot get random bytes")?;
    let token = format!("oncevm_{}", hex(&secret));
    let TokenHash(hash) = TokenHash::of(token.as_bytes());
    print_line(format_args!(
        "Give this token to the client. It is not stored:\n\n{token}\n\n\
         Add its hash to the configuration:\n\n[tenants.NAME]\ntoken_sha256 = [\"{hash}\"]"
    ))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
