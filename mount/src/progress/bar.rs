//! The progress bar of a bootstrap. A process has at most one, on standard error.

use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Pulse, bootstrap, files};

const BAR_TEMPLATE: &str = "{wide_bar} {msg}, {eta} left";
/// Until the service has given a total, there is nothing to draw a bar against.
const LISTING_TEMPLATE: &str = "{spinner} {msg}";

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);
static RETIRED: AtomicBool = AtomicBool::new(false);

/// Runs `print` with the bar, if there is one, out of the way.
pub fn above<T>(print: impl FnOnce() -> T) -> T {
    match BAR.lock().as_ref() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

pub fn erase() {
    if let Some(bar) = BAR.lock().take() {
        bar.finish_and_clear();
    }
}

/// Erases the bar for good, since the terminal is another program's now.
pub fn retire() {
    RETIRED.store(true, Ordering::SeqCst);
    erase();
}

pub(super) async fn draw(mut board: watch::Receiver<Vec<Pulse>>) {
    while board.changed().await.is_ok() {
        let Some(bootstrap) = bootstrap(&board.borrow_and_update()) else {
            erase();
            continue;
        };
        let template =
            if bootstrap.files_total.is_some() { BAR_TEMPLATE } else { LISTING_TEMPLATE };
        let mut shown = BAR.lock();
        if RETIRED.load(Ordering::SeqCst) {
            return;
        }
        let bar = shown.get_or_insert_with(ProgressBar::no_length);
        bar.set_style(ProgressStyle::with_template(template).expect("the templates are constants"));
        bar.update(|state| {
            state.set_len(bootstrap.files_total.unwrap_or(0));
            state.set_pos(bootstrap.files_synced);
        });
        bar.set_message(format!("{}, {}", files(&bootstrap), HumanBytes(bootstrap.bytes_synced)));
    }
}
