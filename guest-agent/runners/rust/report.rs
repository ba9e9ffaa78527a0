//! Linked into every program. It copies the panic that ends one to the error report.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::{fs, panic, ptr, thread};

const REPORT: &str = "/run/oncevm/job/error";
const PANIC_EXIT_CODE: c_int = 101;
const MAX_MESSAGE_CHARS: usize = 16_000;

/// The main thread's latest panic, which the program may yet catch.
static LATEST: Mutex<Option<String>> = Mutex::new(None);

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

#[used]
#[unsafe(link_section = ".init_array")]
static INSTALL: extern "C" fn() = install;

extern "C" fn install() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if thread::current().name() == Some("main")
            && let Ok(mut latest) = LATEST.lock()
        {
            *latest = Some(describe(info));
        }
        print(info);
    }));
    // SAFETY: the handler lives as long as the process, and ignores its argument.
    unsafe { on_exit(write_report, ptr::null_mut()) };
}

fn describe(info: &panic::PanicHookInfo) -> String {
    let message = info.payload_as_str().unwrap_or("Box<dyn Any>");
    let message: String = message.chars().take(MAX_MESSAGE_CHARS).collect();
    let place = info.location().map(ToString::to_string).unwrap_or_default();
    let traceback = quote(&format!("thread 'main' panicked at {place}:\n{message}\n"));
    format!(r#"{{"type":"panic","message":{},"traceback":{traceback}}}"#, quote(&message))
}

fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' | ..' ' => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

extern "C" fn write_report(code: c_int, _: *mut c_void) {
    if code == PANIC_EXIT_CODE
        && let Ok(Some(report)) = LATEST.try_lock().as_deref()
    {
        // Without the copy, the panic is still on standard error.
        let _ = fs::write(REPORT, report);
    }
}
