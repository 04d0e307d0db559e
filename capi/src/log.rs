//! `ucs_log_dispatch`, through which programs such as UCXX write to UCX's log.
//!
//! It takes `(file, line, function, level, component, format, ...)`. Stable Rust cannot define a
//! variadic function, so a few instructions do what `va_start` would.

use std::arch::naked_asm;
use std::ffi::{c_char, c_int};

use ucs::log::{self, Level};

use crate::abi::*;
use crate::edge::{Text, guard};

/// Longer messages are cut.
const MAX_MESSAGE: usize = 4096;

unsafe extern "C" {
    /// On both architectures, a `va_list` argument is the address of the structure.
    fn vsnprintf(into: *mut u8, room: usize, format: *const c_char, arguments: Opaque) -> c_int;
}

/// The six named arguments fill the integer registers. The save area thus starts 48 bytes below
/// the vector registers, and those bytes, which nothing reads, hold the `va_list` itself.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    naked_asm!(
        "sub rsp, 184",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movaps [rsp + 48 + 16 * \\n], xmm\\n",
        ".endr",
        "mov dword ptr [rsp], 48",     // gp_offset
        "mov dword ptr [rsp + 4], 48", // fp_offset
        "lea rax, [rsp + 192]",
        "mov [rsp + 8], rax",  // overflow_arg_area
        "mov [rsp + 16], rsp", // reg_save_area
        "mov r8, rsp",
        "call {write}",
        "add rsp, 184",
        "ret",
        write = sym write,
    )
}

/// The frame holds its record, the `va_list`, the vector registers, and x6 and x7.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    naked_asm!(
        "stp x29, x30, [sp, #-192]!",
        "mov x29, sp",
        "stp q0, q1, [sp, #48]",
        "stp q2, q3, [sp, #80]",
        "stp q4, q5, [sp, #112]",
        "stp q6, q7, [sp, #144]",
        "stp x6, x7, [sp, #176]",
        "add x9, sp, #192",
        "stp x9, x9, [sp, #16]", // __stack, __gr_top
        "add x9, sp, #176",
        "str x9, [sp, #32]", // __vr_top
        "mov w9, #-16",
        "mov w10, #-128",
        "stp w9, w10, [sp, #40]", // __gr_offs, __vr_offs
        "add x4, sp, #16",
        "bl {write}",
        "ldp x29, x30, [sp], #192",
        "ret",
        write = sym write,
    )
}

/// Gets the named arguments, with the `va_list` in place of the component. Callers have already
/// compared the level with their component's.
unsafe extern "C" fn write(
    file: Text,
    line: u32,
    _function: Text,
    level: u32,
    arguments: Opaque,
    format: *const c_char,
) {
    guard(|| {
        let mut message = [0; MAX_MESSAGE];
        // SAFETY: by the contract, the arguments fit the format.
        let len = unsafe { vsnprintf(message.as_mut_ptr(), MAX_MESSAGE, format, arguments) };
        let len = usize::try_from(len).unwrap_or(0).min(MAX_MESSAGE - 1);
        let message = String::from_utf8_lossy(&message[..len]);
        let level = match level {
            UCS_LOG_LEVEL_FATAL => Level::Fatal,
            UCS_LOG_LEVEL_ERROR => Level::Error,
            UCS_LOG_LEVEL_WARN => Level::Warn,
            UCS_LOG_LEVEL_DIAG => Level::Diag,
            UCS_LOG_LEVEL_INFO | UCS_LOG_LEVEL_PRINT => Level::Info,
            UCS_LOG_LEVEL_DEBUG => Level::Debug,
            _ => Level::Trace,
        };
        let path = file.string().unwrap_or_default();
        let file = path.rsplit('/').next().unwrap_or_default();
        log::write(level, format_args!("{file}:{line} {message}"));
    });
}
