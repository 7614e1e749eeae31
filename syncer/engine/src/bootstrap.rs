//! The bootstrap's two decisions, free of I/O: how to list a tree, and how to fetch what is missing.

mod exports;
mod walker;

pub use exports::{ExportLimits, choose_exports};
pub use walker::{Reach, SpanId, Walker};
