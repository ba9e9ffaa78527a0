//! The gateway's address and routes, as the guest sees them.

use crate::grant::Kind;

/// The gateway's port on the guest's loopback interface.
pub const PORT: u16 = 7879;

pub(crate) const CALL: &str = "/call/";

pub(crate) const UPSTREAM: &str = "/upstream/";

/// The routes of [`crate::Gateway::serve`].
pub const ROUTES: [(&str, &str); 4] = [
    (CALL, "POST and a name: a host function"),
    (UPSTREAM, "a name and a path: an upstream"),
    ("http://", "egress, for one request"),
    ("CONNECT", "egress, as a tunnel"),
];

fn local_url() -> String {
    format!("http://127.0.0.1:{PORT}")
}

/// Where a guest finds an upstream.
pub(crate) fn upstream_url(name: &str) -> String {
    format!("{}{UPSTREAM}{name}", local_url())
}

/// The environment variables that advertise a grant to the guest's programs.
pub(crate) fn variables(name: &str, kind: &Kind) -> Vec<(String, String)> {
    let mut all = vec![("ONCEVM_GATEWAY".to_owned(), local_url())];
    match kind {
        Kind::Function(_) => {}
        Kind::Upstream(server) => {
            let default = format!("ONCEVM_URL_{}", name.to_uppercase().replace(['.', '-'], "_"));
            let names = [default].into_iter().chain(server.url_env.clone());
            all.extend(names.map(|variable| (variable, upstream_url(name))));
        }
        Kind::Egress(_) => {
            let direct = "localhost,127.0.0.1,::1".to_owned();
            for (name, value) in
                [("HTTP_PROXY", local_url()), ("HTTPS_PROXY", local_url()), ("NO_PROXY", direct)]
            {
                all.extend([(name.to_lowercase(), value.clone()), (name.into(), value)]);
            }
        }
    }
    all
}
