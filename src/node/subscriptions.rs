//! Telling the host of changes and events: as streams, or as messages to its actors.

use std::pin::pin;
use std::time::Duration;

use actix::{Message, Recipient};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;

use super::handle::MAX_SUBSCRIPTIONS;
use super::{Handle, NodeEvent, Status, supervisor_died};
use crate::actors::streamer::{Forward, OpenStream};
use crate::changes::{ChangeEvent, Changes, Content, Reader, Start, Subscription};
use crate::proto::status::NodeState;
use crate::typed::{Error, ErrorKind, Result};

/// At most this many messages are in a subscriber's mailbox.
const MAX_UNHANDLED: usize = 256;
/// An actor that has stopped gives up its subscription within this time, even if there is nothing to tell it.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(1);

/// An item of a change stream, for an actor. An error is the last.
#[derive(Debug, Clone, Message)]
#[rtype(result = "()")]
pub struct Changed(pub Result<ChangeEvent>);

/// Subscribing.
impl Handle {
    /// Starts a change stream.
    ///
    /// A slow consumer holds nothing up, and its memory does not grow with its lag. It gets its changes
    /// [from the log](crate::Change) instead, and fails with [`PositionGone`](ErrorKind::PositionGone) once a
    /// checkpoint has removed those files, or at once on a node without a log.
    ///
    /// ```
    /// # use lycosa::{ChangeEvent, Handle, Position, Space, Subscription};
    /// # const SPIDERS: Space<(u64, String)> = Space::new("spiders");
    /// # async fn example(db: Handle, mut saved: Option<Position>) -> lycosa::Result<()> {
    /// let start = saved.clone().map_or_else(Subscription::with_content, Subscription::after);
    /// let mut changes = db.changes(start.space(SPIDERS))?;
    /// loop {
    ///     let event = changes.recv().await?;
    ///     if let ChangeEvent::Commit(commit) = &event {
    ///         commit.changes.iter().for_each(|change| println!("{change}"));
    ///     }
    ///     saved = event.position().cloned();
    /// }
    /// # }
    /// ```
    pub fn changes(&self, Subscription { start, spaces }: Subscription) -> Result<Changes> {
        let breaks = self.0.history.borrow().breaks;
        let view = self.view()?;
        spaces.iter().try_for_each(|name| view.0.space(name).map(drop))?;
        let mut position = view.position();
        if let Start::After(asked) = &start {
            asked.check_belongs_to(position.replicaset)?;
            let events = self.0.events.borrow();
            // An orphan may be fetching its own rows back.
            if let Some(own) = events
                .membership
                .id_of(self.0.instance)
                .filter(|_| events.state.status != NodeState::Orphan)
            {
                asked.check_not_ahead_of(own, &self.0.position.borrow().vclock)?;
            }
            position.vclock = asked.vclock.clone();
        }
        let mut reader = Reader::new(
            position,
            spaces,
            (view.0.shapes.clone(), view.0.vclock.clone()),
            view.0.selection(),
        )?;
        reader.needs_fixups = matches!(start, Start::After(_));
        let content = matches!(start, Start::Content).then(|| Content::new(&view.0, &reader));
        let handle = self.clone();
        let (out, changes) = Changes::channel(move || handle.stopped());
        self.0.streamer.do_send(OpenStream {
            reader,
            content,
            out,
            seat: self.take_seat()?,
            breaks,
        });
        Ok(changes)
    }

    /// This is like [`changes`](Self::changes), to an actor, until that stops. It has at most 256 of them in its
    /// mailbox.
    pub fn send_changes(
        &self,
        subscription: Subscription,
        actor: Recipient<Changed>,
    ) -> Result<()> {
        let (changes, handle) = (self.changes(subscription)?, self.clone());
        self.forward(changes.map(Changed), actor, move || Changed(Err(handle.stopped())), None);
        Ok(())
    }

