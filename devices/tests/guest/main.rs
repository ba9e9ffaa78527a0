//! The devices as a guest sees them: every test goes through the real registers and rings.

mod block;
mod registers;
mod rings;
mod snapshot;
mod surface;
mod vsock;
mod walks;
