//! Points the image's resolvers at the agent, as a container runtime would.

use std::{fs, io};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const NSSWITCH_CONF: &str = "/etc/nsswitch.conf";

/// An image whose `/etc` cannot take the files still boots.
pub(crate) fn configure_system() {
    let wanted = format!("nameserver {}\n", super::ADDRESS);
    if fs::read_to_string(RESOLV_CONF).ok().as_ref() != Some(&wanted) {
        let _ = replace(RESOLV_CONF, &wanted);
    }
    if let Some(text) = fs::read_to_string(NSSWITCH_CONF).ok().as_deref().and_then(with_dns) {
        let _ = replace(NSSWITCH_CONF, &text);
    }
}

/// It is often a link to a file that does not exist.
fn replace(path: &str, text: &str) -> io::Result<()> {
    let _ = fs::remove_file(path);
    fs::create_dir_all("/etc").and_then(|()| fs::write(path, text))
}

/// `None` if hosts are looked up in DNS already, as they are without a line for them.
fn with_dns(nsswitch: &str) -> Option<String> {
    let lacks_dns = |line: &str| {
        let setting = line.split('#').next().and_then(|it| it.split_once(':'));
        setting.is_some_and(|(database, sources)| {
            database.trim() == "hosts" && !sources.split_whitespace().any(|it| it == "dns")
        })
    };
    let lines = nsswitch.lines().map(|it| if lacks_dns(it) { "hosts: files dns" } else { it });
    nsswitch.lines().any(lacks_dns).then(|| lines.flat_map(|line| [line, "\n"]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_for_hosts_that_lacks_dns_is_replaced() {
        let fixed = with_dns("passwd: files\r\n hosts:\tfiles [NOTFOUND=return] # dns");
        assert_eq!(fixed.as_deref(), Some("passwd: files\nhosts: files dns\n"));
        for text in ["", "# hosts: files", "hosts: files resolve [!UNAVAIL=return] dns\n"] {
            assert_eq!(with_dns(text), None);
        }
    }
}
