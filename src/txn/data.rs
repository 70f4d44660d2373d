//! The Store's state once the node has loaded: whether it may write, and what follows from each change.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use tracing::warn;

use super::arrivals::FailedSubscriptions;
use super::authorizations::Authorizations;
use super::bucket_view::StorageRole;
use super::builds::BuildProgress;
use super::commits::{Commits, Waiter};
use super::conflicts::Conflicts;
use super::convergence::Convergence;
use super::credentials::Declaration;
use super::events::{self, Events};
use super::expiry::Expiry;
use super::memory::Memory;
use super::publisher::{Audience, Publisher};
use super::raft::RaftDriver;
use super::reads::{PendingRead, Reader};
use super::router_role::RouterRole;
use super::scans::Scans;
use super::scripts::{Habits, LazyScripts, Notice, ScriptedSessions};
use super::streams::Rollbacks;
use super::{Answer, Claim, Effect, Environment, Execute, Input, Open, Question, Token, stopping};
use crate::consensus::RoleChange;
use crate::proto::replication::Join;
use crate::proto::status::{NodeState, ReadOnlyReason};
use crate::proto::{InstanceUuid, Precision, ReplicaId, Result, Timestamp, Version};
use crate::storage::{Database, Dialect, Quota, TransactionMemory, Visibility};
use crate::txn::gate::{Author, Evidence, Gate, ReadOnly};

pub struct Data {
    pub env: Arc<dyn Environment>,
    pub effects: Vec<Effect>,
    pub database: Database,
    pub gate: Gate,
    pub commits: Commits,
    pub raft: RaftDriver,
    pub storage_role: StorageRole,
    pub router_role: RouterRole,
    pub memory: Memory,
    pub build: BuildProgress,
    pub scans: Scans,
    pub scripts: Rc<LazyScripts>,
    pub scripted: ScriptedSessions,
    pub habits: Habits,
    pub declaration: Option<Declaration>,
    pub transaction_memory: TransactionMemory,
    pub rollbacks: Rollbacks,
    pub conflicts: Conflicts,
    pub convergence: Convergence,
    pub expiry: Expiry,
    pub failed_subscriptions: FailedSubscriptions,
    /// Linearizable reads wait in the first of these. A batch whose wait is over goes to the second.
    pub reads: Vec<PendingRead>,
    pub linearized: VecDeque<Execute>,
    pub publisher: Publisher,
    pub published: Published,
    pub authorizations: Authorizations,
    /// The other members when this data was loaded, who may hold rows of an earlier run.
    pub members_at_boot: Vec<InstanceUuid>,
    /// The node is stopping.
    pub is_closed: bool,
    /// The data is about to be replaced, so every write waits, local ones too.
    pub is_suspended: bool,
}

/// What the rest of the node was last told.
pub struct Published {
    pub events: Events,
    /// The edition of the users and grants.
    access: u64,
    /// The name of the alarm in the log.
    pub alarm: Option<ReadOnlyReason>,
}

/// What a write is held to now.
pub struct WriteRules {
    pub origin: Result<ReplicaId>,
    pub quota: Quota,
    pub now: Timestamp,
}

impl WriteRules {
    pub fn of(data: &Data) -> Self {
        let (dialect, oldest_peer) = (data.dialect(), data.env.standing().oldest_peer);
        let quota = Quota {
            tuple_size: data.env.config().memtx_max_tuple_size,
            memory: data.memory_limit(),
            dialect,
            oldest_peer,
            may_move_buckets: false,
            held_bucket: None,
        };
        Self { origin: data.origin().map_err(Into::into), quota, now: data.env.timestamp() }
    }
}

