//! The core of a Relay, which serves one request to replicate.
//!
//! It reads rows from the xlog files, and never from the Store. So a slow follower costs no memory, and
//! holds nobody up.

mod acks;
mod deferral;
mod join;
mod lag;
mod outflow;
pub mod pace;
mod stream;
mod subscription;
#[cfg(test)]
mod tests;

use std::mem;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::admission;
use crate::durability::checkpoints::{self, Hold};
use crate::machine::{self, Pending, Slot, StateMachine, Wire};
use crate::proto::replication::{Attach, Subscribe};
use crate::proto::status::StatusReport;
use crate::proto::{Error, Holes, InstanceUuid, Kind, MemberSet, ReplicaId, Result, Vclock};
use crate::session::Handover;
use crate::storage::schema::Membership;
use crate::txn::{self, Accuracy, Answer, Attachment, Question};
use join::Joining;
use subscription::Subscription;

/// About this many bytes of frames are gathered for one write to the socket.
const CHUNK_SIZE: usize = 256 << 10;

type Context = machine::Context<Downstream>;

pub enum Input {
    /// A heartbeat is to go out now, which a live follower answers.
    Challenge,
    /// The relay is to end at once, for this reason.
    Dismiss(Error),
    /// The relay is to end once it has sent the last row.
    LogClosed,
    /// These are to go out with a heartbeat.
    Send(Vec<StatusReport>),
}

pub enum Effect {
    /// The ReplicasetManager is to hear of this.
    Report(InstanceUuid, Box<Event>),
    Checkpointer(checkpoints::Input),
    Acknowledged(Box<Vclock>),
    /// From now on, the relay need not be woken for new rows of these origins.
    Defer(MemberSet),
}

pub enum Event {
    /// The follower holds rows of this node that this node lacks.
    Ahead(Box<Vclock>),
    /// This member has been sent all of this node's data.
    Joined,
    Heard(Vec<StatusReport>),
    /// This is a relay's last effect. After a join, the connection may come back with a SUBSCRIBE.
    Ended(Result<Option<Box<Handover>>>),
}

/// What the follower has last acknowledged.
#[derive(Debug, Clone)]
pub struct Progress {
    pub vclock: Vclock,
    pub heard: Instant,
    /// This node has held the oldest row that the follower lacks for this long.
    pub lag: Duration,
}

/// What the ReplicasetManager knew when it admitted the request.
pub struct Admission {
    pub membership: Membership,
    pub holes: Holes,
    /// Rows up to here may differ from the follower's.
    pub accepted: Vclock,
    /// The follower is thought to wait no longer than this for a heartbeat.
    pub period: Duration,
    /// This stays `None` until the follower has been served its first rows.
    pub progress: Slot<Option<Progress>>,
}

/// The request that is being served.
struct ServedRequest {
    attachment: Attachment,
    admission: Admission,
    peer: InstanceUuid,
    /// This is 0 on an anonymous replica.
    own: ReplicaId,
    is_challenged: bool,
    is_log_closed: bool,
    unsent: Vec<StatusReport>,
}

impl ServedRequest {
    fn report(&self, event: Event, cx: &mut Context) {
        cx.emit(Effect::Report(self.peer, event.into()));
    }

    fn hold(&self, vclock: &Vclock) -> Box<Hold> {
        let is_anonymous = self.attachment.request.is_anonymous();
        Box::new(Hold { peer: self.peer, vclock: vclock.clone(), is_anonymous })
    }

    fn await_hold(&self, vclock: &Vclock, cx: &mut Context) -> Pending<()> {
        cx.ask(|token| {
            Effect::Checkpointer(checkpoints::Input::Hold(self.hold(vclock), Some(token)))
        })
    }
}

/// Why a relay ends early.
enum Stop {
    /// This node cannot go on. The follower is told why, after the rows that were gathered for it.
    Refusal(Error),
    /// The connection has failed, maybe in the middle of a frame.
    Broken(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Refusal(error)
    }
}

enum Stage {
    Start,
    Joining(Box<Joining>),
    /// The replica may subscribe on the same connection.
    Joined,
    /// The Store looks whether the follower's position shows a fork.
    Checking(Box<Subscribe>, Pending<Result<Answer>>),
    Subscribed(Box<Subscription>),
    Closing(Instant, Result<()>),
    Ended,
}

pub struct Downstream {
    wire: Wire,
    address: String,
    request: ServedRequest,
    stage: Stage,
}

impl Downstream {
    pub fn new(instance: InstanceUuid, handover: Handover, admission: Admission) -> Self {
        let Handover { wire, address, attachment } = handover;
        let request = ServedRequest {
            peer: attachment.request.instance(),
            own: admission.membership.id_of(instance).unwrap_or(ReplicaId::LOCAL),
            attachment,
            admission,
            is_challenged: false,
            is_log_closed: false,
            unsent: Vec::new(),
        };
        Self { wire, address, request, stage: Stage::Start }
    }

