//! The latest news of each root, for the progress bar, `--state-file`, systemd and the metrics.
//!
//! News comes alike from an engine in this process and from an owner that took the work over.

pub mod bar;
mod state_file;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use relayfile_state::report::{Bootstrap, Report};
use relayfile_syncer::Mirror;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::sleep};

use crate::log;

/// Often enough for a `--state-file` that must advance once a second.
const PING_EVERY: Duration = Duration::from_millis(400);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pulse {
    pub report: Arc<Report>,
    /// Changes when work advances.
    pub advance: u64,
    /// Trips made through the engine's loop.
    pub beats: u64,
}

/// One pulse for each root.
#[derive(Clone, Default)]
pub struct Board(watch::Sender<Vec<Pulse>>);

/// One root's place on the board.
#[derive(Clone)]
pub struct Slot {
    board: Board,
    index: usize,
}

impl Board {
    /// Starts the readers that this run needs.
    pub fn shown(state_file: Option<PathBuf>) -> Self {
        let board = Self::default();
        if io::stderr().is_terminal() && !log::is_json() {
            tokio::spawn(bar::draw(board.subscribe()));
        }
        if let Some(file) = state_file {
            tokio::spawn(state_file::feed(file, board.subscribe()));
        }
        board
    }

    pub fn slot(&self) -> Slot {
        let mut index = 0;
        self.0.send_modify(|pulses| {
            index = pulses.len();
            pulses.push(Pulse::default());
        });
        Slot { board: self.clone(), index }
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<Pulse>> {
        self.0.subscribe()
    }
}

impl Slot {
    pub fn get(&self) -> Pulse {
        self.board.0.borrow()[self.index].clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Pulse)) {
        self.board.0.send_modify(|pulses| change(&mut pulses[self.index]));
    }

    /// Posts the engine's report at once. The future keeps this slot current while the engine runs.
    pub fn follow(self, mirror: Mirror) -> impl Future<Output = ()> {
        let mut reports = mirror.reports();
        self.post(reports.borrow_and_update().clone());
        async move {
            let reports = async {
                while reports.changed().await.is_ok() {
                    let report = reports.borrow_and_update().clone();
                    self.post(report);
                }
            };
            let pings = async {
                while let Ok(advance) = mirror.ping().await {
                    self.update(|pulse| (pulse.advance, pulse.beats) = (advance, pulse.beats + 1));
                    sleep(PING_EVERY).await;
                }
            };
            tokio::join!(reports, pings);
        }
    }

    fn post(&self, report: Arc<Report>) {
        self.update(|pulse| pulse.report = report);
    }
}

/// A number that changes when any root advances.
pub fn advance(pulses: &[Pulse]) -> u64 {
    pulses.iter().fold(0, |sum, pulse| sum.wrapping_add(pulse.advance))
}

/// The sum of the bootstraps that are under way.
pub fn bootstrap(pulses: &[Pulse]) -> Option<Bootstrap> {
    let add = |a: Option<u64>, b: Option<u64>| Some(a?.saturating_add(b?));
    pulses.iter().filter_map(|pulse| pulse.report.bootstrap.clone()).reduce(|sum, one| Bootstrap {
        files_synced: sum.files_synced.saturating_add(one.files_synced),
        bytes_synced: sum.bytes_synced.saturating_add(one.bytes_synced),
        files_total: add(sum.files_total, one.files_total),
        bytes_total: add(sum.bytes_total, one.bytes_total),
        ..sum
    })
}

pub fn files(bootstrap: &Bootstrap) -> String {
    match bootstrap.files_total {
        // The count never falls, but a peer's deletes lower the total.
        Some(total) => format!("{} of {total} files", bootstrap.files_synced.min(total)),
        None => format!("{} files so far", bootstrap.files_synced),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pulse(bootstrap: Option<(u64, Option<u64>)>) -> Pulse {
        let bootstrap = bootstrap.map(|(files_synced, files_total)| Bootstrap {
            files_synced,
            files_total,
            ..Bootstrap::default()
        });
        Pulse { report: Arc::new(Report { bootstrap, ..Report::default() }), ..Pulse::default() }
    }

    #[test]
    fn a_total_is_claimed_only_when_every_root_has_one() {
        let summed = |pulses: &[Pulse]| bootstrap(pulses).as_ref().map(files);
        let (counted, listing) = (pulse(Some((1, Some(5)))), pulse(Some((2, None))));
        assert_eq!(
            summed(&[counted.clone(), counted.clone(), pulse(None)]).unwrap(),
            "2 of 10 files"
        );
        assert_eq!(summed(&[counted, listing]).unwrap(), "3 files so far");
        assert_eq!(summed(&[pulse(Some((8, Some(7))))]).unwrap(), "7 of 7 files");
        assert_eq!(summed(&[pulse(None)]), None);
    }
}