impl Data {
    pub fn open(
        env: Arc<dyn Environment>,
        mut open: Open,
        effects: Vec<Effect>,
        audience: Audience,
        scripts: Rc<LazyScripts>,
    ) -> Self {
        let mut gate = Gate::default();
        (gate.is_orphan, gate.is_restored) = (open.is_orphan, open.is_restored);
        (gate.is_anonymous, gate.awaits_followers) = (open.is_anonymous, open.awaits_followers);
        let events = Events::loading(env.config().read_only);
        let mut data = Self {
            publisher: Publisher::new(audience, env.resources().view.clone(), &mut open.database),
            members_at_boot: open.database.membership(Visibility::Committed).others(env.instance()),
            declaration: Declaration::of(&env.config()),
            raft: RaftDriver::new(&*env, &open.database, open.seed),
            env,
            effects,
            database: open.database,
            gate,
            commits: Commits::default(),
            storage_role: StorageRole::default(),
            router_role: RouterRole::default(),
            memory: Memory::new(open.default_memory),
            build: BuildProgress::default(),
            scans: Scans::default(),
            scripts,
            scripted: ScriptedSessions::default(),
            habits: Habits::default(),
            transaction_memory: TransactionMemory::default(),
            rollbacks: Rollbacks::default(),
            conflicts: Conflicts::default(),
            convergence: Convergence::default(),
            expiry: Expiry::default(),
            failed_subscriptions: FailedSubscriptions::default(),
            reads: Vec::new(),
            linearized: VecDeque::new(),
            published: Published { events, access: 0, alarm: None },
            authorizations: Authorizations::default(),
            is_closed: false,
            is_suspended: false,
        };
        data.start_recording();
        if let Some(loss) = open.loss {
            data.evidence(&loss.reached, Evidence::Marker(loss.marker));
        }
        if open.is_founder && data.env.config().election_mode.may_lead() {
            // Only a leader can register the others.
            data.change_role(RoleChange::Promote, None);
        }
        data.settle();
        data.publish_hearsay();
        data.name_itself();
        data.revise_shard_identity();
        data.review_memory();
        data.scripts.notify(|| Notice::Opened);
        data
    }

    /// Takes an input that needs neither a turn nor an answer.
    pub fn handle(&mut self, input: Input) {
        match input {
            // These two settle the node themselves, before they answer anyone.
            Input::Written(batch) => return self.on_written(batch),
            Input::WriteFailed(error) => return self.undo_unwritten(error),
            Input::Raft(message) => self.raft.hear(message),
            Input::Acked(peer, ack) => {
                if let Some(id) = self.database.membership(Visibility::Committed).id_of(peer) {
                    self.raft.consensus.acked(id, ack, self.env.now());
                }
            }
            Input::Connected(client) => return drop(self.admit(&client)),
            Input::Disconnected(client, account) => return self.disconnect(client, account),
            Input::Heard(peer, heard) => return self.hear(peer, heard),
            Input::Claim(claim) => self.consider(claim),
            Input::OptionsChanged => {
                self.revise_rules();
                self.renew_declaration();
                self.revise_shard_identity();
                self.name_itself();
                self.review_memory();
                self.scripts.notify(|| Notice::OptionsChanged);
            }
            Input::Scanned(executed) => {
                self.scans.running -= 1;
                return self.effects.push(Effect::Executed(executed));
            }
            Input::Built(build) => self.finish_build_round(build),
            Input::Evacuate(evacuation) => self.join_evacuation(evacuation),
            // The watchdog may have announced in this node's name that it leads no longer.
            Input::HealthCheck => {
                self.raft.republish();
                self.review_expiry();
                self.review_readers();
            }
            Input::Timer => {
                let now = self.env.now();
                self.expire_build(now);
                if self.memory.review_at.take_if(|due| *due <= now).is_some() && !self.is_closed {
                    self.review_memory();
                }
            }
            _ => {}
        }
        self.settle();
    }

