//! What the Store is sent. Whatever needs no answer is sent as a bare [`Input`].

use std::sync::atomic::{AtomicU64, Ordering};

use actix::prelude::*;
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};

use super::{Store, Waiting};
use crate::actors::session::{Responder, Session};
use crate::actors::{Core, ask};
use crate::proto::replication::Join;
use crate::proto::{ForkPoint, InstanceUuid, Result, Timestamp, Vclock};
use crate::replication::links::Failure;
use crate::storage::files::WalPosition;
use crate::storage::{Database, ReadView};
use crate::txn::{Accuracy, Answer, Arrivals, Claim, Health, Input, Job, Purpose, Question};
use crate::txn::{SessionId, SpaceSize, StoreStatus, SubscriptionId, Value};
use crate::typed::{self, Position};

pub type OnAnswer = Box<dyn FnOnce(Result<Answer>) + Send>;
pub type Outcome = oneshot::Receiver<typed::Result<(Value, Position)>>;
type Progress = Result<Option<Timestamp>, Failure>;

impl Message for Input {
    type Result = ();
}

impl Handler<Input> for Store {
    type Result = ();

    fn handle(&mut self, input: Input, _: &mut Context<Self>) {
        if matches!(input, Input::Thaw(Some(_))) {
            self.core.shipped.reset();
        }
        self.step(input);
    }
}

/// A session has started at this address, or with `None` has ended.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Connection(pub SessionId, pub Option<Addr<Session>>);

impl Handler<Connection> for Store {
    type Result = ();

    fn handle(&mut self, Connection(id, address): Connection, _: &mut Context<Self>) {
        match address {
            Some(address) => self.sessions.insert(id, address),
            None => self.sessions.remove(&id),
        };
    }
}

/// The closure runs on the Store's thread, at the moment of the answer.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Ask(Question, OnAnswer);

impl Ask {
    pub fn for_responder(question: Question, responder: Responder) -> Self {
        Self(question, Box::new(|answer| responder.returns(answer.as_ref().map(|_| None))))
    }
}

impl Handler<Ask> for Store {
    type Result = ();

    fn handle(&mut self, Ask(question, on_answer): Ask, _: &mut Context<Self>) {
        let token = self.token_for(Waiting::Question(on_answer));
        self.step(Input::Ask(token, question));
    }
}

impl Core {
    pub async fn ask_store<T: Send + 'static>(
        &self,
        question: Question,
        take: impl FnOnce(Answer) -> T + Send + 'static,
    ) -> Result<T> {
        ask(|reply| {
            self.store.do_send(Ask(question, Box::new(|answer| _ = reply.send(answer.map(take)))))
        })
        .await
    }

    pub async fn take_view(&self, purpose: Purpose) -> Result<ReadView> {
        let Answer::View(view) =
            self.ask_store(Question::TakeView(purpose), |answer| answer).await?
        else {
            unreachable!("this question gets a view")
        };
        Ok(*view)
    }

    /// Stops all writes for a rejoin, and gives the data as that leaves it.
    pub async fn suspend_store(&self) -> Result<Box<Database>> {
        let Answer::Database(database) = self.ask_store(Question::Suspend, |answer| answer).await?
        else {
            unreachable!("this question gets the data")
        };
        Ok(database)
    }

    /// Gives a joining node an id. Returns the end of the log at the moment when that has committed.
    pub async fn register(&self, join: &Join) -> Result<WalPosition> {
        let position = self.position.clone();
        self.ask_store(Question::Register(join.clone().into()), move |_| position.borrow().clone())
            .await
    }

    pub fn claim(&self, claim: Claim) {
        self.store.do_send(Input::Claim(claim));
    }
}

/// A transaction of the host or of the Sharder. `credit` bounds how many are under way.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Transact {
    pub job: Job,
    pub reply: oneshot::Sender<typed::Result<(Value, Position)>>,
    pub credit: OwnedSemaphorePermit,
}

impl Handler<Transact> for Store {
    type Result = ();

    fn handle(&mut self, Transact { job, reply, credit }: Transact, _: &mut Context<Self>) {
        let token = self.token_for(Waiting::Job { reply, _credit: credit });
        self.step(Input::Transact(token, job));
    }
}

/// A peer's rows. `credit` is given back when they are written, which bounds the bytes that a link has in flight.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Apply {
    pub rows: Arrivals,
    pub feed: Feed,
    pub credit: OwnedSemaphorePermit,
}

impl Handler<Apply> for Store {
    type Result = ();

    fn handle(&mut self, Apply { rows, feed, credit }: Apply, _: &mut Context<Self>) {
        let token = self.token_for(Waiting::Rows { feed, _credit: credit });
        self.step(Input::Apply(token, rows));
    }
}

/// How the batches of one subscription have fared: the timestamp of the last row written, or the first failure.
#[derive(Clone)]
pub struct Feed {
    pub subscription: SubscriptionId,
    progress: watch::Sender<Progress>,
}

impl Feed {
    pub fn new() -> (Self, watch::Receiver<Progress>) {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (sender, receiver) = watch::channel(Ok(None));
        let subscription = SubscriptionId(NEXT.fetch_add(1, Ordering::Relaxed));
        (Self { subscription, progress: sender }, receiver)
    }

    pub(super) fn report(&self, progress: Progress) {
        if self.progress.borrow().is_ok() {
            _ = self.progress.send_replace(progress);
        }
    }
}

/// This is [`Claim::PeerHolds`] with an answer. It fails if this node has given the peer's LSNs to other rows.
#[derive(Message)]
#[rtype(result = "Result<(), ForkPoint>")]
pub struct PeerHolds {
    pub peer: InstanceUuid,
    pub vclock: Vclock,
    pub accuracy: Accuracy,
}

impl Handler<PeerHolds> for Store {
    type Result = Result<(), ForkPoint>;

    fn handle(
        &mut self,
        PeerHolds { peer, vclock, accuracy }: PeerHolds,
        _: &mut Context<Self>,
    ) -> Self::Result {
        self.step(Input::Claim(Claim::PeerHolds(peer, vclock.clone().into(), accuracy)));
        self.logic.check_peer(peer, &vclock, self.core.shipped.get())
    }
}

#[derive(Message)]
#[rtype(result = "Health")]
pub struct HealthCheck;

impl Handler<HealthCheck> for Store {
    type Result = MessageResult<HealthCheck>;

    fn handle(&mut self, _: HealthCheck, _: &mut Context<Self>) -> Self::Result {
        self.step(Input::HealthCheck);
        MessageResult(self.logic.health())
    }
}

/// The answer is `None` while the node loads, since it has no users yet.
#[derive(Message)]
#[rtype(result = "Option<bool>")]
pub struct GuestHasRights;

impl Handler<GuestHasRights> for Store {
    type Result = Option<bool>;

    fn handle(&mut self, _: GuestHasRights, _: &mut Context<Self>) -> Option<bool> {
        self.logic.guest_has_rights()
    }
}

/// Asks for what the HTTP routes show. The status is `None` while the node loads.
#[derive(Message)]
#[rtype(result = "(Option<StoreStatus>, Vec<SpaceSize>)")]
pub struct DescribeSpaces;

impl Handler<DescribeSpaces> for Store {
    type Result = MessageResult<DescribeSpaces>;

    fn handle(&mut self, _: DescribeSpaces, _: &mut Context<Self>) -> Self::Result {
        MessageResult((self.logic.status(), self.logic.space_sizes()))
    }
}
