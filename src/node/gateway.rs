//! The node as an actor, for hosts that are made of actors.

use std::fmt;

use actix::dev::ToEnvelope;
use actix::prelude::*;
use serde::de::DeserializeOwned;

use super::{Changed, Handle, NodeEvent};
use crate::changes::Subscription;
use crate::txn::{Job, JobKind};
use crate::typed::{Position, Query, Result, Transaction, Work, Write, Written};

/// The actor behind [`Handle::recipient`]. Each message does what a method of the handle does.
///
/// | Message | Result |
/// |---|---|
/// | [`Query`] | Its rows |
/// | [`Write`] | [`Written`] |
/// | [`Transact`] | The closure's result, and a position |
/// | [`WaitFor`] | Nothing, once the node has come that far |
/// | [`Subscribe`] | Nothing |
///
/// Writes and transactions from one sender run in the order in which they were sent. A query sees those
/// that have been answered.
#[derive(Debug)]
pub struct Gateway(pub(super) Handle);

impl Handle {
    /// Where an actor can send messages of the type `M`; see [`Gateway`] for those that there are.
    ///
    /// ```
    /// # use lycosa::{Handle, Space, Write};
    /// # const SPIDERS: Space<(u64, String)> = Space::new("spiders");
    /// # async fn example(db: Handle) -> Result<(), Box<dyn std::error::Error>> {
    /// let writes: actix::Recipient<Write<(u64, String)>> = db.recipient();
    /// writes.send(Write::insert(SPIDERS, &(1, "Lycosa tarantula".into()))).await??;
    /// # Ok(())
    /// # }
    /// ```
    pub fn recipient<M>(&self) -> Recipient<M>
    where
        M: Message<Result: Send> + Send + 'static,
        Gateway: Handler<M> + Actor<Context: ToEnvelope<Gateway, M>>,
    {
        self.0.gateway.clone().recipient()
    }
}

/// The message for [`Handle::transaction`].
pub struct Transact<R>(Work<R>);

impl<R> Transact<R> {
    /// With the closure to run.
    pub fn new(work: impl FnOnce(&mut Transaction) -> Result<R> + Send + 'static) -> Self {
        Self(Box::new(work))
    }
}

impl<R> fmt::Debug for Transact<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transact").finish_non_exhaustive()
    }
}

/// The message for [`Handle::wait_for`].
#[derive(Debug, Clone, Message)]
#[rtype(result = "Result<()>")]
pub struct WaitFor(pub Position);

/// The message for subscribing an actor.
#[derive(Debug, Message)]
#[rtype(result = "Result<()>")]
#[non_exhaustive]
pub enum Subscribe {
    /// This is like [`Handle::send_changes`].
    Changes(Subscription, Recipient<Changed>),
    /// This is like [`Handle::send_events`].
    Events(Recipient<NodeEvent>),
}

impl<T: 'static> Message for Query<'static, T> {
    type Result = Result<Vec<T>>;
}

impl<T: 'static> Message for Write<T> {
    type Result = Result<Written<T>>;
}

impl<R: 'static> Message for Transact<R> {
    type Result = Result<(R, Position)>;
}

impl Gateway {
    /// No further message is taken until the Store has this one.
    fn submit<R: Send + 'static>(
        &self,
        (kind, work): (JobKind, Work<R>),
        ctx: &mut Context<Self>,
    ) -> ResponseFuture<Result<(R, Position)>> {
        let (handle, (send, outcome)) =
            (self.0.clone(), self.0.prepare(super::handle::job_of(kind, work)));
        ctx.wait(send.into_actor(self).map(|_, _, _| ()));
        Box::pin(async move { handle.await_outcome(outcome).await })
    }
}

impl Actor for Gateway {
    type Context = Context<Self>;
}

impl<T: DeserializeOwned + 'static> Handler<Query<'static, T>> for Gateway {
    type Result = ResponseFuture<Result<Vec<T>>>;

    /// The query gets a task of its own, so that a panic in the host's `Deserialize` fails only this message.
    fn handle(&mut self, query: Query<'static, T>, _: &mut Context<Self>) -> Self::Result {
        let handle = self.0.clone();
        Box::pin(async move { handle.select(query) })
    }
}

impl<T: 'static> Handler<Write<T>> for Gateway {
    type Result = ResponseFuture<Result<Written<T>>>;

    fn handle(&mut self, write: Write<T>, ctx: &mut Context<Self>) -> Self::Result {
        let outcome = self.submit((Job::Statement, write.into_work()), ctx);
        Box::pin(
            async move { outcome.await.map(|(tuple, position)| Written::new(tuple, position)) },
        )
    }
}

impl<R: Send + 'static> Handler<Transact<R>> for Gateway {
    type Result = ResponseFuture<Result<(R, Position)>>;

    fn handle(&mut self, Transact(work): Transact<R>, ctx: &mut Context<Self>) -> Self::Result {
        self.submit((Job::Write, work), ctx)
    }
}

impl Handler<WaitFor> for Gateway {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, WaitFor(position): WaitFor, _: &mut Context<Self>) -> Self::Result {
        let handle = self.0.clone();
        Box::pin(async move { handle.wait_for(&position).await })
    }
}

impl Handler<Subscribe> for Gateway {
    type Result = Result<()>;

    fn handle(&mut self, subscribe: Subscribe, _: &mut Context<Self>) -> Result<()> {
        match subscribe {
            Subscribe::Changes(subscription, actor) => self.0.send_changes(subscription, actor),
            Subscribe::Events(actor) => self.0.send_events(actor),
        }
    }
}
