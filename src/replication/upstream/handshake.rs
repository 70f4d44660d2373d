//! One connection of a link, from the greeting to the answer to SUBSCRIBE.

use std::mem;
use std::task::{Poll, ready};

use super::comparison::Comparison;
use super::probes::{self, Held, Probes};
use super::retry::Phase;
use super::subscription::{Master, Subscription};
use super::{Context, Effect, Event, Link, Permit, Progress, stale_subscription};
use crate::machine::{Dialog, Pending};
use crate::proto::replication::{Attach, Ballot, Extras, Join, Lineage, Subscribe, Subscribed};
use crate::proto::{Code, Error, ForkPoint, Greeting, ReplicaId, Result, Vclock, Version};
use crate::replication::join::{self, JoinFailure};
use crate::replication::registration::Approach;
use crate::storage::files::WalPosition;
use crate::storage::{Author, Dialect, Sender};
use crate::txn::{Accuracy, Answer, Failure, Question};

#[derive(Default)]
pub enum Handshake {
    #[default]
    Identifying,
    AwaitingPermit(Pending<Result<Permit>>),
    LoggingIn(Permit),
    Registering(Permit),
    /// The ballot is asked for again, since the peer may have been loading at the first time.
    Voting(Permit),
    Subscribing(Box<SubscribeAttempt>),
    /// The Store looks whether the master's position shows a fork.
    Checking(Box<SubscribeAttempt>, Box<Subscribed>, Pending<Result<Answer>>),
}

/// A SUBSCRIBE, and what it was made from.
pub struct SubscribeAttempt {
    subscribe: Subscribe,
    permit: Permit,
    greeting: Greeting,
    ballot: Ballot,
    held: WalPosition,
    probes: Probes,
    /// This is set if `force_recovery` has dropped a row on one side that the other has.
    hole: Option<Error>,
}

impl Handshake {
    pub fn poll(
        &mut self,
        dialog: &mut Dialog,
        link: &mut Link,
        cx: &mut Context,
    ) -> Poll<Result<Box<Subscription>, Failure>> {
        loop {
            *self = match self {
                Self::Identifying => {
                    let (Greeting { instance: peer, version, .. }, ballot) =
                        ready!(dialog.poll_ballot(&mut cx.timer))?;
                    Self::AwaitingPermit(cx.ask(|token| {
                        Effect::Report(
                            link.id,
                            Event::Identified { peer, version, ballot, token }.into(),
                        )
                    }))
                }
                Self::AwaitingPermit(permit) => Self::LoggingIn(ready!(permit.poll())?),
                Self::LoggingIn(permit) => {
                    ready!(dialog.poll_login(&mut cx.timer))?;
                    approach(permit.clone(), dialog, cx)?
                }
                Self::Registering(permit) => {
                    // The rows that come with the id are dropped, and the subscription fetches them.
                    // Tarantool 2.6 would leave out those that this node has not had yet.
                    let outcome =
                        ready!(join::poll_stage(&mut dialog.wire, &mut cx.timer, |_| Ok(())));
                    note_registration(
                        outcome.map(drop).map_err(JoinFailure::into_error),
                        link,
                        cx,
                    )?;
                    Self::Voting(permit.clone())
                }
                Self::Voting(permit) => {
                    let answer = ready!(dialog.poll_ballot(&mut cx.timer))?;
                    Self::Subscribing(
                        SubscribeAttempt::new(permit.clone(), answer, link, cx).into(),
                    )
                }
                Self::Subscribing(request) => {
                    let reply =
                        dialog.poll_request(&mut cx.timer, |out| request.subscribe.encode(out));
                    let answer = Subscribed::decode(&ready!(reply)?)?;
                    request.examine(&answer, link, cx)?;
                    let (peer, offered) = (request.greeting.instance, answer.vclock.clone().into());
                    let checked = cx.ask_store(Question::CheckPeer(peer, offered, Accuracy::Exact));
                    let Self::Subscribing(request) = mem::take(self) else { unreachable!() };
                    Self::Checking(request, answer.into(), checked)
                }
                Self::Checking(.., checked) => {
                    ready!(checked.poll())?;
                    let Self::Checking(request, answer, _) = mem::take(self) else {
                        unreachable!()
                    };
                    return Poll::Ready(request.accept(*answer, link, cx));
                }
            }
        }
    }
}

fn approach(permit: Permit, dialog: &mut Dialog, cx: &Context) -> Result<Handshake> {
    match permit.approach {
        Approach::Member | Approach::Anonymous => Ok(Handshake::Voting(permit)),
        Approach::Wait => {
            Err(Code::LOADING.error("waiting for a writable member to register this node"))
        }
        Approach::Register => {
            let join = Join::by(cx.env.instance(), cx.config().instance_name.clone());
            Attach::Register(join, cx.env.position().vclock).encode(&mut dialog.wire.output);
            Ok(Handshake::Registering(permit))
        }
    }
}

/// After any other error it is not known whether the peer has given an id.
fn note_registration(outcome: Result<()>, link: &Link, cx: &mut Context) -> Result<()> {
    let has_id = match outcome.as_ref().map_err(|error| error.code) {
        Ok(()) | Err(Code::REPLICA_NOT_ANON) => true,
        Err(
            Code::READONLY
            | Code::ACCESS_DENIED
            | Code::REPLICA_MAX
            | Code::UNSUPPORTED
            | Code::INSTANCE_NAME_DUPLICATE,
        ) => false,
        Err(_) => return outcome,
    };
    link.report(Event::Registered { has_id }, cx);
    outcome
}

