//! The executor's warnings, for commands that people run many times.

use std::fs::{self, File};
use std::io::ErrorKind;

use oncevm_executor::unstable::SOFTWARE_KVM_WARNING;
use oncevm_image::Store;

use crate::tell;

/// In the store, once the warning about software KVM has been shown.
const MARKER: &str = "warned-of-software-kvm";

/// Standard error is the program's too, so the warning about the host comes once for each store.
pub(crate) fn show(text: &str) {
    if text != SOFTWARE_KVM_WARNING || !has_warned_before() {
        tell(format_args!("warning: {text}"));
    }
}

fn has_warned_before() -> bool {
    let Ok(store) = Store::default_path() else { return false };
    let created = fs::create_dir_all(&store).and_then(|()| File::create_new(store.join(MARKER)));
    created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
}
