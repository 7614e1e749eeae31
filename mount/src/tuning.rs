//! What each of our processes changes about its limits and its C library.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Call it before any other thread starts.
pub fn apply() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_name_services();
    #[cfg(target_env = "gnu")]
    return_large_buffers();
    raise_descriptor_limit();
}

/// A FUSE mount holds a descriptor for each file that any of its users has open.
fn raise_descriptor_limit() {
    let limit = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(limit).and_then(|(_, hard)| setrlimit(limit, hard, hard)) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

/// Once a large buffer has been freed, glibc takes later ones from each thread's heap, which keeps
/// them. Reading lazy files of 1 MiB then triples our memory. Setting the thresholds stops them rising.
#[cfg(target_env = "gnu")]
fn return_large_buffers() {
    // Above a batch of uploads, which would be slower in fresh pages.
    const LARGE_BYTES: libc::c_int = 1 << 20;
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, LARGE_BYTES), (libc::M_TRIM_THRESHOLD, 2 * LARGE_BYTES)]
    {
        // SAFETY: it takes two integers, and no other thread has started yet.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// By itself glibc returns only the end of a heap, so a daemon would stay as large as its bulkiest work.
#[cfg(target_env = "gnu")]
pub async fn return_free_pages() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        // SAFETY: it takes an integer, and locks each heap that it looks at.
        crate::off_runtime(|| unsafe { libc::malloc_trim(0) }).await;
    }
}

/// A static glibc would still load the plug-ins that `nsswitch.conf` names, which were built for
/// the machine's own glibc and can crash in ours. Files and DNS are built in.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both strings are static and end in NUL, and no other thread has started yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
