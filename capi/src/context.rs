//! The library's identity, and `ucp_context_h`.

use std::ffi::c_char;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ucp::raw;
use ucs::config::Value;

use crate::abi::*;
use crate::code::{Code, invalid};
use crate::config::Config;
use crate::edge::{Fields, Out, Text, answer, entity_name, field, guard, status};
use crate::memory::memory_number;
use crate::pool::{HEADER_SIZE, UserArea};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Context {
    pub raw: Arc<raw::Context>,
    pub user_area: UserArea,
    pub name: String,
    /// Only reported: every context may be shared between threads.
    thread_mode: u32,
}

/// A failed substitution looks like success, so users can ask each process to say who answers.
fn announce() {
    // A process id, not a flag, so that a forked child speaks for itself.
    static ANNOUNCED: AtomicU32 = AtomicU32::new(0);
    let wanted =
        std::env::var("FERRUX_ANNOUNCE").is_ok_and(|text| bool::parse(&text) == Some(true));
    let pid = std::process::id();
    if wanted && ANNOUNCED.swap(pid, Ordering::Relaxed) != pid {
        // One write keeps the lines of several ranks apart.
        let line = format!("ferrux {VERSION}: answering UCX calls in process {pid}\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferrux_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<u32>, minor: Out<u32>, release: Out<u32>) {
    major.write(UCP_API_MAJOR);
    minor.write(UCP_API_MINOR);
    release.write(0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: Fields<ucp_lib_attr_t>) -> Code {
    answer!(
        attr.max_thread_level,
        UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL,
        UCS_THREAD_MODE_MULTI
    );
    Code::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    major: u32,
    minor: u32,
    params: Fields<ucp_params_t>,
    config: Option<&Config>,
    context: Out<Box<Context>>,
) -> Code {
    status(|| {
        announce();
        // Every feature is always on, so the value does not matter.
        params
            .with(UCP_PARAM_FIELD_FEATURES)
            .ok_or_else(|| invalid("ucp_init needs UCP_PARAM_FIELD_FEATURES"))?;
        let mut settings = match config {
            Some(config) => config.settings.clone(),
            None => Config::read(None, None)?.settings,
        };
        if let Some(peers) = field!(params.estimated_num_eps, UCP_PARAM_FIELD_ESTIMATED_NUM_EPS) {
            raw::expect_peers(&mut settings, peers)?;
        }
        let raw = raw::Context::new(settings)?;
        if (major, minor) > (UCP_API_MAJOR, UCP_API_MINOR) {
            ucs::info!("the program was built for UCX {major}.{minor}; Ferrux offers 1.22's calls");
        }
        let user_area = UserArea {
            size: field!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            init: field!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: field!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        };
        let name = field!(params.name, UCP_PARAM_FIELD_NAME)
            // SAFETY: by the contract, the name is a C string.
            .and_then(|name| unsafe { Text::at(name) }.string())
            .unwrap_or_else(|| format!("{:p}", Arc::as_ptr(&raw)));
        let thread_mode = match field!(params.mt_workers_shared, UCP_PARAM_FIELD_MT_WORKERS_SHARED)
        {
            None | Some(0) => UCS_THREAD_MODE_SINGLE,
            Some(_) => UCS_THREAD_MODE_MULTI,
        };
        context.write(Box::new(Context {
            raw,
            user_area,
            name,
            thread_mode,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Option<Box<Context>>) {
    guard(|| drop(context));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, attr: Fields<ucp_context_attr_t>) -> Code {
    status(|| {
        let types = (context.raw.memory_types().iter().map(memory_number))
            .filter(|&number| number != UCS_MEMORY_TYPE_UNKNOWN)
            .fold(0, |types, number| types | 1 << number);
        answer!(attr.request_size, UCP_ATTR_FIELD_REQUEST_SIZE, HEADER_SIZE);
        answer!(
            attr.thread_mode,
            UCP_ATTR_FIELD_THREAD_MODE,
            context.thread_mode
        );
        answer!(attr.memory_types, UCP_ATTR_FIELD_MEMORY_TYPES, types);
        answer!(attr.name, UCP_ATTR_FIELD_NAME, entity_name(&context.name));
        answer!(
            attr.device_counter_size,
            UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE,
            size_of::<u64>()
        );
        Ok(())
    })
}
