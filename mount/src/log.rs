//! Turns `tracing` events into lines on standard error, and shares them with waiting guests.
//!
//! Launchers match a mount's text log: the message follows upstream's timestamp with nothing between.

use std::{
    collections::BTreeMap,
    env,
    fmt::{self, Write as _},
    fs,
    io::{self, IsTerminal, Write},
    process,
    sync::{LazyLock, OnceLock},
};

use jiff::{Timestamp, tz::TimeZone};
use parking_lot::Mutex;
use relayfile_state::Code;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::broadcast;
use tracing::{Event, Metadata, Subscriber, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::{
    args::{Invocation, LogFormat},
    output::escape,
    progress,
};

/// Lines kept for a guest that reads slowly; past that, it misses some and the owner never waits.
const SHARED_LINES: usize = 256;

static PRINTER: OnceLock<Printer> = OnceLock::new();
/// By process, the last line that has been relayed.
static NEWEST: Mutex<BTreeMap<u32, u64>> = Mutex::new(BTreeMap::new());
static SHARED: LazyLock<broadcast::Sender<Line>> =
    LazyLock::new(|| broadcast::Sender::new(SHARED_LINES));

/// Asked for the system's zone, jiff first lists the whole zone database, which would delay every start.
static LOCAL_ZONE: LazyLock<TimeZone> = LazyLock::new(|| match env::var_os("TZ") {
    Some(_) => TimeZone::system(),
    None => fs::read("/etc/localtime")
        .ok()
        .and_then(|zone| TimeZone::tzif("Local", &zone).ok())
        .unwrap_or(TimeZone::UTC),
});

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Line {
    level: Level,
    message: String,
    fields: Vec<(String, Value)>,
    /// The process that logged it, and its place among that one's lines.
    serial: (u32, u64),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy)]
struct Printer {
    style: Style,
    level: tracing::Level,
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// For a command: no time.
    Plain,
    /// For a mount that a person watches.
    Timed,
    /// For a mount that a launcher may watch.
    Scraped,
    Json,
}

pub fn install(invocation: &Invocation) {
    let is_command = invocation.command.is_some();
    let style = match invocation.flags.watch.log_format {
        LogFormat::Json => Style::Json,
        LogFormat::Text if is_command => Style::Plain,
        LogFormat::Text if io::stderr().is_terminal() => Style::Timed,
        LogFormat::Text => Style::Scraped,
    };
    let usual = if is_command { tracing::Level::WARN } else { tracing::Level::INFO };
    let printer = Printer { style, level: invocation.flags.watch.log_level.unwrap_or(usual) };
    if PRINTER.set(printer).is_ok() {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(printer)).ok();
    }
}

pub fn is_json() -> bool {
    PRINTER.get().is_some_and(|printer| printer.style == Style::Json)
}

/// The lines that this process logs from now on.
pub fn subscribe() -> broadcast::Receiver<Line> {
    SHARED.subscribe()
}

/// Shows a line of an owner's, once, however many of its roots this process is waiting on.
pub fn relay(line: &Line) {
    let (process, serial) = line.serial;
    let mut newest = NEWEST.lock();
    if let Some(printer) = PRINTER.get().filter(|_| newest.get(&process) < Some(&serial)) {
        newest.insert(process, serial);
        printer.print(line);
    }
}

/// For an owner that writes to our standard error itself.
pub fn never_relay(process: u32) {
    NEWEST.lock().insert(process, u64::MAX);
}

/// Writes a sentence that scripts look for, bare in the text formats.
pub fn announce(code: Code, message: &str) {
    if is_json() { tracing::error!(%code, "{message}") } else { write(message.to_owned()) }
}

fn write(text: String) {
    // With standard error gone there is nobody left to tell, and syncing must go on.
    progress::bar::above(|| io::stderr().write_all((text + "\n").as_bytes()).ok());
}

impl Printer {
    fn print(&self, line: &Line) {
        if line.level <= self.level.into() {
            write(self.style.format(line));
        }
    }
}

