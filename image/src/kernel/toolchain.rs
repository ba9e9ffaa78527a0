//! What a kernel build needs from the host.

use super::source::Source;
use crate::MissingTool;
use crate::host::tools::missing;

const KERNEL_TOOLS: &[(&str, &str)] = &[
    ("make", "make"),
    ("gcc", "gcc"),
    ("strip", "binutils"),
    ("flex", "flex"),
    ("bison", "bison"),
    ("bc", "bc"),
    ("patch", "patch"),
    ("tar", "tar"),
    ("xz", "xz-utils"),
    ("/usr/include/gelf.h", "libelf-dev"),
];

pub(super) fn missing_for_kernel(source: &Source) -> Vec<MissingTool> {
    let mut tools = KERNEL_TOOLS.to_vec();
    if matches!(source, Source::Debian) {
        tools.push((Source::DEBIAN_TARBALL, "linux-source-6.12"));
    }
    missing(&tools)
}