    pub fn ask(&mut self, token: Token, question: Question) {
        match question {
            Question::TakeView(purpose) => self.take_view(token, purpose),
            Question::Register(join) => self.register(token, &join),
            Question::Linearize => self.linearize(Reader::Host(token)),
            Question::ChangeRole(change) => {
                self.change_role(change, Some(token));
                self.settle();
            }
            Question::Freeze => {
                self.gate.is_rejoining = true;
                self.settle();
                self.submit(Waiter::Done(token));
            }
            Question::Suspend => {
                self.is_suspended = true;
                self.submit(Waiter::Fork(token));
            }
            Question::Thaw(replacement) => {
                self.thaw(replacement);
                self.settle();
                self.effects.push(Effect::Reply(token, Ok(Answer::Done)));
            }
            Question::CheckPeer(peer, vclock, accuracy) => {
                self.consider(Claim::PeerHolds(peer, vclock.clone(), accuracy));
                self.settle();
                let checked = self.check_peer(peer, &vclock).map(|()| Answer::Done);
                if checked.is_ok() && self.is_writing_rows_lost_by(peer, &vclock) {
                    self.submit(Waiter::Settled(token));
                } else {
                    self.effects.push(Effect::Reply(token, checked.map_err(Into::into)));
                }
            }
            Question::Copy => self.copy(token),
            Question::Repair(repair) => self.repair(token, *repair),
            Question::Drain => {
                self.is_closed = true;
                self.raft.answer_callers(Err(stopping()), &mut self.effects);
                self.submit(Waiter::Done(token));
            }
        }
    }

    /// Draws the consequences of whatever has changed. Each step may depend on those before it:
    ///
    /// 1. Raft logs the votes and decisions that are due, which says who may write.
    /// 2. A node that may write logs the rows that it owes: its name, its users, the records of former masters, and fixups.
    /// 3. A storage takes or leaves the master's role, and creates its schema.
    /// 4. The new state is published.
    /// 5. Whoever has asked for a promotion is answered, and so finds the node as the answer says.
    pub fn settle(&mut self) {
        let was_blocked = self.raft.block.is_some();
        self.step_raft();
        if was_blocked && self.raft.block.is_none() {
            self.name_itself();
        }
        self.reinstate();
        self.declare_credentials();
        self.review_convergence();
        self.publish_buckets(false);
        self.log_alarm();
        self.publish_events();
        for outcome in mem::take(&mut self.raft.outcomes) {
            self.raft.answer_callers(outcome, &mut self.effects);
        }
    }

    fn publish_events(&mut self) {
        let access = self.database.access(Visibility::Committed);
        // A relay whose right is revoked is woken by the events.
        let has_revoked = mem::replace(&mut self.published.access, access.edition())
            != access.edition()
            && self.authorizations.review(access, || self.env.position());
        let refusal = self.origin().err();
        let leader_address = refusal.as_ref().and_then(ReadOnly::leader_address);
        let state = events::State {
            election_state: self.raft.election_state,
            status: if self.is_orphan() { NodeState::Orphan } else { NodeState::Running },
            read_only: refusal.as_ref().map(ReadOnly::name),
            is_configured_read_only: self.env.config().read_only,
            schema_version: self.database.schema_version(Visibility::Committed),
        };
        let (events, membership) =
            (&mut self.published.events, self.database.membership(Visibility::Committed));
        let has_new_members = events.membership != *membership;
        if has_new_members {
            self.effects.push(Effect::MembershipChanged(membership.clone().into()));
        }
        if has_new_members
            || has_revoked
            || events.state != state
            || events.leader_address.as_ref() != leader_address
        {
            *events = Events {
                state,
                reason: refusal.as_ref().map(ToString::to_string),
                leader_address: leader_address.cloned(),
                membership: membership.clone(),
                is_open_to_guest: access.is_open_to_guest(),
            };
            self.effects.push(Effect::PublishEvents(events.clone().into()));
            self.scripts.notify(|| Notice::Events(events.clone().into()));
        }
    }

