//! The guest as an ordinary Linux, to programs and libraries that inspect it.

use crate::support::*;

#[test]
fn the_machine_is_described_where_libraries_look() {
    let code = "import os
def read(path): return open(path).read().strip()
print(read('/sys/devices/system/cpu/possible'), read('/sys/devices/system/cpu/cpu0/topology/core_id'))
print('cpu cores\\t: 1' in read('/proc/cpuinfo'), os.listdir('/sys/class/net'))
print(read('/proc/self/io').startswith('rchar'), repr(read('/proc/thread-self/children')))
print(os.path.exists('/sys/fs/cgroup/cgroup.procs'), os.access('/sys/fs/cgroup/cgroup.procs', os.W_OK))";
    assert_eq!(output(python(code)), "0 0\nTrue ['lo']\nTrue ''\nTrue False\n");
}

#[test]
fn a_program_may_reserve_more_than_the_guest_has_but_not_an_absurd_amount() {
    let code = "import threading
threading.stack_size(512 << 20)
thread = threading.Thread(target=print, args=['started'])
thread.start(); thread.join()
try: bytes(1 << 40)
except MemoryError: print('refused')";
    assert_eq!(output(python(code)), "started\nrefused\n");
}

#[test]
fn the_usual_locale_data_directory_and_message_queues_are_there() {
    let code = "import ctypes, locale, os
locale.setlocale(locale.LC_ALL, 'en_US.UTF-8')
open('/mnt/data/total.txt', 'w').write(f'{1234567:n}')
queue = ctypes.CDLL(None).mq_open(b'/jobs', os.O_CREAT | os.O_RDWR, 0o600, None)
print(queue > 0, os.listdir('/dev/mqueue'))";
    let run = succeeded(run(python(code).diff()));
    assert_eq!(run.stdout, "True ['jobs']\n");
    let changes = run.changes.unwrap();
    assert_eq!(summary(&changes), ["Added File /mnt/data/total.txt"]);
    assert_eq!(changes.list[0].content.as_deref(), Some(&b"1,234,567"[..]));
}
