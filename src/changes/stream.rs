//! The consumer's end of a change stream.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, future, vec};

use futures_util::Stream;
use futures_util::stream::FusedStream;
use tokio::sync::mpsc;

use super::ChangeEvent;
use crate::typed::{Error, ErrorKind, Result};

/// Roughly the bytes of events that are handed over at a time. One such chunk can wait for the consumer.
pub const CHUNK_SIZE: usize = 256 << 10;

/// What one change may add to a chunk beside its tuples.
pub const EVENT_SIZE: usize = size_of::<ChangeEvent>() + 4 * size_of::<super::Change>();

/// The producer's end. An error is the last thing sent.
pub type Chunks = mpsc::Sender<Result<Vec<ChangeEvent>>>;

/// A stream of [`ChangeEvent`]s, with no hole and no repeat. Dropping it ends the subscription.
///
/// It never just ends: its last item is an error, such as
/// [`PositionGone`](crate::ErrorKind::PositionGone) or [`Stopped`](crate::ErrorKind::Stopped).
#[must_use]
pub struct Changes {
    chunks: mpsc::Receiver<Result<Vec<ChangeEvent>>>,
    current: vec::IntoIter<ChangeEvent>,
    failure: Option<Error>,
    why_stopped: Box<dyn Fn() -> Error + Send + Sync>,
}

impl Changes {
    pub(crate) fn channel(
        why_stopped: impl Fn() -> Error + Send + Sync + 'static,
    ) -> (Chunks, Self) {
        let (sender, chunks) = mpsc::channel(1);
        (
            sender,
            Self {
                chunks,
                current: Default::default(),
                failure: None,
                why_stopped: Box::new(why_stopped),
            },
        )
    }

    /// Waits for the next event. After an error, it gives that error again. If the wait is cancelled,
    /// no event is lost.
    pub async fn recv(&mut self) -> Result<ChangeEvent> {
        future::poll_fn(|task| self.poll_recv(task)).await
    }

    /// Whether the next event is at hand. If not, it is a good moment to save the position.
    pub fn has_next(&self) -> bool {
        self.current.len() > 0
    }

    fn poll_recv(&mut self, task: &mut Context) -> Poll<Result<ChangeEvent>> {
        loop {
            if let Some(next) =
                self.current.next().map(Ok).or_else(|| self.failure.clone().map(Err))
            {
                return Poll::Ready(next);
            }
            match ready!(self.chunks.poll_recv(task)).unwrap_or_else(|| Err(Error::stopped())) {
                Ok(events) => self.current = events.into_iter(),
                Err(failure) if failure.kind() == ErrorKind::Stopped => {
                    self.failure = Some((self.why_stopped)())
                }
                Err(failure) => self.failure = Some(failure),
            }
        }
    }
}

impl Stream for Changes {
    type Item = Result<ChangeEvent>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Self::Item>> {
        if self.is_terminated() { Poll::Ready(None) } else { self.poll_recv(task).map(Some) }
    }
}

impl FusedStream for Changes {
    fn is_terminated(&self) -> bool {
        self.failure.is_some()
    }
}

impl fmt::Debug for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Changes").finish_non_exhaustive()
    }
}
