//! Downloads an image with skopeo.

use std::env;
use std::path::Path;

use crate::Error;
use crate::host::{process, tools};
use crate::recipe::split_reference;

/// How skopeo finds the user's logins, mirrors, trust policy, certificates and proxy.
const SETTINGS: &[&str] = &[
    "CONTAINERS_REGISTRIES_CONF",
    "DBUS_SESSION_BUS_ADDRESS",
    "DOCKER_CONFIG",
    "HOME",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "REGISTRY_AUTH_FILE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "XDG_CONFIG_HOME",
    "XDG_RUNTIME_DIR",
    "http_proxy",
    "https_proxy",
    "no_proxy",
];

/// Makes `layout` an OCI layout that holds the one image.
pub(crate) fn pull(reference: &str, layout: &Path) -> Result<(), Error> {
    tools::require(&["skopeo"])?;
    let source = match split_reference(reference) {
        // skopeo rejects a reference with both a tag and a digest. The digest is enough.
        (name, _, Some(digest)) => format!("docker://{name}@{digest}"),
        _ => format!("docker://{reference}"),
    };
    // Relative, because skopeo would take a colon in the store's path for the start of a tag.
    let (work, name) = layout.parent().zip(layout.file_name()).expect("it is in a work directory");
    let mut skopeo = process::command("skopeo", work);
    skopeo.envs(SETTINGS.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    skopeo.args(["--override-os=linux", "--override-arch=amd64", "copy", "--quiet"]);
    // A layout cannot hold signatures. The trust policy is applied to them all the same.
    skopeo.args(["--remove-signatures", "--retry-times=2", "--", &source]);
    skopeo.arg(format!("oci:{}:pulled", name.display()));
    process::run(&format!("download {reference} with skopeo"), &mut skopeo)
}
