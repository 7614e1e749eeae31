//! The service: HTTP, the WebSocket and credentials.
//!
//! A [`Client`] makes one try at a [`Call`] and says exactly what came of it. Retrying is the caller's job.

mod archive;
mod authors;
mod client;
mod content_type;
mod credentials;
mod events;
mod export;
pub mod exporter;
mod file_object;
mod limiter;
mod listing;
mod modes;
mod operations;
mod payload;
pub mod providers;
mod read;
mod refusal;
pub mod repository;
mod scanner;
mod socket;
pub mod survey;
mod transport;
mod unescape;
mod write;

pub use archive::ArchiveQuery;
pub use authors::is_branch_name;
pub use client::{Client, ClientConfig, SetupError, ShortFirstTries, Sink};
pub use content_type::is_packed;
pub use credentials::CredentialSource;
pub use export::ExportParser;
pub use file_object::decode;
pub use operations::Operation;
pub use refusal::quote;
pub use relayfile_engine::remote::*;
pub use socket::Socket;
pub use transport::off_runtime;
