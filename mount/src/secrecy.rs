//! Keeping the token from other processes, which can read ours through `/proc`.

use std::{env, ffi::CString, os::unix::ffi::OsStrExt, slice};

use crate::args::values::Secret;

/// The variables that hold the token itself.
pub const TOKEN_VARIABLES: [&str; 2] = ["RELAYFILE_TOKEN", "RELAYFILE_MOUNT_TOKEN"];

unsafe extern "C" {
    /// The C library's pointer to the first word of the command line, which the others follow.
    static program_invocation_name: *mut u8;
}

/// Overwrites the token where the kernel shows it: in `cmdline`, which is what `ps` prints, and in
/// `environ`. Call it once the arguments are parsed, and before any other thread starts.
pub fn wipe_token(token: Option<&Secret>) {
    for name in TOKEN_VARIABLES.into_iter().flat_map(CString::new) {
        // SAFETY: `getenv` gives null or a writable string that ends in NUL, and no other thread reads it.
        unsafe {
            let value = libc::getenv(name.as_ptr());
            if !value.is_null() {
                value.write_bytes(b' ', libc::strlen(value));
            }
        }
    }
    let Some(Secret(token)) = token else { return };
    let (mut offset, mut follows_flag) = (0, false);
    for word in env::args_os() {
        let word = word.as_bytes();
        // SAFETY: the kernel lays the words out end to end, each with its NUL, in writable memory.
        let shown =
            unsafe { slice::from_raw_parts_mut(program_invocation_name.add(offset), word.len()) };
        let flag = word.strip_prefix(b"--").or(word.strip_prefix(b"-")).unwrap_or_default();
        let value = flag.strip_prefix(b"token=").or(follows_flag.then_some(word));
        if let Some(value) = value.filter(|it| it.trim_ascii() == token.as_bytes() && shown == word)
        {
            shown[word.len() - value.len()..].fill(b'*');
        }
        (offset, follows_flag) = (offset + word.len() + 1, flag == b"token");
    }
}

/// Closes this process's memory and descriptors to the other processes of its user, such as the
/// command that `run` starts.
pub fn close_memory() {
    if let Err(error) = nix::sys::prctl::set_dumpable(false) {
        tracing::warn!("this user's other processes can read the token from our memory: {error}");
    }
}
