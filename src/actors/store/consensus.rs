//! The Store as the shell of [`Consensus`].
//!
//! A vote depends on the rows that the node holds, and a confirmation on its term. So both are decided
//! here, between two batches, where neither can change meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Context, Handler, Message};
use tokio::sync::watch;
use tracing::{info, warn};

use super::commits::Waiter;
use super::{Data, Store};
use crate::actors::session::Responder;
use crate::actors::{Core, now};
use crate::config::ElectionMode;
use crate::proto::{
    Announcement, Error, InstanceUuid, Office, ReplicaId, Round, Ruling, Term, Verdict,
};
use crate::replication::consensus::{
    Ack, Action, Bar, Consensus, Facts, Mandate, Request, Rules, Wakeup,
};
use crate::replication::gate::{Leader, ReadOnly};
use crate::storage::{Before, Database, Visibility};

/// What the Store publishes for the relays and the appliers.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Bulletin {
    /// For acknowledgements. It is published before any vote in it is cast.
    pub term: Term,
    /// Of the last PROMOTE or DEMOTE.
    pub queue_term: Term,
    /// No majority has elected the author of that row.
    pub is_imposed: bool,
    pub announcement: Announcement,
    pub round: Round,
    /// Otherwise a relay reports only the first acknowledgement of each round and term.
    pub wants_acks: bool,
}

/// From an Applier: its peer's last RAFT message, or `None` once the subscription has ended.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Heard {
    pub peer: InstanceUuid,
    /// Without a login.
    pub address: Arc<str>,
    pub announcement: Option<Announcement>,
}

/// From a member's Relay: its last acknowledgement, or `None` once the subscription has ended.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Acked {
    pub peer: InstanceUuid,
    pub ack: Option<Ack>,
}

/// CALL `box.ctl.promote` or `box.ctl.demote`.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Petition(pub Request, pub Responder);

/// For `box.info`.
#[derive(Debug, Clone)]
pub struct Synchro {
    pub mandate: Mandate,
    pub quorum: usize,
    pub owner: Option<ReplicaId>,
    pub term: Term,
    pub len: usize,
    pub size: usize,
    pub is_busy: bool,
    /// There is a synchronous space, and no owner that could write to it.
    pub is_unclaimed: bool,
}

/// [`Consensus`], and what its shell needs to keep.
pub struct Council {
    pub consensus: Consensus,
    pub rules: Rules,
    /// Whose ids those in `rules` are.
    members: BTreeMap<ReplicaId, InstanceUuid>,
    addresses: BTreeMap<ReplicaId, Arc<str>>,
    /// The last node that this one has registered in its reign, until that subscribes or the members
    /// change again. It is in no quorum meanwhile. Any longer, and this node's quorums could miss the others'.
    newcomer: Option<InstanceUuid>,
    /// From peers whose registration has not come here yet. At most one for each link.
    early: BTreeMap<InstanceUuid, Heard>,
    /// At most one for each request in progress.
    petitioners: Vec<Responder>,
    /// As of the last [`Data::deliberate`].
    pub bar: Option<Bar>,
    pub mandate: Mandate,
    pub reigns: bool,
    pub wakeup: Option<Instant>,
    pub is_log_stalled: bool,
    /// Of the builds that the queue's timeout has been extended for.
    pub build_time: Duration,
    bulletin: watch::Sender<Bulletin>,
}

impl Council {
    pub fn new(core: &Core, database: &Database, bulletin: watch::Sender<Bulletin>) -> Self {
        let rules = Rules::new(&core.config(), None, Vec::new());
        Self {
            consensus: Consensus::new(database.vote(), &rules, Instant::now(), fastrand::u64(..)),
            rules,
            members: BTreeMap::new(),
            addresses: BTreeMap::new(),
            early: BTreeMap::new(),
            newcomer: None,
            petitioners: Vec::new(),
            bar: None,
            mandate: Mandate::default(),
            reigns: false,
            wakeup: None,
            is_log_stalled: false,
            build_time: Duration::ZERO,
            bulletin,
        }
    }

    fn hear(&mut self, heard: Heard) {
        match self.members.iter().find(|(_, uuid)| **uuid == heard.peer) {
            Some((id, _)) => {
                self.addresses.insert(*id, heard.address);
                self.consensus.heard(*id, heard.announcement);
            }
            None if heard.announcement.is_some() => _ = self.early.insert(heard.peer, heard),
            None => _ = self.early.remove(&heard.peer),
        }
    }

    /// For other data altogether. All links have ended.
    pub fn restart(&mut self, database: &Database) {
        self.consensus =
            Consensus::new(database.vote(), &self.rules, Instant::now(), fastrand::u64(..));
        self.is_log_stalled = false;
        self.dismiss_petitioners(Err(&ReadOnly::Rejoining.into()));
    }

