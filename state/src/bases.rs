//! What can be a merge base: the agreed text of a file, which the [store](crate::store) keeps so
//! that two edits can be merged.

/// Longer text is not kept, and so not merged.
pub const MAX_BASE_BYTES: usize = 1 << 20;

/// Text, by git's test: no NUL.
pub fn is_mergeable(bytes: &[u8]) -> bool {
    bytes.len() <= MAX_BASE_BYTES && memchr::memchr(0, bytes).is_none()
}
