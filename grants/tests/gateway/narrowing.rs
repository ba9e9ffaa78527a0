use std::io::Read;
use std::sync::mpsc;
use std::thread;

use oncevm_grants::{Egress, Grant};

use crate::support::*;

#[test]
fn a_withdrawn_grant_loses_its_idle_connections_and_no_new_definition_brings_it_back() {
    let (arrived, has_arrived) = mpsc::channel();
    let (release, is_released) = mpsc::channel::<()>();
    let is_released = std::sync::Mutex::new(is_released);
    let mock = Mock::start(move |_, mut stream| {
        let _ = stream.read(&mut [0]);
        arrived.send(()).unwrap();
        let _ = is_released.lock().unwrap().recv();
    });
    let vm = Vm::with(Grant::egress(Egress::to(["a.test"]).unwrap()), Some(&mock));
    vm.gateway.keep_only(&["it".into(), "others".into()]);
    thread::scope(|scope| {
        scope.spawn(|| vm.connect("a.test:443", "\r\n").unwrap());
        has_arrived.recv().unwrap();
        vm.events();
        vm.gateway.keep_only(&[]);
    });
    drop(release);
    let mut events = vm.events();
    events.sort();
    assert_eq!(events, ["failed: the grant it has been taken away", "withdrawn egress it"]);

    vm.gateway.redefine(&vm.broker, |_, _| true);
    vm.gateway.keep_only(&["it".into(), "others".into()]);
    assert!(vm.connect("a.test:443", "").is_none() && !vm.gateway.look_up(b"a.test"));
    assert_eq!(vm.events(), ["refused egress a.test:443", "refused lookup a.test"]);
    assert_eq!(vm.gateway.egress(), None);
}