    pub fn dismiss_petitioners(&mut self, outcome: Result<(), &Error>) {
        self.petitioners.drain(..).for_each(|responder| responder.returns(outcome.map(|()| None)));
    }
}

pub(super) fn facts<'a>(
    database: &'a Database,
    rules: &'a Rules,
    may_write: bool,
    now: Instant,
) -> Facts<'a, Before> {
    let (held, logged) = (database.vclock(Visibility::Latest), database.logged_vclock());
    Facts { now, rules, ledger: database.ledger(), held, logged, may_write }
}

impl Data {
    /// After a change of the options. One of the membership is noticed by itself.
    pub(super) fn revise_rules(&mut self) {
        let Self { council, database, .. } = self;
        let members = database.membership(Visibility::Committed).members.iter();
        let members: BTreeMap<_, _> = members.map(|(id, member)| (*id, member.uuid)).collect();
        for (id, _) in council.members.iter().filter(|(id, uuid)| members.get(id) != Some(uuid)) {
            council.consensus.forget(*id);
        }
        council.newcomer.take_if(|newcomer| {
            let is_other = |uuid: &&InstanceUuid| *uuid != newcomer;
            !members.values().filter(is_other).eq(council.members.values().filter(is_other))
        });
        let own = database.own_id(Visibility::Committed);
        let joined = members.iter().filter(|(_, uuid)| Some(**uuid) != council.newcomer);
        council.rules = Rules::new(&self.core.config(), own, joined.map(|(id, _)| *id).collect());
        council.members = members;
        std::mem::take(&mut council.early).into_values().for_each(|heard| council.hear(heard));
    }

    pub(super) fn welcome(&mut self, newcomer: InstanceUuid) {
        self.council.newcomer = self.council.reigns.then_some(newcomer);
        self.revise_rules();
    }

    pub(super) fn count_newcomer(&mut self, is_due: impl FnOnce(&mut InstanceUuid) -> bool) {
        if self.council.newcomer.take_if(is_due).is_some() {
            self.revise_rules();
        }
    }

    /// Logs all the votes and verdicts that are due, and publishes what has changed. Rows that have been
    /// added but not submitted go with the first of them.
    pub(super) fn deliberate(&mut self) {
        let members = self.database.membership(Visibility::Committed).members.iter();
        if !members.map(|(id, member)| (id, &member.uuid)).eq(&self.council.members) {
            self.revise_rules();
        }
        let (now, may_write) =
            (Instant::now(), self.council.rules.own.is_some() && self.hazard().is_none());
        let mut wakeup = Wakeup::default();
        self.database.set_synchronous_by_default(self.council.rules.mode != ElectionMode::Off);
        self.council.consensus.set_abstaining(self.gate.is_restored);
        self.allow_for_builds(now);
        self.review_log(now, &mut wakeup);
        // While the data is exchanged or the node stops, not even a vote can be logged.
        while !self.is_suspended && !self.is_closed {
            let facts = facts(&self.database, &self.council.rules, may_write, now);
            let Some(action) = self.council.consensus.poll(&facts, &mut wakeup) else { break };
            self.publish_bulletin(now);
            self.act(action);
        }
        self.publish_bulletin(now);
        let Self { council, database, .. } = self;
        let facts = facts(database, &council.rules, may_write, now);
        (council.bar, council.reigns) =
            (council.consensus.bar(&facts), council.consensus.reigns(&facts));
        let mandate = council.consensus.mandate(&council.rules);
        log_change(std::mem::replace(&mut council.mandate, mandate), mandate, &council.rules);
        let reigns = council.reigns;
        self.count_newcomer(|_| !reigns);
        self.expire_waiters(now, &mut wakeup);
        self.review_reads(now, &mut wakeup);
        self.council.wakeup = wakeup.0;
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Store(vote) => {
                self.database.write_vote(vote, now());
                self.append(Waiter::Vote(vote));
            }
            Action::Write(verdict) => {
                let own = self.council.rules.own.expect("only a member writes verdicts");
                log_verdict(&verdict);
                self.database.write_verdict(&verdict, own, now());
                self.append(Waiter::Nobody);
            }
            Action::Answer(outcome) => self.answers.push(outcome),
        }
    }

    /// After [`announce`](Self::announce), so that whoever is answered finds the node as the answer says.
    pub(super) fn answer_petitioners(&mut self) {
        for outcome in self.answers.drain(..) {
            self.council.dismiss_petitioners(outcome.as_ref().copied());
        }
    }

    pub(super) fn publish_bulletin(&self, now: Instant) {
        let Council { consensus, rules, bulletin, .. } = &self.council;
        let facts = facts(&self.database, rules, false, now);
        let new = Bulletin {
            term: consensus.term().max(facts.ledger.tenure().term),
            queue_term: facts.ledger.tenure().term,
            is_imposed: facts.ledger.tenure().is_imposed,
            announcement: consensus
                .announcement(&facts)
                .unwrap_or_else(|| bulletin.borrow().announcement.clone()),
            round: consensus.round(),
            wants_acks: consensus.wants_acks(&facts) || !self.reads.is_empty(),
        };
        bulletin.send_if_modified(|old| std::mem::replace(old, new) != *old);
    }

    /// Why the elections or the queue keep this node from writing, if they do.
    pub(super) fn barred(&self) -> Option<ReadOnly> {
        let bar = self.council.bar?;
        let leader = match bar {
            Bar::Election { leader, .. } => leader,
            Bar::Owner { owner, .. } | Bar::Frozen { owner, .. } => Some(owner),
            Bar::Claiming { .. } | Bar::Resigning => None,
        };
        let leader = leader.map(|id| Leader {
            id,
            uuid: self.council.members.get(&id).copied(),
            address: self.council.addresses.get(&id).cloned(),
        });
        Some(ReadOnly::Barred(bar, leader))
    }

    pub(super) fn synchro(&self) -> Synchro {
        let ledger = self.database.ledger();
        Synchro {
            mandate: self.council.mandate,
            quorum: self.council.rules.quorum,
            owner: ledger.tenure().owner.or(ledger.oldest().map(|entry| entry.origin)),
            term: ledger.tenure().term,
            len: ledger.undecided().len(),
            size: self.commits.unconfirmed_size(),
            is_busy: ledger.is_undoing() || !self.council.petitioners.is_empty(),
            is_unclaimed: ledger.tenure().owner.is_none()
                && self.database.spaces().any(|space| space.def.is_synchronous),
        }
    }

    pub(super) fn petition(&mut self, request: Request, responder: Responder) {
        // It would unseat a leader that writes, and then nobody would.
        let Rules { is_read_only, mode, .. } = self.council.rules;
        let is_unfit = is_read_only && mode != ElectionMode::Voter;
        let obstacle = self.hazard().or(is_unfit.then_some(ReadOnly::Unfit));
        let called = match obstacle.filter(|_| request == Request::Promote) {
            Some(hazard) => Err(hazard.into()),
            None => self.council.consensus.call(request, Instant::now()),
        };
        match called {
            Ok(()) => self.council.petitioners.push(responder),
            Err(refusal) => responder.returns(Err(&refusal)),
        }
    }
}

