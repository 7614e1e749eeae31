//! The service as the engine sees it: calls, their replies and failures, and what a token allows.

mod call;
mod failure;
mod grants;

pub use call::*;
pub use failure::{BREAKS_SCHEMA, Failure, FailureKind};
pub use grants::Grants;

/// A file of this name holds the access rules for its directory and all below it.
pub const ACL_NAME: &str = ".relayfile.acl";
