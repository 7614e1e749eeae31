//! The figures of `state.json` in Prometheus's text format, and the daemon's memory use.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use relayfile_state::report::Report;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    control::AFTER_FAILED_ACCEPT,
    exit::{Fault, Result},
    link::RETRY_EVERY,
    progress::Pulse,
};

// A scraper sends a few short headers, one request at a time. These keep any other client cheap.
const MAX_REQUEST_BYTES: u64 = 16 << 10;
const MAX_SCRAPERS: usize = 8;
const SCRAPE_LIMIT: Duration = Duration::from_secs(5);
const PREDECESSOR_LIMIT: Duration = Duration::from_secs(6);

/// A name, its help and its value. By Prometheus's convention, the names that end in `_total` are counters.
type Metric = (&'static str, &'static str, fn(&Report) -> u64);

const METRICS: [Metric; 19] = [
    ("ready", "Whether the readiness guard passes.", |r| r.is_ready().into()),
    ("offline", "Whether the service is out of reach.", |r| r.states.offline.into()),
    ("files", "Files on the service below the root.", |r| r.tracked_files),
    ("pending_downloads", "Remote changes not yet on disk.", |r| r.pending_downloads),
    ("pending_uploads", "Local changes that the service does not have.", |r| r.pending_writeback),
    ("conflicts", "Conflict copies that await resolve.", |r| r.pending_conflicts),
    ("held_deletes", "Deletes that await resolve.", |r| {
        r.held_deletes.local + r.held_deletes.remote
    }),
    ("denied_paths", "Paths that the service refused.", |r| r.denied_paths),
    ("skipped_paths", "Paths that are left out.", |r| r.skipped_paths_total),
    ("provider_failures", "Stored writes that a provider failed to take.", |r| r.outbox.failed),
    ("last_success_timestamp_seconds", "When the mirror was last known to be current.", |r| {
        r.last_successful_reconcile_at.map_or(0, |time| time.as_second().unsigned_abs())
    }),
    ("calls_total", "Calls to the service.", |r| r.counters.calls),
    ("failed_calls_total", "Calls that failed.", |r| r.counters.failed_calls),
    ("events_total", "Remote events received.", |r| r.counters.events),
    ("downloaded_files_total", "Files downloaded.", |r| r.counters.files_downloaded),
    ("downloaded_bytes_total", "Bytes of content downloaded.", |r| r.counters.bytes_downloaded),
    ("uploaded_files_total", "Files uploaded.", |r| r.counters.files_uploaded),
    ("uploaded_bytes_total", "Bytes of content uploaded.", |r| r.counters.bytes_uploaded),
    ("merges_total", "Edits on both sides that were merged.", |r| r.counters.merges),
];

/// Starts answering `GET /metrics`.
/// A daemon that `replaces` another gives that a moment to exit, and so to free the address.
pub async fn serve(
    address: SocketAddr,
    replaces: bool,
    board: watch::Receiver<Vec<Pulse>>,
) -> Result<()> {
    let failed = |error| {
        Fault::failed(format!(
            "cannot serve metrics on {address}: {error}; choose another --metrics-addr"
        ))
    };
    let began = Instant::now();
    let listener = loop {
        match TcpListener::bind(address).await {
            Err(_) if replaces && began.elapsed() < PREDECESSOR_LIMIT => sleep(RETRY_EVERY).await,
            bound => break bound.map_err(failed)?,
        }
    };
    tracing::info!("serving metrics at http://{}/metrics", listener.local_addr().map_err(failed)?);
    tokio::spawn(accept(listener, board));
    Ok(())
}

async fn accept(listener: TcpListener, board: watch::Receiver<Vec<Pulse>>) {
    let seats = Arc::new(Semaphore::new(MAX_SCRAPERS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(AFTER_FAILED_ACCEPT).await;
            continue;
        };
        let board = board.clone();
        tokio::spawn(async move {
            let answered = timeout(SCRAPE_LIMIT, answer(stream, &board)).await;
            if let Err(error) = answered.unwrap_or_else(|overdue| Err(overdue.into())) {
                tracing::debug!("a scrape failed: {error}");
            }
            drop(seat);
        });
    }
}

async fn answer(mut stream: TcpStream, board: &watch::Receiver<Vec<Pulse>>) -> io::Result<()> {
    let mut head = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
    let request = head.next_line().await?.unwrap_or_default();
    while head.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = if request.split([' ', '?']).take(2).eq(["GET", "/metrics"]) {
        let memory = resident_bytes().await;
        ("200 OK", render(&board.borrow(), memory))
    } else {
        ("404 Not Found", "only GET /metrics is served\n".into())
    };
    let headers = format!(
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}",
        body.len()
    );
    stream
        .write_all(
            format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}").as_bytes(),
        )
        .await
}

fn render(pulses: &[Pulse], resident_bytes: Option<u64>) -> String {
    let build = labels([("version", crate::VERSION), ("commit", crate::COMMIT)]);
    let mut text = family("relayfile_mount_build_info", "The running build.", [(build, 1)]);
    text += &family(
        "process_resident_memory_bytes",
        "Resident memory.",
        resident_bytes.map(|bytes| (String::new(), bytes)),
    );
    // A root that is starting again has no report yet.
    let reports =
        pulses.iter().map(|pulse| &pulse.report).filter(|report| !report.remote_root.is_empty());
    for (name, help, value) in METRICS {
        let samples = reports.clone().map(|r| {
            (labels([("workspace", &r.workspace_id), ("root", &r.remote_root)]), value(r))
        });
        text += &family(&format!("relayfile_mount_{name}"), help, samples);
    }
    text
}

fn family(name: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let samples: String =
        samples.into_iter().map(|(labels, value)| format!("{name}{labels} {value}\n")).collect();
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
}

fn labels(pairs: [(&str, &str); 2]) -> String {
    let quote = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{{{}}}", pairs.map(|(name, value)| format!("{name}=\"{}\"", quote(value))).join(","))
}

pub async fn log_memory(gap: Duration) {
    while let Some(bytes) = resident_bytes().await {
        tracing::info!(resident_kib = bytes >> 10, "mount memory");
        sleep(gap).await;
    }
}

async fn resident_bytes() -> Option<u64> {
    let status = tokio::fs::read_to_string("/proc/self/status").await.ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_cannot_break_out_of_its_label() {
        let report = Report {
            workspace_id: "ws".into(),
            remote_root: "/a\"\n\\".into(),
            pending_writeback: 3,
            ..Report::default()
        };
        let text = render(&[Pulse { report: Arc::new(report), ..Pulse::default() }], None);
        assert!(
            text.contains(r#"relayfile_mount_pending_uploads{workspace="ws",root="/a\"\n\\"} 3"#),
            "{text}"
        );
        assert!(text.contains("# TYPE relayfile_mount_calls_total counter\n"));
    }
}
