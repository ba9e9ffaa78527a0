//! The executor's warnings, without repeating the one about software KVM.

use std::fs::{self, File};
use std::io::ErrorKind;

use oncevm_executor::unstable::SOFTWARE_KVM_WARNING;
use oncevm_image::Store;

use crate::output::notify;

/// A file in the store, created when the warning about software KVM is first shown.
const MARKER: &str = "warned-of-software-kvm";

/// The program shares standard error, so that warning is shown only once for each store.
pub(crate) fn show(text: &str) {
    if text != SOFTWARE_KVM_WARNING || !has_warned_before() {
        notify(format_args!("warning: {text}"));
    }
}

fn has_warned_before() -> bool {
    let Ok(store) = Store::default_path() else { return false };
    let created = fs::create_dir_all(&store).and_then(|()| File::create_new(store.join(MARKER)));
    created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
}
