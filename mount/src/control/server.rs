//! The owner's end of the control sockets.

use std::{
    io,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use nix::sys::{
    resource::{Resource, getrlimit},
    stat::fstat,
};
use tokio::{
    io::BufReader,
    net::{UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{interval, sleep, timeout},
};

use super::{
    Call, Frame, Host, MAX_CALL_BYTES, PROTOCOL_VERSION, PULSE_EVERY, Request,
    WATCHERS_PULSE_EVERY,
    address::{self, Address, DirId},
    admission::Peer,
    host::WATCH,
    receive, send,
};
use crate::{log, off_runtime};

/// For those who have yet to be admitted. Each socket has its own, so that strangers on the open one
/// cannot crowd the private one. Further guests queue.
const SEATS_AT_THE_DOOR: usize = 64;
/// For those who are being served. Each holds a descriptor, and syncing keeps the other half.
static SEATS: LazyLock<Semaphore> = LazyLock::new(|| {
    let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
    Semaphore::new(descriptors.min(1 << 20) as usize / 2)
});
/// Accepting fails when descriptors run out, and at once again until some are freed.
pub const AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

pub struct Server {
    host: Arc<Host>,
    doors: Vec<Door>,
    /// Each guest that is being served holds a receiver of this.
    guests: watch::Sender<()>,
    file: Option<Address>,
}

/// One listening socket. Dropping it hangs up on the guests that came through it.
struct Door {
    _open: watch::Sender<()>,
}

impl Server {
    /// Blocks. A socket that cannot be had costs a line in the log and no more: syncing does not need it.
    pub fn listen(host: Arc<Host>) -> Self {
        let mut server =
            Self { host, doors: Vec::new(), guests: watch::Sender::new(()), file: None };
        let folder = server.host.mirror.config().state_folder();
        if let Err(error) = server.listen_in(&folder) {
            tracing::warn!(
                "cannot listen in {}: {error}; try another --state-dir",
                folder.display()
            );
        }
        let backing = fstat(server.host.mirror.root()).map(|dir| (dir.st_dev, dir.st_ino));
        server.doors.extend(server.listen_by_name(backing.map_err(Into::into)));
        server
    }

    /// A mount gives the directory another id, and so its guests look for another name.
    pub async fn listen_over_mount(&mut self) {
        let door = self.listen_by_name(address::dir_id(&self.host.dir).await);
        self.doors.extend(door);
    }

    fn listen_in(&mut self, folder: &Path) -> io::Result<()> {
        let address = Address::in_folder(folder)?;
        // We hold the directory's lock, so a socket here is a dead owner's.
        address.vacate()?;
        self.doors.push(self.accept_at(&address, true)?);
        self.file = Some(address);
        Ok(())
    }

    fn listen_by_name(&self, id: io::Result<DirId>) -> Option<Door> {
        let door =
            id.and_then(|id| self.accept_at(&Address::named_after(&self.host.dir, id), false));
        door.inspect_err(|error| {
            tracing::debug!("other users' commands cannot reach this process: {error}")
        })
        .ok()
    }

    fn accept_at(&self, address: &Address, is_private: bool) -> io::Result<Door> {
        let listener = UnixListener::bind(&address.path)?;
        let (host, guests) = (self.host.clone(), self.guests.clone());
        let (door, open) = watch::channel(());
        let seats = Arc::new(Semaphore::new(SEATS_AT_THE_DOOR));
        spawn_while(open.clone(), async move {
            while let Ok(seat) = seats.clone().acquire_owned().await {
                let Ok((stream, _)) = listener.accept().await else {
                    sleep(AFTER_FAILED_ACCEPT).await;
                    continue;
                };
                let (host, present) = (host.clone(), guests.subscribe());
                spawn_while(open.clone(), async move {
                    if let Err(error) = serve(&host, stream, is_private, seat).await {
                        tracing::debug!("a guest left unanswered: {error}");
                    }
                    drop(present);
                });
            }
        });
        Ok(Door { _open: door })
    }

    /// Waits up to `grace` for the guests to be answered, and hangs up on the rest.
    pub async fn close(self, grace: Duration) {
        if self.guests.receiver_count() > 0 {
            timeout(grace, self.guests.closed()).await.ok();
        }
        drop(self.doors);
        // Gone before the engine stops, so that no guest takes that for the failure of its own request.
        self.guests.closed().await;
        if let Some(file) = self.file
            && let Err(error) = off_runtime(move || file.vacate()).await
        {
            tracing::debug!("cannot remove the control socket: {error}");
        }
    }
}

/// Runs `task` until it ends, or the sender behind `open` is dropped with its [`Door`].
fn spawn_while(mut open: watch::Receiver<()>, task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(async move {
        tokio::select! {
            biased;
            _ = open.changed() => {}
            () = task => {}
        }
    });
}

async fn serve(
    host: &Host,
    stream: UnixStream,
    is_private: bool,
    at_the_door: OwnedSemaphorePermit,
) -> io::Result<()> {
    let peer = Peer::of(&stream, is_private)?;
    let mut stream = BufReader::new(stream);
    let call = decode(&receive(&mut stream, MAX_CALL_BYTES).await?);
    let mut stream = stream.into_inner();
    let request =
        match call.and_then(|call| host.objection(&call, peer).map_or(Ok(call.request), Err)) {
            Ok(request) => request,
            Err(why) => return send(&mut stream, &Frame::Refusal(why)).await,
        };
    // With no seat left, a guest is served at the door, where nobody waits.
    let seat = SEATS.try_acquire();
    if seat.is_ok() {
        drop(at_the_door);
    } else if request.only_watches() {
        send(&mut stream, &Frame::Crowded).await?;
    }
    let wait = if seat.is_ok() { WATCH } else { Duration::ZERO };
    attend(host, request, peer, wait, &mut stream).await
}

fn decode(line: &[u8]) -> Result<Call, String> {
    let call =
        serde_json::from_slice::<Call>(line).ok().filter(|call| call.version == PROTOCOL_VERSION);
    call.ok_or_else(|| {
        format!(
            "it is version {}, and cannot read this request; restart it, or use its binary",
            crate::VERSION
        )
    })
}

/// Works on `request`, showing the guest the log and the progress meanwhile. A guest that leaves cancels it.
async fn attend(
    host: &Host,
    request: Request,
    peer: Peer,
    wait: Duration,
    stream: &mut UnixStream,
) -> io::Result<()> {
    // Anybody may ask for this one, so it carries nothing else.
    if matches!(request, Request::Tenure) {
        return send(stream, &Frame::Answer(host.answer(request).await.map_err(io::Error::other)?))
            .await;
    }
    // One who only watches has set no work going, and so is shown no log.
    let is_watching = matches!(request, Request::Changes { .. } | Request::Find(..));
    let mut lines = log::subscribe();
    let mut pulses =
        interval(if request.only_watches() { WATCHERS_PULSE_EVERY } else { PULSE_EVERY });
    let mut work = std::pin::pin!(host.answer_to(request, peer.viewer(), wait));
    let answer = loop {
        let frame = tokio::select! {
            answer = &mut work => break answer.map_err(io::Error::other)?,
            Ok(line) = lines.recv(), if !is_watching => Frame::Log(line),
            _ = pulses.tick() => Frame::Pulse(host.slot.get()),
        };
        send(stream, &frame).await?;
    };
    while !is_watching && let Ok(line) = lines.try_recv() {
        send(stream, &Frame::Log(line)).await?;
    }
    send(stream, &Frame::Pulse(host.slot.get())).await?;
    send(stream, &Frame::Answer(answer)).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_of_this_version_is_understood() {
        let call = |version| {
            format!(r#"{{"version":{version},"dir":"/m","dirId":[1,2],"request":"verify"}}"#)
        };
        assert!(decode(call(PROTOCOL_VERSION).as_bytes()).is_ok());
        for line in [call(PROTOCOL_VERSION + 1), "{".into()] {
            assert!(decode(line.as_bytes()).unwrap_err().contains("restart it"), "{line}");
        }
    }
}