impl SubscribeAttempt {
    fn new(
        permit: Permit,
        (greeting, ballot): (Greeting, Ballot),
        link: &Link,
        cx: &Context,
    ) -> Self {
        let held = cx.env.position();
        let (WalPosition { vclock, stamps, .. }, accepted) = (&held, &permit.accepted);
        let scope = probes::Scope { has_others: !link.retry.has_compared, ..permit.scope.clone() };
        let (probes, vclock) = match ballot.is_lycosa || link.retry.skips_probes() {
            true => (Probes::default(), vclock.clone()),
            false => Probes::plan(&Held { vclock, stamps, accepted }, &ballot, scope),
        };
        let extras = Extras {
            lineage: Lineage { stamps: stamps.after(accepted), holes: permit.holes.clone() },
            heartbeat_period: cx.config().replication_timeout,
            run: Some(cx.env.resources().run),
            is_master_former: permit.is_master_former,
        };
        let subscribe = Subscribe {
            wants_effects: false,
            replicaset: Some(permit.replicaset),
            instance: cx.env.instance(),
            vclock,
            version: Version::OURS,
            // This node's own id is never filtered out, since only the peer can tell whether it has lost rows.
            filter: Vec::new(),
            is_anonymous: permit.approach == Approach::Anonymous,
            extras: ballot.is_lycosa.then_some(extras),
            reports: None,
        };
        Self { subscribe, permit, greeting, ballot, held, probes, hole: None }
    }

    fn examine(&mut self, answer: &Subscribed, link: &Link, cx: &mut Context) -> Result<()> {
        let Permit { replicaset, holes: ours, accepted, .. } = &self.permit;
        if let Some(theirs) = answer.replicaset.filter(|theirs| theirs != replicaset) {
            return Err(Error::other_replicaset(*replicaset, theirs));
        }
        let theirs = answer.lineage.as_ref().map(|lineage| &lineage.holes);
        let here = theirs.and_then(|theirs| ours.filled_at(&answer.vclock, theirs, accepted));
        let there = theirs.and_then(|theirs| theirs.filled_at(&self.held.vclock, ours, accepted));
        let (ballot, fills_hole) = (self.ballot.clone(), here.is_some() && there.is_none());
        link.report(Event::Subscribed { peer_id: answer.master, ballot, fills_hole }, cx);
        self.hole = (there.map(|hole| hole.in_data_of(self.greeting.instance)))
            .or(here.map(|hole| hole.in_data_of(cx.env.instance())));
        if self.subscribe.is_anonymous {
            check_not_ahead(&self.held.vclock, answer, &self.ballot, accepted)?;
        }
        Ok(())
    }

    fn accept(
        self,
        answer: Subscribed,
        link: &mut Link,
        cx: &Context,
    ) -> Result<Box<Subscription>, Failure> {
        let Self { permit, greeting, ballot, held, probes, hole, .. } = self;
        hole.map_or(Ok(()), Err)?;
        link.progress.update(|progress| *progress = Progress { heard: cx.now(), lag: None });
        link.phase = Phase::Subscribed;
        let is_stale = link.wanted.take().is_some_and(|(own, lsn)| answer.vclock.get(own) < lsn);
        let theirs = answer.lineage.unwrap_or_default().stamps.after(&permit.accepted);
        let ours = held.stamps.after(&permit.accepted);
        let is_behind_xlogs = !held.vclock.covers(&ballot.oldest_vclock);
        probes::compare_last_rows(&ours, &theirs, is_behind_xlogs).map_err(Error::from)?;
        if is_stale {
            return Err(stale_subscription());
        }
        let is_author = |origin| origin == answer.master || Some(origin) == permit.scope.own;
        let passed = (theirs.iter())
            .filter(|stamp| is_author(stamp.origin) && stamp.lsn < held.vclock.get(stamp.origin));
        let gap =
            is_behind_xlogs.then(|| Error::gap(&held.vclock.replicated(), &ballot.oldest_vclock));
        let passed = passed.copied().collect();
        let master = Master {
            sender: Sender { id: answer.master, uuid: greeting.instance },
            offered: answer.vclock.into(),
            dialect: Dialect::new(
                greeting.version,
                Author::new(ballot.is_lycosa, ballot.is_first_lycosa()),
            ),
            is_lycosa: ballot.is_lycosa,
        };
        Ok(Subscription::new(master, Comparison::new(held, probes, passed), gap, &permit, cx.now())
            .into())
    }
}

/// A member that is ahead turns its master read-only. Nobody heeds an anonymous replica, so it must look itself.
fn check_not_ahead(
    held: &Vclock,
    answer: &Subscribed,
    ballot: &Ballot,
    accepted: &Vclock,
) -> Result<()> {
    let master = answer.master;
    let (ours, theirs) = (held.get(master), answer.vclock.get(master));
    match ballot.is_writable() {
        _ if master == ReplicaId::LOCAL || ours <= theirs.max(accepted.get(master)) => Ok(()),
        true => Err(ForkPoint { origin: master, lsn: theirs.next() }
            .because("that member has lost the row, and takes writes")),
        false => Err(Code::LOADING.error(format!(
            "this replica has the master's rows up to LSN {ours}, and the master only to {theirs}; it may yet get them back"
        ))),
    }
}
