//! The node as an actor, for hosts that are made of actors.

use std::fmt;
use std::sync::Arc;

use actix::dev::ToEnvelope;
use actix::prelude::*;
use futures_util::FutureExt;
use futures_util::future::join;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::handle::{MAX_WRITES_IN_FLIGHT, advise_procedure, job_of, statement};
use super::{Changed, Handle, NodeEvent};
use crate::changes::Subscription;
use crate::txn::Job;
use crate::typed::{Error, ErrorKind, Position, Query, Result, Transaction, Work, Write, Written};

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
/// that have been answered. To keep that order, a follower passes them to the leader one at a time, and lets up to
/// 4,096 wait for their turn.
#[derive(Debug)]
pub struct Gateway {
    handle: Handle,
    /// Every write takes this, since one that the Store has been given may yet be refused and passed on. The lock is
    /// fair, and the futures of the messages are first polled in their order.
    turn: Arc<Mutex<()>>,
    /// Each write that is to run only in its turn holds a clone.
    waiting: Arc<()>,
}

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
    pub(super) fn new(handle: Handle) -> Self {
        Self { handle, turn: Arc::default(), waiting: Arc::default() }
    }

    /// No further message is taken until the Store has this one.
    fn submit<R: Send + 'static>(
        &self,
        job: Job,
        ctx: &mut Context<Self>,
    ) -> ResponseFuture<Result<(R, Position)>> {
        let (handle, (send, outcome)) = (self.handle.clone(), self.handle.prepare(job));
        ctx.wait(send.into_actor(self).map(|_, _, _| ()));
        Box::pin(async move { handle.await_outcome(outcome).await })
    }

    fn is_passing(&self) -> bool {
        Arc::strong_count(&self.waiting) > 1
    }

    fn in_turn<T>(
        &self,
        work: impl Future<Output = Result<T>> + 'static,
    ) -> ResponseFuture<Result<T>> {
        let is_full = Arc::strong_count(&self.waiting) > MAX_WRITES_IN_FLIGHT;
        let (turn, waiting) = (self.turn.clone(), self.waiting.clone());
        Box::pin(async move {
            if is_full {
                let problem = format!(
                    "{MAX_WRITES_IN_FLIGHT} writes wait to be passed to the leader; await their answers"
                );
                return Err(Error::new(ErrorKind::Limit, problem));
            }
            let _held = (turn.lock().await, waiting);
            work.await
        })
    }
}

impl Actor for Gateway {
    type Context = Context<Self>;
}

impl<T: DeserializeOwned + 'static> Handler<Query<'static, T>> for Gateway {
    type Result = ResponseFuture<Result<Vec<T>>>;

    /// The query gets a task of its own, so that a panic in the host's `Deserialize` fails only this message.
    fn handle(&mut self, query: Query<'static, T>, _: &mut Context<Self>) -> Self::Result {
        let handle = self.handle.clone();
        Box::pin(async move { handle.select(query) })
    }
}

impl<T: 'static> Handler<Write<T>> for Gateway {
    type Result = ResponseFuture<Result<Written<T>>>;

    fn handle(&mut self, write: Write<T>, ctx: &mut Context<Self>) -> Self::Result {
        let (handle, request) = (self.handle.clone(), Arc::new(write.request));
        let outcome = if self.is_passing() || handle.would_pass() {
            self.in_turn(async move { handle.execute(request).await })
        } else {
            let (local, turn) = (self.submit(statement(request.clone()), ctx), self.turn.clone());
            let waiting = Arc::downgrade(&self.waiting);
            let local = local.map(move |outcome| {
                let is_refused = outcome.as_ref().is_err_and(Error::has_not_run);
                (outcome, waiting.upgrade().filter(|_| is_refused))
            });
            Box::pin(async move {
                match join(turn.lock(), local).await {
                    (_turn, (_, Some(_waiting))) => handle.execute(request).await,
                    (_, (outcome, None)) => outcome,
                }
            })
        };
        Box::pin(
            async move { outcome.await.map(|(tuple, position)| Written::new(tuple, position)) },
        )
    }
}

impl<R: Send + 'static> Handler<Transact<R>> for Gateway {
    type Result = ResponseFuture<Result<(R, Position)>>;

    fn handle(&mut self, Transact(work): Transact<R>, ctx: &mut Context<Self>) -> Self::Result {
        if self.is_passing() {
            let handle = self.handle.clone();
            return self.in_turn(async move { handle.transaction(work).await });
        }
        let outcome = self.submit(job_of(Job::Write, work), ctx);
        Box::pin(async move { outcome.await.map_err(advise_procedure) })
    }
}

impl Handler<WaitFor> for Gateway {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, WaitFor(position): WaitFor, _: &mut Context<Self>) -> Self::Result {
        let handle = self.handle.clone();
        Box::pin(async move { handle.wait_for(&position).await })
    }
}

impl Handler<Subscribe> for Gateway {
    type Result = Result<()>;

    fn handle(&mut self, subscribe: Subscribe, _: &mut Context<Self>) -> Result<()> {
        match subscribe {
            Subscribe::Changes(subscription, actor) => {
                self.handle.send_changes(subscription, actor)
            }
            Subscribe::Events(actor) => self.handle.send_events(actor),
        }
    }
}
