//! The service: HTTP, the WebSocket and credentials.
//!
//! A [`Client`] makes one try at a [`Call`] and says exactly what came of it. Retrying is the caller's job.

mod archive;
mod call;
mod client;
mod content_type;
mod credentials;
mod events;
mod export;
mod failure;
mod file_object;
mod grants;
mod limiter;
mod listing;
mod operations;
mod payload;
mod read;
mod refusal;
mod scanner;
mod socket;
mod transport;
mod unescape;
mod write;

pub(crate) use archive::ArchiveQuery;
pub use call::*;
pub use client::{Client, ClientConfig, SetupError, ShortFirstTries, Sink};
pub(crate) use content_type::is_packed;
pub use credentials::CredentialSource;
pub use export::ExportParser;
pub use failure::{Failure, FailureKind};
pub(crate) use file_object::decode;
pub use grants::Grants;
pub(crate) use operations::Operation;
pub(crate) use refusal::quote;
pub use socket::Socket;
pub(crate) use transport::off_runtime;
