//! Asks the agent a question, and reads its answer within a limit.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use oncevm_protocol::query::{MAX_ANSWER_FRAME, Query};
use oncevm_protocol::{Decoder, Request};
use serde::de::DeserializeOwned;

use super::reading::Reader;
use super::session::Session;
use super::streams::refused;
use crate::Error;

/// What even an empty string takes.
const STRING_BYTES: u64 = 64;
/// What an item takes, apart from its strings.
const ITEM_BYTES: u64 = 256;

impl Session {
    /// The items may take `max_bytes` of memory, for which `strings` counts those in one's lists.
    /// After `timeout`, a query that waits is answered.
    pub(crate) fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        (user, query): (Option<&str>, Query),
        (mut max_bytes, strings): (u64, fn(&T) -> usize),
        timeout: Duration,
    ) -> Result<Vec<T>, Error> {
        let pending = self.request(Request::Ask(user, query))?;
        if !pending.wait(timeout) {
            self.send(Request::StopWaiting(pending.tag()))?;
        }
        let (mut reader, mut items) = (Reader::new(pending).opened()?, Vec::new());
        let malformed = || self.broken("a malformed answer");
        loop {
            let frame = reader
                .frame(MAX_ANSWER_FRAME)
                .map_err(|error| error.downcast().unwrap_or_else(|_| malformed()))?;
            if frame.is_empty() {
                return Ok(items);
            }
            let (mut decoder, mut bytes) = (Decoder::new(MAX_ANSWER_FRAME as usize), &frame[..]);
            while decoder.fill(&mut bytes).is_ok_and(|count| count > 0) {}
            let item = decoder.message().ok().flatten().ok_or_else(malformed)?;
            let cost = ITEM_BYTES + frame.len() as u64 + strings(&item) as u64 * STRING_BYTES;
            let too_long = || refused(ErrorKind::InvalidData, "there is too much to list");
            max_bytes = max_bytes.checked_sub(cost).ok_or_else(too_long)?;
            items.push(item);
        }
    }

    /// For a query that has one item as its answer.
    pub(crate) fn ask_one<T: DeserializeOwned>(
        self: &Arc<Self>,
        question: (Option<&str>, Query),
    ) -> Result<T, Error> {
        let max_bytes = u64::from(MAX_ANSWER_FRAME) + 2 * ITEM_BYTES;
        self.ask(question, (max_bytes, |_| 0), Duration::MAX)?
            .pop()
            .ok_or_else(|| self.out_of_turn())
    }
}
