//! What one tenant can learn of another's snapshot.

use crate::support::*;

#[test]
#[ignore = "boots Python for each tenant"]
fn two_tenants_have_different_hash_seeds_and_addresses() {
    let [(first, as_first), (second, as_second)] = ["first", "second"].map(tenant);
    // The store may have them from an earlier day, and a renewal would change the seed.
    let config = format!("executor.renew_snapshots_after_ms = 315_360_000_000\n{first}\n{second}");
    let server = Server::start_exactly(&mut oncevm(), &config);
    // This is refused as soon as the image is ready, and makes no tenant's snapshot.
    let mut probe = python("");
    probe["packages"] = ["none"].into_iter().collect();
    wait_until(|| server.post(&[&as_first], &probe).status == 400);

    let ask = |token: &str| {
        let answer = server.post(&[token], &python("print(hash('a'), id(object()) >> 20)"));
        assert_eq!((answer.status, &answer.json()["status"]), (200, &"ok".into()), "{answer:?}");
        let printed = answer.json()["stdout"].as_str().unwrap().to_owned();
        let (hash, address) = printed.split_once(' ').unwrap();
        (hash.to_owned(), address.to_owned())
    };
    let (ours, theirs) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| ask(&as_second));
        (ask(&as_first), theirs.join().unwrap())
    });
    assert!(ours.0 != theirs.0 && ours.1 != theirs.1, "{ours:?} {theirs:?}");
    assert_eq!(ask(&as_first).0, ours.0);
}
