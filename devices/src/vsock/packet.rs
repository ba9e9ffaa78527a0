//! The vsock wire format.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::surface::VSOCK;

/// The guest's vsock address. Every VM has the same one, as no VM can reach another.
pub(super) const GUEST_CID: u64 = 3;
/// The only port on which the host accepts a connection.
pub const HOST_PORT: u32 = 1;
const HOST_CID: u64 = 2;
const TYPE_STREAM: u16 = 1;

pub(super) const SHUTDOWN_RECEIVE: u32 = 1;
pub(super) const SHUTDOWN_SEND: u32 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) src_cid: U64,
    dst_cid: U64,
    src_port: U32,
    dst_port: U32,
    pub(super) len: U32,
    socket_type: U16,
    op: U16,
    pub(super) flags: U32,
    pub(super) buf_alloc: U32,
    pub(super) fwd_cnt: U32,
}

impl Header {
    /// The operation, if it is one that a guest may send.
    pub(super) fn operation(&self) -> Option<u16> {
        VSOCK.operation(self.op.get())
    }
}

/// Identifies a connection or a connection attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Route {
    guest_port: u32,
    remote_cid: u64,
    remote_port: u32,
    socket_type: u16,
}

impl Route {
    /// The route of a packet from the guest.
    pub(super) fn of(header: &Header) -> Self {
        Self {
            guest_port: header.src_port.get(),
            remote_cid: header.dst_cid.get(),
            remote_port: header.dst_port.get(),
            socket_type: header.socket_type.get(),
        }
    }

    pub(super) fn leads_to_host_port(&self) -> bool {
        (self.remote_cid, self.remote_port, self.socket_type) == (HOST_CID, HOST_PORT, TYPE_STREAM)
    }

    /// The header of a packet to the guest, with no payload or credit yet.
    pub(super) fn header(&self, op: u16) -> Header {
        Header {
            src_cid: self.remote_cid.into(),
            dst_cid: GUEST_CID.into(),
            src_port: self.remote_port.into(),
            dst_port: self.guest_port.into(),
            socket_type: self.socket_type.into(),
            op: op.into(),
            ..Header::new_zeroed()
        }
    }
}