fn log_change(old: Mandate, new: Mandate, rules: &Rules) {
    let term = new.vote.term;
    match (new.office, new.leader) {
        _ if old == new || rules.mode == ElectionMode::Off => {}
        (Office::Leader, _) => info!(%term, "this node is the leader"),
        (Office::Candidate, _) => info!(%term, "standing for election"),
        _ if old.office == Office::Leader => warn!(%term, "this node is the leader no longer"),
        (_, Some(leader)) if old.leader != new.leader => {
            info!(%term, "member {leader} is the leader")
        }
        (_, None) if old.leader.is_some() && old.vote.term == term => {
            warn!(%term, "the leader is lost")
        }
        _ => new
            .vote
            .candidate
            .filter(|_| old.vote != new.vote && new.vote.candidate != rules.own)
            .into_iter()
            .for_each(|candidate| info!(%term, "voting for member {candidate}")),
    }
}

fn log_verdict(Verdict { ruling, lsn, .. }: &Verdict) {
    match ruling {
        Ruling::Confirm => {}
        Ruling::Rollback => warn!(
            "no quorum within replication_synchro_timeout; undoing the transactions from LSN {lsn} on"
        ),
        Ruling::Promote(term) => info!(%term, "this node owns the synchronous queue"),
        Ruling::Demote(term) => info!(%term, "the synchronous queue has no owner"),
    }
}

impl Handler<Heard> for Store {
    type Result = ();

    fn handle(&mut self, heard: Heard, _: &mut Context<Self>) {
        self.with_gate(|data| data.council.hear(heard));
    }
}

impl Handler<Acked> for Store {
    type Result = ();

    fn handle(&mut self, Acked { peer, ack }: Acked, _: &mut Context<Self>) {
        self.with_gate(|data| {
            if let Some(id) = data.database.membership(Visibility::Committed).id_of(peer) {
                data.council.consensus.acked(id, ack, Instant::now());
            }
        });
    }
}

impl Handler<Petition> for Store {
    type Result = ();

    fn handle(&mut self, Petition(request, responder): Petition, _: &mut Context<Self>) {
        match self.open_data() {
            Some(data) => data.petition(request, responder),
            None => responder.returns(Err(&crate::actors::stopping())),
        }
        self.announce();
    }
}
