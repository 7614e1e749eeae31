//! What a mirror knows and says about itself: its vocabulary, its index, its public
//! `state.json` and the lock that gives it one owner. Nothing here talks to a service.

pub mod bases;
mod body;
pub mod changes;
mod code;
pub mod coverage;
pub mod directories;
pub mod files;
mod hash;
pub mod identity;
pub mod index;
pub mod journal;
pub mod kept;
pub mod lines;
pub mod meta;
pub mod ownership;
mod path;
pub mod report;
pub mod row;
pub mod store;

pub use body::Body;
pub use code::Code;
pub use hash::{Hash, Hasher};
pub use path::{InvalidPath, MAX_NAME_BYTES, RELAY_DIR, RelPath, RemoteRoot};