    /// A member that has no name takes its `instance_name` as soon as it can write.
    pub fn name_itself(&mut self) {
        let (Some(name), Ok(own)) = (self.env.config().instance_name.clone(), self.origin()) else {
            return;
        };
        if self.database.membership(Visibility::Latest).members[&own].name.is_some()
            || self.database.limbo().is_undoing()
        {
            return;
        }
        let join = Join::by(self.env.instance(), Some(name));
        match self.database.register(&join, &Ok(own), self.env.timestamp()) {
            Ok(()) => _ = self.append(Waiter::Nobody),
            Err(refusal) => {
                warn!("this node stays without a name: {refusal}; correct instance_name")
            }
        }
    }

    /// The id under which this node may write now, or why it may not.
    pub fn origin(&self) -> Result<ReplicaId, ReadOnly> {
        let (config, author) = (self.env.config(), self.author());
        let author = Author { id: author.id.filter(|_| !config.replication_anon), ..author };
        match self.gate.check(config.read_only, author) {
            Err(reason) if reason.is_urgent() || author.id.is_none() => Err(reason),
            // An orphan does not stand for election, and that is what its operator needs to know.
            Err(reason) if self.raft.election_state.leader.is_none() && self.is_orphan() => {
                Err(reason)
            }
            Ok(_) if self.is_superseded() => Err(ReadOnly::Superseded),
            checked => self.write_block().map_or(checked, Err),
        }
    }

    pub fn author(&self) -> Author<'_> {
        let database = &self.database;
        let (id, vclock) =
            (database.own_id(Visibility::Latest), database.vclock(Visibility::Latest));
        Author { id, vclock, resumed_at: database.resumed_at() }
    }

    /// Whether a write would be wrong now, and not merely one too many.
    pub fn bars_writes(&self) -> bool {
        self.is_suspended
            || self.build.is_outrun()
            || self.gate.awaits_followers && self.origin().is_ok()
            || self.database.limbo().is_undoing()
            || self.commits.is_in_write_barrier()
    }

    /// Whether new writes must wait.
    pub fn is_congested(&self) -> bool {
        let config = self.env.config();
        let max_unconfirmed = config.replication_synchro_queue_max_size;
        self.bars_writes()
            || self
                .scripts
                .get()
                .is_some_and(|it| it.is_starting() || it.outbox().borrow().is_full())
            || self.is_short_of_memory(config.wal_queue_max_size)
            || self.commits.size() >= config.wal_queue_max_size
            || max_unconfirmed != 0 && self.commits.unconfirmed_size() >= max_unconfirmed
    }

    /// A refusal as read-only shows nothing of the data, so it need not wait for a quorum. The writer had
    /// better go to the leader at once.
    pub fn is_misdirected(&self, is_refused_as_read_only: bool) -> bool {
        is_refused_as_read_only && (self.database.has_unconfirmed() || self.raft.is_log_stalled)
    }

    /// Why a write would be unsafe, whatever this node's role is.
    pub fn hazard(&self) -> Option<ReadOnly> {
        self.gate.hazard(self.author()).err()
    }

    pub fn is_orphan(&self) -> bool {
        match self.hazard() {
            Some(ReadOnly::Orphan | ReadOnly::MissingOwnRows { .. }) => true,
            Some(ReadOnly::Rejoining | ReadOnly::Twin(_)) => true,
            Some(ReadOnly::Anonymous) => self.gate.is_orphan,
            _ => false,
        }
    }

    /// A schema is upgraded only once every member has been, so its label vouches for those that this node never sees.
    pub fn dialect(&self) -> Dialect {
        let label = &self.database.membership(Visibility::Committed).schema_label;
        let is_wide = |release| release >= Precision::WIDE_SINCE;
        match Version::parse(label).is_some_and(is_wide)
            && self.env.standing().oldest_peer.is_none_or(is_wide)
        {
            true => Dialect::WIDE,
            false => Dialect::OURS,
        }
    }

    pub fn memory_limit(&self) -> usize {
        self.env.config().memtx_memory.unwrap_or(self.memory.default_limit)
    }
}
