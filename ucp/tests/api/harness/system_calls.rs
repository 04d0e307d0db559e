//! Records a thread's system calls. The kernel stops each until another thread has noted it.

// Installs a seccomp filter.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::{io, mem, thread};

/// The numbers of the calls that `work` makes. The filter stays, so use it only [`alone`](super::alone).
pub fn system_calls(work: impl FnOnce()) -> Vec<i64> {
    let (listener, calls) = (Arc::new(AtomicI32::new(-1)), Arc::new(Mutex::new(vec![])));
    let shared = (listener.clone(), calls.clone());
    thread::spawn(move || {
        super::until(|| shared.0.load(SeqCst) >= 0);
        supervise(shared.0.load(SeqCst), &shared.1);
    });
    listener.store(install_filter(), SeqCst);
    work();
    let calls = calls.try_lock().expect("no call is under way");
    // Copying them may allocate, which would add to them.
    let mut copy = [0; 4096];
    let count = calls.len();
    copy[..count].copy_from_slice(&calls);
    drop(calls);
    copy[..count].to_vec()
}

fn install_filter() -> i32 {
    let mut notify = libc::sock_filter {
        code: (libc::BPF_RET | libc::BPF_K) as u16,
        jt: 0,
        jf: 0,
        k: libc::SECCOMP_RET_USER_NOTIF,
    };
    let program = libc::sock_fprog {
        len: 1,
        filter: &mut notify,
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: the program outlives the call.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert!(listener >= 0, "seccomp: {}", io::Error::last_os_error());
    listener as i32
}

fn supervise(listener: i32, calls: &Mutex<Vec<i64>>) {
    loop {
        // SAFETY: both structures are plain numbers, of the sizes that the requests name.
        unsafe {
            let mut call: libc::seccomp_notif = mem::zeroed();
            if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) != 0 {
                thread::yield_now();
                continue;
            }
            calls.lock().unwrap().push(call.data.nr.into());
            let mut answer: libc::seccomp_notif_resp = mem::zeroed();
            (answer.id, answer.flags) = (call.id, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
            libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer);
        }
    }
}
