//! The service: HTTP, the WebSocket and credentials.

mod call;
mod failure;

pub use call::*;
pub use failure::{Failure, FailureKind};