    /// Gives the connection back, for a relay that could not be started.
    pub fn into_handover(self) -> Handover {
        Handover { wire: self.wire, address: self.address, attachment: self.request.attachment }
    }

    /// It is ready with the SUBSCRIBE that follows a join, or with `None` when all has been sent.
    fn serve(&mut self, cx: &mut Context) -> Poll<Result<Option<Attachment>, Stop>> {
        let Self { wire, request, stage, .. } = self;
        loop {
            *stage = match stage {
                Stage::Start => begin(request, wire, cx)?,
                Stage::Joining(joining) => {
                    request.attachment.confirmed = ready!(joining.poll(request, wire, cx))?;
                    Stage::Joined
                }
                Stage::Joined => {
                    let next = ready!(wire.poll_row(join::TIMEOUT, &mut cx.timer)).ok();
                    let Some(row) = next.filter(|row| row.header.kind == Kind::SUBSCRIBE) else {
                        return Poll::Ready(Ok(None));
                    };
                    let (sync, subscribe) = (row.header.sync, Subscribe::decode(&row.body)?);
                    let (earlier, request) =
                        (request.attachment.clone(), Attach::Subscribe(subscribe).into());
                    return Poll::Ready(Ok(Some(Attachment { sync, request, ..earlier })));
                }
                Stage::Checking(subscribe, checked) => {
                    let checked = ready!(checked.poll()).map(drop);
                    Stage::Subscribed(
                        Subscription::begin(subscribe, checked, request, wire, cx).into(),
                    )
                }
                Stage::Subscribed(subscription) => {
                    return subscription.poll(request, wire, cx).map_ok(|()| None);
                }
                Stage::Closing(..) | Stage::Ended => return Poll::Pending,
            }
        }
    }

    fn end(&mut self, outcome: Result<Option<Box<Handover>>>, cx: &mut Context) {
        if !matches!(mem::replace(&mut self.stage, Stage::Ended), Stage::Ended) {
            self.wire = Wire::default();
            // A backup does not come back for more rows, as a replica may.
            if matches!(&*self.request.attachment.request, Attach::Fetch(join) if join.wants_files)
            {
                cx.emit(Effect::Checkpointer(checkpoints::Input::Forget(self.request.peer)));
            }
            cx.tell_store(txn::Input::Acked(self.request.peer, None));
            self.request.report(Event::Ended(outcome), cx);
        }
    }
}

fn begin(request: &ServedRequest, wire: &mut Wire, cx: &mut Context) -> Result<Stage> {
    request.attachment.authorization.check()?;
    Ok(match &*request.attachment.request {
        Attach::Subscribe(subscribe) if request.attachment.is_trusted_member() => {
            let question =
                Question::CheckPeer(request.peer, subscribe.vclock.clone().into(), Accuracy::Exact);
            Stage::Checking(subscribe.clone().into(), cx.ask_store(question))
        }
        Attach::Subscribe(subscribe) => {
            Stage::Subscribed(Subscription::begin(subscribe, Ok(()), request, wire, cx).into())
        }
        Attach::Join(join) | Attach::Fetch(join) | Attach::Register(join, _) => {
            Stage::Joining(Joining::begin(join, request, cx).into())
        }
    })
}

impl StateMachine for Downstream {
    type Input = Input;
    type Effect = Effect;

    fn handle(&mut self, input: Input, cx: &mut Context) {
        match input {
            Input::Challenge => self.request.is_challenged = true,
            Input::Dismiss(reason) => self.end(Err(reason), cx),
            Input::LogClosed => self.request.is_log_closed = true,
            Input::Send(reports) => self.request.unsent = reports,
        }
    }

    fn poll(&mut self, cx: &mut Context) {
        if let Poll::Ready(outcome) = self.serve(cx) {
            let deadline = cx.now() + cx.config().disconnect_timeout();
            match outcome {
                Ok(Some(attachment)) => {
                    let (wire, address) = (mem::take(&mut self.wire), self.address.clone());
                    self.end(Ok(Some(Handover { wire, address, attachment }.into())), cx)
                }
                Ok(None) => self.stage = Stage::Closing(deadline, Ok(())),
                Err(Stop::Refusal(error)) => {
                    admission::encode_refusal(
                        &self.request.attachment,
                        error.clone(),
                        &mut self.wire.output,
                    );
                    self.stage = Stage::Closing(deadline, Err(error));
                }
                Err(Stop::Broken(error)) => self.end(Err(error), cx),
            }
        }
        if let Stage::Closing(deadline, outcome) = &self.stage
            && self.wire.poll_close(*deadline, &mut cx.timer).is_ready()
        {
            self.end(outcome.clone().map(|()| None), cx);
        }
    }

    fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if !matches!(self.stage, Stage::Ended) {
            visit(&mut self.wire);
        }
    }
}
