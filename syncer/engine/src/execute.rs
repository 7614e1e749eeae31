//! Carrying decisions out: `fetch` reads from the service, `place` changes the disk, and `send`
//! changes the service. `copies` keeps the local bytes that had to give way.

pub mod copies;
pub mod fetch;
pub mod place;
pub mod send;
