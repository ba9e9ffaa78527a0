//! The launcher and its workers. Only the executor starts this program.

// Rust's runtime gives every thread a signal stack, and freeing one needs calls that seccomp
// forbids.
#![no_main]
#![allow(unsafe_code)]

// SAFETY: with `no_main`, nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    oncevm_worker::main()
}
