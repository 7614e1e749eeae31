//! Keeps a directory and a Relayfile workspace in step.

pub mod config;
pub mod local;
pub mod receipts;
pub mod remote;
pub mod request;
pub mod seal;
pub mod upstream;
