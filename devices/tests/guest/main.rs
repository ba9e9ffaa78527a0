//! The devices as a guest meets them: every test goes through the real registers and rings.

mod block;
mod disk;
mod driver;
mod hosts;
mod model;
mod registers;
mod rings;
mod snapshot;
mod socket;
mod surface;
mod vsock;
mod walks;
