//! Exit codes that do not come from the program. They match those of `timeout` and the shell.

pub(crate) const TIMED_OUT: u8 = 124;
/// oncevm itself failed.
pub(crate) const INTERNAL_ERROR: u8 = 125;
/// The signal's number is added to this.
pub(crate) const SIGNALED: u8 = 128;
