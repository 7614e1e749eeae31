//! Telling a request that hangs from an upload that is still on its way.
//!
//! Buffers take megabytes of a body at once. The kernel shows its own draining. Those further on
//! show nothing, so they get as long as the upload's pace so far says that they need.

use std::{collections::BTreeMap, fs, time::Duration};

use tokio::time::Instant;

/// What proxies and the receiver's kernel may hold, and the least that fills their buffers.
const UNSEEN_BYTES: u64 = 1 << 20;
const BUFFERED_BYTES: u64 = 256 << 10;
/// A body or a queue below this crosses even a poor link within a second.
const NOTABLE_BYTES: u64 = 16 << 10;

/// Bytes that the peer has not acknowledged, by the socket's inode.
type Queues = BTreeMap<u64, u64>;

pub struct StallDetector {
    began: Instant,
    moved_at: Instant,
    size: u64,
    queues: Queues,
}

impl StallDetector {
    /// `size` is the body's.
    pub fn new(size: u64) -> Self {
        let began = Instant::now();
        Self { began, moved_at: began, size, queues: Queues::new() }
    }

    pub fn note_movement(&mut self) {
        self.moved_at = Instant::now();
    }

    /// The HTTP library hides which socket is whose, so any upload that advances vouches for this
    /// one. They share a link, on which this one may well be waiting for the other.
    pub async fn look_at_sockets(&mut self) {
        if self.size < NOTABLE_BYTES {
            return;
        }
        let queues = super::off_runtime(send_queues).await;
        if self.queues.iter().any(|(socket, before)| queues.get(socket) != Some(before)) {
            self.note_movement();
        }
        self.queues = queues;
    }

    /// For how long nothing can have been on its way. `handed` bytes have gone to the socket.
    pub fn silence(&self, handed: u64) -> Duration {
        let share = UNSEEN_BYTES as f64 / handed.max(BUFFERED_BYTES) as f64;
        self.moved_at.elapsed().saturating_sub((self.moved_at - self.began).mul_f64(share))
    }
}

/// This process's notable ones. A kernel that does not show them gives none.
fn send_queues() -> Queues {
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].map(fs::read_to_string);
    let queues: Queues =
        tables.iter().flatten().flat_map(|table| table.lines()).filter_map(queue_of).collect();
    if queues.is_empty() {
        return queues;
    }
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let ours = descriptors.filter_map(|descriptor| {
        let target = fs::read_link(descriptor.path()).ok()?;
        let socket = target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?;
        Some((socket, *queues.get(&socket)?))
    });
    ours.collect()
}

fn queue_of(line: &str) -> Option<(u64, u64)> {
    let mut columns = line.split_whitespace();
    let bytes = u64::from_str_radix(columns.nth(4)?.split(':').next()?, 16).ok()?;
    (bytes >= NOTABLE_BYTES).then_some((columns.nth(4)?.parse().ok()?, bytes))
}
