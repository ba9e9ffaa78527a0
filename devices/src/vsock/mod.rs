//! virtio-vsock, cut down to one stream connection in the life of a VM, which the guest opens.

mod connection;
mod credit;
mod host;
mod packet;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use self::connection::Connection;
use self::host::Host;
pub use self::host::Stream;
pub use self::packet::HOST_PORT;
use self::packet::{GUEST_CID, Header, Route};
use crate::chain::Chain;
use crate::queue::{Outcome, Queues};
use crate::surface::{self, BUFFER_BYTES, MAX_PENDING_REFUSALS, OP_REQUEST, OP_RESET, VSOCK};
use crate::{Device, Fault};

const TO_GUEST_QUEUE: usize = 0;
const FROM_GUEST_QUEUE: usize = 1;

/// A virtio socket device whose one connection leads to a [`Stream`].
pub struct Vsock<S: Stream> {
    host: Host<S>,
    phase: Phase,
    /// Resets that wait for a guest buffer: those for refused packets, and at most one for the
    /// connection.
    resets: VecDeque<Route>,
}

/// What a snapshot keeps of a [`Vsock`]. An open connection carries on over the new stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VsockState {
    phase: Phase,
    resets: VecDeque<Route>,
    backlog: VecDeque<u8>,
}

/// Never goes back, so no later program in the guest can take the agent's place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Phase {
    Listening,
    Open(Connection),
    Closed,
}

impl<S: Stream> Vsock<S> {
    /// A device that waits for the guest to connect to [`HOST_PORT`].
    pub fn new(stream: S) -> Self {
        Self { host: Host::new(stream), phase: Phase::Listening, resets: VecDeque::new() }
    }

    fn take_packet(&mut self, chain: Chain<'_>) -> Result<(), Fault> {
        let Chain { mut reader, writer } = chain;
        // Without a header from the guest's own address, there is nobody to answer.
        let header = reader.header::<Header>()?.filter(|header| header.src_cid == GUEST_CID);
        let Some(header) = header else { return Ok(()) };
        let (route, op) = (Route::of(&header), header.operation());
        let read_only = writer.remaining() == 0;

        match &mut self.phase {
            Phase::Open(connection) if connection.route == route => {
                if op == Some(OP_RESET) {
                    self.phase = Phase::Closed;
                } else if !(read_only && connection.handle(&header, &mut reader, &mut self.host)?) {
                    self.reset_connection();
                }
            }
            Phase::Listening
                if op == Some(OP_REQUEST) && read_only && route.leads_to_host_port() =>
            {
                match Connection::open(&header) {
                    Some(connection) => self.phase = Phase::Open(connection),
                    None => self.refuse(route),
                }
            }
            // Answering a reset with a reset would never end.
            _ if op == Some(OP_RESET) => {}
            _ => self.refuse(route),
        }
        Ok(())
    }

    fn pending_resets(&self) -> u32 {
        self.resets.len().try_into().unwrap_or(u32::MAX)
    }

    fn refuse(&mut self, route: Route) {
        if self.pending_resets() < MAX_PENDING_REFUSALS {
            self.resets.push_back(route);
        }
    }

    fn reset_connection(&mut self) {
        if let Phase::Open(connection) = &self.phase {
            self.resets.push_back(connection.route);
            self.phase = Phase::Closed;
        }
    }

    fn fill_buffer(&mut self, chain: Chain<'_>) -> Result<Outcome, Fault> {
        let Chain { reader, mut writer } = chain;
        let room = writer.remaining().saturating_sub(size_of::<Header>());
        if room == 0 || reader.remaining() > 0 {
            // Hand an unusable buffer back empty, or it would block those behind it.
            return Ok(Outcome::Used(0));
        }
        let Some((header, payload)) = self.next_packet(room) else { return Ok(Outcome::NotYet) };
        writer.write(header.as_bytes())?;
        writer.write(&payload)?;
        Ok(Outcome::Used(size_of::<Header>().saturating_add(payload.len())))
    }

    fn next_packet(&mut self, room: usize) -> Option<(Header, Vec<u8>)> {
        if self.resets.is_empty()
            && let Phase::Open(connection) = &mut self.phase
        {
            match connection.next_packet(room, &mut self.host) {
                Ok(packet) => return packet,
                Err(_) => self.reset_connection(),
            }
        }
        self.resets.pop_front().map(|route| (route.header(OP_RESET), Vec::new()))
    }

    fn close_stream_if_done(&mut self) {
        if self.phase == Phase::Closed {
            self.host.close_if_flushed();
        }
    }
}

impl<S: Stream> Device for Vsock<S> {
    type State = VsockState;

    const ID: u32 = VSOCK.id;
    const FEATURES: u64 = surface::bits(VSOCK.features);
    const QUEUE_SIZES: &'static [u16] = VSOCK.queue_sizes;

    fn config(&self) -> Vec<u8> {
        GUEST_CID.to_le_bytes().to_vec()
    }

    /// Each step can make work only for the steps after it, so one pass leaves none undone.
    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        if self.host.flush().is_err() {
            self.reset_connection();
        }
        queues
            .drain(FROM_GUEST_QUEUE, |chain| self.take_packet(chain).map(|()| Outcome::Used(0)))?;
        queues.drain(TO_GUEST_QUEUE, |chain| self.fill_buffer(chain))?;
        self.close_stream_if_done();
        Ok(())
    }

    fn reset(&mut self) {
        // Drivers reset a device before they first use it, so that must not end the listening.
        if self.phase != Phase::Listening {
            self.phase = Phase::Closed;
        }
        self.resets.clear();
        self.host.backlog.clear();
        self.close_stream_if_done();
    }

    fn save(&self) -> VsockState {
        VsockState {
            phase: self.phase.clone(),
            resets: self.resets.clone(),
            backlog: self.host.backlog.clone(),
        }
    }

    fn restore(&mut self, state: VsockState) -> Result<(), Fault> {
        VsockState { phase: self.phase, resets: self.resets, backlog: self.host.backlog } = state;
        let (resets, backlog) = (self.pending_resets(), self.host.backlog_len());
        let consistent = match &self.phase {
            Phase::Listening => resets <= MAX_PENDING_REFUSALS && backlog == 0,
            Phase::Open(open) => resets <= MAX_PENDING_REFUSALS && open.is_consistent(backlog),
            Phase::Closed => resets <= MAX_PENDING_REFUSALS + 1 && backlog <= BUFFER_BYTES,
        };
        if !consistent {
            return Err(Fault::SavedState);
        }
        self.close_stream_if_done();
        Ok(())
    }
}