impl<S: Subscriber> Layer<S> for Printer {
    /// Libraries are left out: what they log about a request can include its token.
    fn enabled(&self, event: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *event.level() <= self.level && event.target().starts_with("relayfile")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        static LOGGED: Mutex<u64> = Mutex::new(0);
        let mut line = Line { level: (*event.metadata().level()).into(), ..Line::default() };
        event.record(&mut line);
        self.print(&line);
        let mut logged = LOGGED.lock();
        *logged += 1;
        line.serial = (process::id(), *logged);
        // An error only means that no guest is listening.
        SHARED.send(line).ok();
    }
}

impl Style {
    fn format(self, line: &Line) -> String {
        match (self, line.level) {
            (Self::Json, _) => line.json(),
            (Self::Plain, Level::Error) => format!("error: {}", line.text()),
            (Self::Plain, Level::Warn) => format!("warning: {}", line.text()),
            (Self::Plain, _) => line.text(),
            // One launcher restarts the mount on finding these digits anywhere, even in a count or a name.
            (Self::Scraped, Level::Info | Level::Debug) => {
                timed(line.text().replace("401", "4_01"))
            }
            (Self::Scraped | Self::Timed, _) => timed(line.text()),
        }
    }
}

/// In upstream's format, and like it in local time.
fn timed(text: String) -> String {
    let now = Timestamp::now().to_zoned_datetime(LOCAL_ZONE.clone());
    format!("{} {text}", now.strftime("%Y/%m/%d %H:%M:%S"))
}

impl Line {
    fn text(&self) -> String {
        let mut text = self.message.clone();
        // A code is for programs, which read JSON.
        for (name, value) in self.fields.iter().filter(|(name, _)| name != "code") {
            match value {
                Value::String(word) if !word.is_empty() && !word.contains([' ', '"']) => {
                    write!(text, " {name}={word}")
                }
                value => write!(text, " {name}={value}"),
            }
            .expect("a string accepts any text");
        }
        escape(&text)
    }

    fn json(&self) -> String {
        let mut object: Map<_, _> = self.fields.iter().cloned().collect();
        if self.level == Level::Error {
            object.entry("code").or_insert(serde_json::json!(Code::Failed));
        }
        object.insert("time".into(), format!("{:.3}", Timestamp::now()).into());
        object.insert("level".into(), serde_json::json!(self.level));
        object.insert("message".into(), self.message.as_str().into());
        Value::Object(object).to_string()
    }

    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        match value.into() {
            Value::String(message) if field.name() == "message" => self.message = message,
            value => self.fields.push((field.name().into(), value)),
        }
    }
}

impl tracing::field::Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }
}

impl From<tracing::Level> for Level {
    fn from(level: tracing::Level) -> Self {
        match level {
            tracing::Level::ERROR => Self::Error,
            tracing::Level::WARN => Self::Warn,
            tracing::Level::INFO => Self::Info,
            _ => Self::Debug,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(level: Level, message: &str) -> Line {
        let fields = vec![("files".into(), 1401.into()), ("path".into(), "a b".into())];
        Line { level, message: message.into(), fields, ..Line::default() }
    }

    #[test]
    fn a_mounts_line_is_upstreams_timestamp_then_the_message_on_one_line() {
        let text =
            Style::Scraped.format(&line(Level::Warn, "mount sync cycle failed: 401\nforged"));
        let (time, rest) = text.split_at(19);
        assert!(jiff::civil::DateTime::strptime("%Y/%m/%d %H:%M:%S", time).is_ok(), "{text}");
        assert_eq!(rest, r#" mount sync cycle failed: 401\nforged files=1401 path="a b""#);
    }

    #[test]
    fn a_healthy_line_never_looks_like_a_refused_token() {
        assert!(
            !Style::Scraped.format(&line(Level::Info, "port 40140, 401401 bytes")).contains("401")
        );
    }

    #[test]
    fn json_keeps_fields_typed_and_exact() {
        let object: Value =
            serde_json::from_str(&Style::Json.format(&line(Level::Info, "a\nb"))).unwrap();
        assert_eq!(
            (&object["level"], &object["message"], &object["files"]),
            (&"info".into(), &"a\nb".into(), &1401.into())
        );
    }
}