    /// The node's [`Status`] as events: first all that holds now, then each change, and last that it has
    /// stopped. A consumer that is slow misses states that have passed meanwhile, but never the newest.
    pub fn events(&self) -> impl Stream<Item = NodeEvent> + Send + Unpin + use<> {
        let sources = (self.0.state.clone(), self.0.events.clone(), self.0.links.clone());
        let turns = stream::unfold(Some((self.clone(), sources, None::<Status>)), |turn| async {
            let (handle, (mut state, mut events, mut links), old) = turn?;
            if old.is_some() {
                tokio::select! {
                    _ = state.changed() => {}
                    Ok(()) = events.changed() => {}
                    Ok(()) = links.changed() => {}
                }
            }
            let (status, is_orphaned) = (handle.status(), state.has_changed().is_err());
            if is_orphaned || status.role == super::Role::Stopped {
                return Some((vec![handle.last_event()], None));
            }
            Some((
                status.events_since(old.as_ref()),
                Some((handle, (state, events, links), Some(status))),
            ))
        });
        Box::pin(turns.flat_map(stream::iter))
    }

    /// This is like [`events`](Self::events), to an actor, until that stops.
    pub fn send_events(&self, actor: Recipient<NodeEvent>) -> Result<()> {
        let handle = self.clone();
        self.forward(self.events(), actor, move || handle.last_event(), Some(self.take_seat()?));
        Ok(())
    }

    fn last_event(&self) -> NodeEvent {
        NodeEvent::Stopped(
            self.0.state.borrow().ending().cloned().unwrap_or_else(|| Err(supervisor_died())),
        )
    }

    fn take_seat(&self) -> Result<OwnedSemaphorePermit> {
        self.0.seats.clone().try_acquire_owned().map_err(|_| {
            Error::new(ErrorKind::Limit, format!("this node has {MAX_SUBSCRIPTIONS} subscriptions; share one among several consumers"))
        })
    }

    fn forward<M: Message<Result = ()> + Last + Send + 'static>(
        &self,
        messages: impl Stream<Item = M> + Send + 'static,
        actor: Recipient<M>,
        farewell: impl FnOnce() -> M + Send + 'static,
        seat: Option<OwnedSemaphorePermit>,
    ) {
        let mut subscriber = Subscriber { actor, farewell: Some(Box::new(farewell)), _seat: seat };
        let forward = async move {
            let mut batches = pin!(messages.ready_chunks(MAX_UNHANDLED));
            while subscriber.actor.connected() {
                let Ok(batch) = tokio::time::timeout(LIVENESS_INTERVAL, batches.next()).await
                else {
                    continue;
                };
                let Some(mut batch) = batch else { return };
                let Some(last) = batch.pop() else { continue };
                subscriber.farewell.take_if(|_| last.is_last());
                // Waiting for the last of a batch alone spares the others a hop each.
                batch.into_iter().for_each(|message| subscriber.actor.do_send(message));
                if last.is_last() {
                    return subscriber.actor.do_send(last);
                }
                if subscriber.actor.send(last).await.is_err() {
                    return;
                }
            }
        };
        self.0.streamer.do_send(Forward(forward.boxed()));
    }
}

trait Last {
    fn is_last(&self) -> bool;
}

impl Last for Changed {
    fn is_last(&self) -> bool {
        self.0.is_err()
    }
}

impl Last for NodeEvent {
    fn is_last(&self) -> bool {
        matches!(self, Self::Stopped(_))
    }
}

/// Is told that the node has stopped, even if that ends the task that serves it.
struct Subscriber<M: Message<Result = ()> + Send> {
    actor: Recipient<M>,
    farewell: Option<Box<dyn FnOnce() -> M + Send>>,
    _seat: Option<OwnedSemaphorePermit>,
}

impl<M: Message<Result = ()> + Send> Drop for Subscriber<M> {
    fn drop(&mut self) {
        if let Some(farewell) = self.farewell.take() {
            self.actor.do_send(farewell());
        }
    }
}
