//! The event WebSocket. Its handshake is an ordinary request, so it shares proxies, certificates,
//! credentials and pauses with all the others.

use std::{fmt::Display, sync::Arc, time::Duration};

use futures_util::{SinkExt, StreamExt};
use relayfile_state::RemoteRoot;
use reqwest::{
    Method, StatusCode, Upgraded,
    header::{
        CONNECTION, HeaderValue, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION,
        UPGRADE,
    },
};
use tokio::time::{sleep, timeout};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        handshake::{client::generate_key, derive_accept_key},
        protocol::{Role, WebSocketConfig},
    },
};

use relayfile_engine::remote::ACL_NAME;

use super::{
    Change, Event, Failure, FailureKind, events,
    operations::Listeners,
    refusal,
    transport::{Caller, Line, Request, check_values},
};

const ROUTE: &str = "fs/ws";
/// The service inlines up to 1 MiB, which escaping can grow sixfold.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// The service never pings. This often, a connection that has fallen silent is replaced within 5 s.
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// How long a ping may go unanswered while the service answers no new connection either.
const PONG_LIMIT: Duration = Duration::from_secs(20);

pub struct Socket {
    stream: WebSocketStream<Upgraded>,
    provider: Option<String>,
    listeners: Listeners,
    line: Line,
    _witness: Arc<()>,
}

impl Socket {
    pub(super) async fn open(
        caller: &Caller<'_, ()>,
        root: &RemoteRoot,
        cursor: Option<&str>,
    ) -> Result<Self, Failure> {
        let (filter, key) = (filter(root), generate_key());
        // Access rules above the root govern it too. A token for part of the workspace may not ask for them.
        let grants = caller.transport.credentials.grants();
        let reads_all = !grants.scopes().is_empty() && grants.may_read("/");
        let dirs = filter
            .iter()
            .filter(|_| reads_all)
            .flat_map(|it| it.rmatch_indices('/').skip(1).map(|(end, _)| &it[..end]));
        let outer_rules: Vec<_> = dirs.map(|dir| format!("{dir}/{ACL_NAME}")).collect();
        let mut request = Request::new(Method::GET, ROUTE)
            .query("path", filter.as_deref())
            .query("cursor", cursor)
            .query("from", cursor.is_none().then_some("now"));
        for file in &outer_rules {
            request = request.query("path", file.as_str());
        }
        request.token_in_query = true;
        let headers = [
            (CONNECTION, "Upgrade"),
            (UPGRADE, "websocket"),
            (SEC_WEBSOCKET_VERSION, "13"),
            (SEC_WEBSOCKET_KEY, &key),
        ];
        request.headers.extend(
            headers.map(|(name, text)| (name, HeaderValue::from_str(text).expect("it is ASCII"))),
        );
        let (response, line) = caller.send(&request).await.map(|it| (it.response, it.line))?;
        let accepted = response.headers().get(SEC_WEBSOCKET_ACCEPT);
        if response.status() != StatusCode::SWITCHING_PROTOCOLS
            || accepted.is_none_or(|accepted| *accepted != derive_accept_key(key.as_bytes()))
        {
            return Err(refusal::malformed(ROUTE, "is not a WebSocket handshake"));
        }
        let connection =
            response.upgrade().await.map_err(|error| closed(refusal::root_cause(error)))?;
        let limit = Some(MAX_MESSAGE_BYTES);
        let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
        Ok(Self {
            stream: WebSocketStream::from_raw_socket(connection, Role::Client, Some(config)).await,
            provider: caller.transport.config.provider.clone(),
            _witness: line.stand_witness(),
            line,
            listeners: caller.transport.listeners.clone(),
        })
    }

    /// The next event; an error means that the socket is closed. Dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Event, Failure> {
        loop {
            let received = match timeout(PING_INTERVAL, self.stream.next()).await {
                Ok(received) => received,
                Err(_) => self.ping().await?,
            };
            let message = received.ok_or_else(|| closed("the service hung up"))?.map_err(closed)?;
            self.line.note_answer();
            let json = match message {
                Message::Text(_) | Message::Binary(_) => message.into_data(),
                Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => continue,
                Message::Close(Some(frame)) => {
                    return Err(closed(format!("the service sent code {}", frame.code)));
                }
                Message::Close(None) => return Err(closed("the service ended it")),
            };
            check_values(ROUTE, &json)?;
            let event = events::receive(&json, self.provider.as_deref(), &self.listeners);
            // Greetings and pongs have no place in the feed.
            if !(event.id.is_empty() && matches!(event.change, Change::Other)) {
                return Ok(event);
            }
        }
    }

    /// Returns whatever comes next, since anything shows that the peer is there.
    async fn ping(&mut self) -> Result<Option<Result<Message, Error>>, Failure> {
        let exchange = async {
            self.stream.send(Message::Ping(Default::default())).await.map_err(closed)?;
            Ok(self.stream.next().await)
        };
        tokio::select! {
            biased;
            received = exchange => return received,
            () = self.line.outrun() => {}
            () = sleep(PONG_LIMIT) => self.line.lose_witness(),
        }
        Err(Failure {
            kind: FailureKind::Deadline,
            ..closed("the service stopped answering pings")
        })
    }
}

fn closed(cause: impl Display) -> Failure {
    Failure::new(FailureKind::Unreachable, format!("the event socket closed: {cause}"))
}

/// A pattern for at least everything below `root`. Patterns have no escapes, so a name that would
/// not match itself becomes a wildcard.
fn filter(root: &RemoteRoot) -> Option<String> {
    let names = root.as_str().split('/').map(|name| if name == "**" { "*" } else { name });
    (root.as_str() != "/").then(|| names.chain(["**"]).collect::<Vec<_>>().join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_covers_the_root_whatever_its_name() {
        let filter = |root| filter(&RemoteRoot::new(root).unwrap());
        assert_eq!(filter("/"), None);
        assert_eq!(filter("/docs/a*b").as_deref(), Some("/docs/a*b/**"));
        assert_eq!(filter("/docs/**/x").as_deref(), Some("/docs/*/x/**"));
    }
}
