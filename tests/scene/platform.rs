//! Starts the binary as on a platform that lacks something. A seccomp filter refuses the calls, with
//! the errors that the real platforms give.
//!
//! `RELAYFILE_TEST_WITHOUT=leases,exchange` does so for every test.

use std::io;
use std::mem::offset_of;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{c_long, seccomp_data, sock_filter, sock_fprog};
use nix::errno::Errno;

enum Lack {
    /// A system call; which argument has which value, if that matters; and the error.
    Call(c_long, Option<(usize, u32)>, Errno),
    Capability(libc::c_ulong),
}

fn lack(name: &str) -> Lack {
    let rename = |flag| Lack::Call(libc::SYS_renameat2, Some((4, flag)), Errno::EINVAL);
    let lease = |error| Lack::Call(libc::SYS_fcntl, Some((1, libc::F_SETLEASE as u32)), error);
    let missing = |call| Lack::Call(call, None, Errno::ENOSYS);
    match name {
        "exchange" => rename(libc::RENAME_EXCHANGE),
        "no-replace" => rename(libc::RENAME_NOREPLACE),
        "links" => Lack::Call(libc::SYS_linkat, None, Errno::EPERM),
        "leases" => lease(Errno::EINVAL),
        // NFSv4 calls every file busy.
        "delegations" => lease(Errno::EAGAIN),
        "inotify" => missing(libc::SYS_inotify_init1),
        "openat2" => missing(libc::SYS_openat2),
        "syncfs" => missing(libc::SYS_syncfs),
        "cap-chown" => Lack::Capability(0),
        "cap-dac-override" => Lack::Capability(1),
        "cap-fowner" => Lack::Capability(3),
        "cap-setuid" => Lack::Capability(7),
        "cap-sys-ptrace" => Lack::Capability(19),
        "cap-sys-admin" => Lack::Capability(21),
        "cap-lease" => Lack::Capability(28),
        _ => panic!("no platform lacks {name:?}"),
    }
}

/// What every test is to do without. `gvisor` only says that the run is under it.
pub fn lacks_of_the_run() -> String {
    std::env::var("RELAYFILE_TEST_WITHOUT").unwrap_or_default()
}

/// `names` are separated by commas. Only root can give up a capability.
pub fn deprive(command: &mut Command, names: &str) {
    let (mut filter, mut capabilities) = (Vec::new(), Vec::new());
    for name in names.split(',').filter(|name| !["", "gvisor"].contains(name)) {
        match lack(name) {
            Lack::Call(call, argument, error) => filter.extend(refusal(call, argument, error)),
            Lack::Capability(number) => capabilities.push(number),
        }
    }
    if filter.is_empty() && capabilities.is_empty() {
        return;
    }
    filter.push(verdict(libc::SECCOMP_RET_ALLOW));
    let is_root = super::is_root();
    let enter = move || -> io::Result<()> {
        let program = sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
        // SAFETY: the calls take integers, and a program that outlives them.
        unsafe {
            for capability in &capabilities {
                Errno::result(libc::prctl(libc::PR_CAPBSET_DROP, *capability, 0, 0, 0))?;
            }
            if !is_root {
                Errno::result(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))?;
            }
            Errno::result(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program))?;
        }
        Ok(())
    };
    // SAFETY: `enter` only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(enter) };
}

/// Falls through to the next rule unless every comparison holds.
fn refusal(call: c_long, argument: Option<(usize, u32)>, error: Errno) -> Vec<sock_filter> {
    let argument =
        argument.map(|(index, value)| (offset_of!(seccomp_data, args) + 8 * index, value));
    let mut steps = vec![verdict(libc::SECCOMP_RET_ERRNO | error as u32)];
    for (offset, value) in argument.into_iter().chain([(offset_of!(seccomp_data, nr), call as u32)])
    {
        let load = step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32);
        let compare = step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value);
        steps.splice(..0, [load, sock_filter { jf: steps.len() as u8, ..compare }]);
    }
    steps
}

fn verdict(action: u32) -> sock_filter {
    step(libc::BPF_RET | libc::BPF_K, action)
}

fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}
