//! The face has no output of its own. Its engine logs for it, and the next one tells what happened
//! while there was none.

use std::{fmt, panic, sync::Arc};

use tokio::sync::mpsc;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::{engine::Engine, protocol::ToEngine};

/// Further lines are dropped until an engine has taken these.
const BACKLOG: usize = 64;

struct Forwarder(mpsc::Sender<ToEngine>);

impl<S: Subscriber> Layer<S> for Forwarder {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| text += &format!("{value:?}"));
        self.0.try_send(ToEngine::Log(*event.metadata().level() <= Level::WARN, text)).ok();
    }
}

/// Takes this process's log and panics, for as long as the future is run.
pub fn forward_to(engine: Arc<Engine>) -> impl Future<Output = ()> {
    let (sender, mut lines) = mpsc::channel(BACKLOG);
    let subscriber = tracing_subscriber::registry().with(Forwarder(sender));
    tracing::subscriber::set_global_default(subscriber).ok();
    panic::set_hook(Box::new(|panic| tracing::error!("the FUSE face {panic}; please report this")));
    async move {
        while let Some(line) = lines.recv().await {
            engine.subscribe().wait_for(Option::is_some).await.ok();
            engine.tell(line);
        }
    }
}
