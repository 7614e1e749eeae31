//! What happens when: the worklist, queues, waits and retries of paths, the calls in flight, and
//! the goals, cycles and commits that wait for them.

pub mod agenda;
pub mod calls;
pub mod checkpoint;
pub mod goals;
pub mod periodic;
pub mod readiness;
pub mod retries;
