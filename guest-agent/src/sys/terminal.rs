//! Pseudo-terminals.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use super::{check, own};

/// Our end, which does not block, and the program's.
pub(crate) fn open(size: [u16; 2]) -> io::Result<(File, File)> {
    let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
    let ours = File::options().read(true).write(true).custom_flags(flags).open("/dev/ptmx")?;
    resize(&ours, size)?;
    // SAFETY: `termios` is plain data, the pointers are valid, and the ioctl takes flags.
    unsafe {
        check(libc::unlockpt(ours.as_raw_fd()))?;
        let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
        let theirs = own(libc::ioctl(ours.as_raw_fd(), libc::TIOCGPTPEER, flags))?;
        let mut modes: libc::termios = std::mem::zeroed();
        check(libc::tcgetattr(theirs.as_raw_fd(), &mut modes))?;
        modes.c_iflag |= libc::IUTF8;
        check(libc::tcsetattr(theirs.as_raw_fd(), libc::TCSANOW, &modes))?;
        Ok((ours, theirs))
    }
}

pub(crate) fn resize(terminal: &File, [ws_col, ws_row]: [u16; 2]) -> io::Result<()> {
    let size = libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the ioctl reads a `winsize`.
    check(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) }).map(drop)
}
