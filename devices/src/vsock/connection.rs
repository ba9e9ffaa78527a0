//! The one open connection: what each guest packet does to it, and what it sends next.

use std::{io, mem};

use serde::{Deserialize, Serialize};

use super::credit::Credit;
use super::host::{Host, Stream};
use super::packet::{Header, Route, SHUTDOWN_RECEIVE, SHUTDOWN_SEND};
use crate::Fault;
use crate::chain::Reader;
use crate::surface::{
    MAX_PAYLOAD_BYTES, OP_CREDIT_REQUEST, OP_CREDIT_UPDATE, OP_DATA, OP_RESPONSE, OP_SHUTDOWN,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Connection {
    pub(super) route: Route,
    credit: Credit,
    /// Pending replies are flags, not a queue, so a guest that never reads them costs no memory.
    response_pending: bool,
    credit_update_pending: bool,
    guest_stopped_receiving: bool,
    guest_stopped_sending: bool,
    host_stopped_sending: bool,
}

impl Connection {
    /// Accepts the guest's request, unless its credit is invalid.
    pub(super) fn open(request: &Header) -> Option<Self> {
        let mut credit = Credit::default();
        credit.observe(request).then(|| Self {
            route: Route::of(request),
            credit,
            response_pending: true,
            credit_update_pending: false,
            guest_stopped_receiving: false,
            guest_stopped_sending: false,
            host_stopped_sending: false,
        })
    }

    /// Acts on a packet from the guest. Returns whether the connection stays open.
    pub(super) fn handle(
        &mut self,
        header: &Header,
        payload: &mut Reader<'_>,
        host: &mut Host<impl Stream>,
    ) -> Result<bool, Fault> {
        if !self.credit.observe(header) {
            return Ok(false);
        }
        match header.operation() {
            Some(OP_DATA) => return self.forward(header.len.get(), payload, host),
            Some(OP_CREDIT_UPDATE) => {}
            Some(OP_CREDIT_REQUEST) => self.credit_update_pending = true,
            Some(OP_SHUTDOWN) => {
                self.guest_stopped_receiving |= header.flags.get() & SHUTDOWN_RECEIVE != 0;
                self.guest_stopped_sending |= header.flags.get() & SHUTDOWN_SEND != 0;
            }
            _ => return Ok(false),
        }
        Ok(!(self.guest_stopped_receiving && self.guest_stopped_sending))
    }

    fn forward(
        &mut self,
        len: u32,
        payload: &mut Reader<'_>,
        host: &mut Host<impl Stream>,
    ) -> Result<bool, Fault> {
        let Ok(size) = usize::try_from(len) else { return Ok(false) };
        // The credit check is also what bounds the allocation below.
        if self.guest_stopped_sending || size > payload.remaining() || !self.credit.admit(len) {
            return Ok(false);
        }
        let mut bytes = vec![0; size];
        payload.read(&mut bytes)?;
        Ok(host.send(&bytes).is_ok())
    }

    /// The next packet for a guest buffer that has `room` for a payload, if there is any to send.
    pub(super) fn next_packet(
        &mut self,
        room: usize,
        host: &mut Host<impl Stream>,
    ) -> io::Result<Option<(Header, Vec<u8>)>> {
        let backlog = host.backlog_len();
        let (mut header, payload) = if mem::take(&mut self.response_pending) {
            (self.route.header(OP_RESPONSE), Vec::new())
        } else if let Some(packet) = self.packet_from_host(room, host)? {
            packet
        } else if self.credit_update_pending || self.credit.update_is_due(backlog) {
            // This comes last because any other packet carries our credit for free.
            self.credit_update_pending = false;
            (self.route.header(OP_CREDIT_UPDATE), Vec::new())
        } else {
            return Ok(None);
        };
        self.credit.advertise(&mut header, backlog);
        Ok(Some((header, payload)))
    }

    fn packet_from_host(
        &mut self,
        room: usize,
        host: &mut Host<impl Stream>,
    ) -> io::Result<Option<(Header, Vec<u8>)>> {
        let allowed = self.credit.sendable().min(MAX_PAYLOAD_BYTES);
        let limit = room.min(allowed.try_into().map_err(io::Error::other)?);
        if limit == 0 || self.host_stopped_sending || self.guest_stopped_receiving {
            return Ok(None);
        }
        let Some(payload) = host.receive(limit)? else { return Ok(None) };
        let len = u32::try_from(payload.len()).map_err(io::Error::other)?;
        let mut header = self.route.header(if len == 0 { OP_SHUTDOWN } else { OP_DATA });
        if len == 0 {
            // The host may still be reading. If it is not, the guest's next write resets.
            self.host_stopped_sending = true;
            header.flags = SHUTDOWN_SEND.into();
        } else {
            self.credit.spend(len);
            header.len = len.into();
        }
        Ok(Some((header, payload)))
    }

    pub(super) fn is_consistent(&self, backlog: u32) -> bool {
        self.route.leads_to_host_port() && self.credit.is_consistent(backlog)
    }
}
