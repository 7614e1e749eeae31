//! The guest's end of the control sockets. A guest writes nothing in the mirror or its state folder.

use std::{io, path::PathBuf};

use relayfile_state::Code;
use serde::de::DeserializeOwned;
use tokio::{io::BufReader, net::UnixStream, time::sleep};

use super::{
    Call, Expectation, Frame, MAX_FRAME_BYTES, PROTOCOL_VERSION, Request, SILENCE_LIMIT,
    WATCHERS_PULSE_EVERY,
    address::{self, Address, DirId},
    admission::Peer,
    receive, send,
};
use crate::{
    exit::{Fault, Result},
    log, off_runtime,
    progress::Slot,
    settings::stored,
};

pub struct Guest {
    pub dir: PathBuf,
    pub expects: Option<Expectation>,
    /// Receives the owner's progress.
    pub slot: Slot,
}

pub enum Handover<T> {
    Answered(T),
    /// Nobody is listening: the owner is starting, has gone, or is out of this user's reach.
    Unheard(io::Error),
    /// The owner went away without an answer.
    Dropped,
}

impl Guest {
    pub async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<Handover<T>> {
        let conversation = match self.connect().await {
            Ok((stream, dir_id)) => self.converse(stream, dir_id, request).await,
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
            Err(error) => return Ok(Handover::Unheard(error)),
        };
        let dir = self.dir.display();
        match conversation {
            Ok(Ok(answer)) => Ok(Handover::Answered(answer)),
            Ok(Err(why)) => {
                Err(Fault::failed(format!("the process that owns {dir} refused: {why}")).because(Code::Owned))
            }
            Err(error) => match error.kind() {
                io::ErrorKind::TimedOut => Err(Fault::unfinished(format!(
                    "the process that owns {dir} has been silent for {SILENCE_LIMIT:?}; resume or restart it"
                )).because(Code::Unresponsive)),
                io::ErrorKind::InvalidData => Err(Fault::failed(format!(
                    "cannot understand the process that owns {dir}: {error}; restart it"
                )).because(Code::Owned)),
                _ => Ok(Handover::Dropped),
            },
        }
    }

    async fn connect(&self) -> io::Result<(UnixStream, DirId)> {
        let dir_id = address::dir_id(&self.dir).await?;
        let mut of_unknown_user = None;
        if let Ok(stream) = UnixStream::connect(Address::named_after(&self.dir, dir_id).path).await
        {
            match Peer::of(&stream, false)? {
                peer if peer.is_trusted() => return Ok((stream, dir_id)),
                peer => of_unknown_user = peer.user.is_none().then_some(stream),
            }
        }
        let stream =
            self.connect_privately().await.or_else(|error| of_unknown_user.ok_or(error))?;
        Ok((stream, dir_id))
    }

    async fn connect_privately(&self) -> io::Result<UnixStream> {
        let dir = self.dir.clone();
        let address =
            off_runtime(move || Address::in_folder(&stored::identity(&dir)?.state_folder)).await?;
        UnixStream::connect(&address.path).await
    }

    /// The answer, or the reason for a refusal.
    async fn converse<T: DeserializeOwned>(
        &self,
        stream: UnixStream,
        dir_id: DirId,
        request: Request,
    ) -> io::Result<Result<T, String>> {
        let call = Call {
            version: PROTOCOL_VERSION,
            dir: self.dir.clone(),
            dir_id,
            expects: self.expects.clone(),
            request,
        };
        let (mut stream, mut is_crowded) = (BufReader::new(stream), false);
        send(&mut stream, &call).await?;
        loop {
            match serde_json::from_slice(&receive(&mut stream, MAX_FRAME_BYTES).await?)? {
                Frame::Log(line) => log::relay(&line),
                Frame::Pulse(news) => self.slot.update(|pulse| *pulse = news),
                Frame::Crowded => is_crowded = true,
                Frame::Answer(answer) => {
                    if is_crowded {
                        drop(stream);
                        sleep(WATCHERS_PULSE_EVERY).await;
                    }
                    return Ok(Ok(serde_json::from_value(answer)?));
                }
                Frame::Refusal(why) => return Ok(Err(why)),
            }
        }
    }
}
