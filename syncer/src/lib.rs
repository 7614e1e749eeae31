//! Keeps a directory and a Relayfile workspace in step.

pub mod config;
pub mod local;
pub mod remote;
pub mod request;
