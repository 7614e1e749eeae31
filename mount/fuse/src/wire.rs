//! One end of a conversation between two processes, in lines of JSON.
//!
//! Either side may tell or ask at any time. Messages are taken up in the order in which they were
//! sent, and answers come as they are ready. Sending never blocks.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::{RawValue, to_raw_value};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    net::UnixStream,
    sync::{mpsc, oneshot},
    task::{AbortHandle, JoinSet},
};

#[derive(Serialize, Deserialize)]
enum Line<M> {
    Tell(M),
    Ask(u64, M),
    /// Nobody waits for that answer any more.
    Cancel(u64),
    Answer(u64, Answer),
}

/// An error is its `errno`, if it has one, and its text.
type Answer = Result<Box<RawValue>, (Option<i32>, String)>;

/// What yields the answer to a question.
pub type Work = Pin<Box<dyn Future<Output = io::Result<Box<RawValue>>> + Send>>;

pub fn work<T: Serialize>(
    answer: impl Future<Output = io::Result<T>> + Send + 'static,
) -> Option<Work> {
    Some(Box::pin(async { Ok(to_raw_value(&answer.await?)?) }))
}

/// The other process, which takes messages of type `M`.
pub struct Peer<M> {
    lines: mpsc::UnboundedSender<Line<M>>,
    /// Nothing, once the conversation has ended.
    asked: Mutex<Option<HashMap<u64, oneshot::Sender<Answer>>>>,
    next_id: AtomicU64,
}

/// Nothing is sent or received until this is run. Dropping it hangs up.
pub struct Conversation<M> {
    peer: Arc<Peer<M>>,
    lines: mpsc::UnboundedReceiver<Line<M>>,
}

impl<M> Peer<M> {
    pub fn new() -> (Arc<Self>, Conversation<M>) {
        let (sender, lines) = mpsc::unbounded_channel();
        let asked = Mutex::new(Some(HashMap::new()));
        let peer = Arc::new(Self { lines: sender, asked, next_id: AtomicU64::new(0) });
        (Arc::clone(&peer), Conversation { peer, lines })
    }

    pub fn is_gone(&self) -> bool {
        self.lines.is_closed()
    }

    pub fn tell(&self, message: M) {
        self.send(Line::Tell(message));
    }

    /// Sends the question at once. The answer is nothing if the peer has gone without giving one.
    pub fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        question: M,
    ) -> impl Future<Output = Option<io::Result<T>>> + use<M, T> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (answer, answered) = oneshot::channel();
        self.asked.lock().as_mut().map(|asked| asked.insert(id, answer));
        self.send(Line::Ask(id, question));
        let open = OpenQuestion(Arc::clone(self), id);
        async move {
            let _open = open;
            Some(match answered.await.ok()? {
                Ok(value) => serde_json::from_str(value.get()).map_err(Into::into),
                Err((Some(errno), _)) => Err(io::Error::from_raw_os_error(errno)),
                Err((None, text)) => Err(io::Error::other(text)),
            })
        }
    }

    fn send(&self, line: Line<M>) {
        // Whoever runs the conversation has seen it end.
        self.lines.send(line).ok();
    }

    fn take_asker(&self, id: u64) -> Option<oneshot::Sender<Answer>> {
        self.asked.lock().as_mut()?.remove(&id)
    }
}

struct OpenQuestion<M>(Arc<Peer<M>>, u64);

impl<M> Drop for OpenQuestion<M> {
    fn drop(&mut self) {
        if self.0.take_asker(self.1).is_some() {
            self.0.send(Line::Cancel(self.1));
        }
    }
}

impl<M: Serialize> Conversation<M> {
    /// Returns once all that the peer has sent is taken up, and it has gone. `take` must not block.
    pub async fn run<In: DeserializeOwned>(
        mut self,
        mut stream: UnixStream,
        take: impl FnMut(In) -> Option<Work>,
    ) -> io::Result<()> {
        let (input, output) = stream.split();
        tokio::select! {
            ended = receive(&self.peer, input, take) => ended,
            // A peer that can no longer be written to may have last words.
            Err(error) = transmit(&mut self.lines, output) => Err(error),
        }
    }
}

impl<M> Drop for Conversation<M> {
    fn drop(&mut self) {
        self.lines.close();
        self.peer.asked.lock().take();
    }
}

async fn receive<M, In: DeserializeOwned>(
    peer: &Peer<M>,
    input: impl AsyncRead + Unpin,
    mut take: impl FnMut(In) -> Option<Work>,
) -> io::Result<()> {
    let (mut input, mut text) = (BufReader::new(input), Vec::new());
    let (mut answers, mut working) = (JoinSet::new(), HashMap::<u64, AbortHandle>::new());
    loop {
        tokio::select! {
            Some(done) = answers.join_next() => if let Ok((id, answer)) = done {
                working.remove(&id);
                peer.send(Line::Answer(id, answer));
            },
            read = input.read_until(b'\n', &mut text) => {
                // A process that is killed resets its connections, or stops in the middle of a line.
                if read.is_err() || text.last() != Some(&b'\n') {
                    return Ok(());
                }
                match serde_json::from_slice(&std::mem::take(&mut text))? {
                    Line::Tell(message) => drop(take(message)),
                    Line::Ask(id, question) => {
                        let work = take(question).ok_or(io::ErrorKind::InvalidData)?;
                        let failure = |it: io::Error| (it.raw_os_error(), it.to_string());
                        let answer = async move { (id, work.await.map_err(failure)) };
                        working.insert(id, answers.spawn(answer));
                    }
                    Line::Cancel(id) => working.remove(&id).iter().for_each(AbortHandle::abort),
                    Line::Answer(id, answer) => drop(peer.take_asker(id).map(|it| it.send(answer))),
                }
            }
        }
    }
}

async fn transmit<M: Serialize>(
    lines: &mut mpsc::UnboundedReceiver<Line<M>>,
    output: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut output = BufWriter::new(output);
    while let Some(line) = lines.recv().await {
        let mut text = serde_json::to_vec(&line)?;
        text.push(b'\n');
        if output.write_all(&text).await.is_err()
            || (lines.is_empty() && output.flush().await.is_err())
        {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_question_is_answered_cancelled_or_outlived() {
        let (near, far) = UnixStream::pair().unwrap();
        let (peer, conversation) = Peer::<i32>::new();
        tokio::spawn(conversation.run(near, |(): ()| None));
        let (alive, mut workers) = mpsc::channel::<()>(1);
        let mut alive = Some(alive);
        let server = tokio::spawn(Peer::<()>::new().1.run(far, move |number: i32| {
            let alive = alive.take_if(|_| number == 0);
            work(async move {
                let _alive = alive;
                match number {
                    0 => std::future::pending().await,
                    ..0 => Err(io::Error::from_raw_os_error(-number)),
                    _ => Ok(2 * number),
                }
            })
        }));
        let (cancelled, outlived) = (peer.ask::<i32>(0), peer.ask::<i32>(0));
        assert_eq!(peer.ask::<i32>(21).await.unwrap().unwrap(), 42);
        assert_eq!(peer.ask::<i32>(-28).await.unwrap().unwrap_err().raw_os_error(), Some(28));
        drop(cancelled);
        assert_eq!(workers.recv().await, None);
        server.abort();
        assert!(outlived.await.is_none() && peer.is_gone());
    }
}
