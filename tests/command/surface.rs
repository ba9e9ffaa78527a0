//! `oncevm surface`, and the page that must keep up with it.

use serde_json::Value;

use crate::support::call;

fn names(section: &str) -> Vec<String> {
    let all = call(&["surface", "--json"]).json();
    let found = all["sections"].as_array().unwrap().iter().find(|it| it["name"] == section);
    let name = |entry: &Value| entry["name"].as_str().unwrap().to_owned();
    found.unwrap()["entries"].as_array().unwrap().iter().map(name).collect()
}

#[test]
fn it_lists_registers_messages_and_at_most_20_system_calls() {
    let text = call(&["surface"]).stdout;
    for (section, name) in [
        ("msrs", "EFER"),
        ("mmio_registers", "QueueNotify"),
        ("virtio_block", "VIRTIO_BLK_T_IN"),
        ("virtio_vsock", "VIRTIO_VSOCK_OP_RW"),
        ("agent_replies", "Exit"),
        ("system_calls", "ioctl"),
    ] {
        assert!(names(section).contains(&name.into()) && text.contains(name), "{name}");
    }
    assert!(names("system_calls").len() <= 20);
}

#[test]
fn the_audit_page_names_each_exit_and_message() {
    let page = include_str!("../../docs/audit.md");
    for name in ["kvm_exits", "agent_replies", "agent_channels"].into_iter().flat_map(names) {
        assert!(page.contains(&format!("`{name}`")), "docs/audit.md lacks {name}");
    }
}
