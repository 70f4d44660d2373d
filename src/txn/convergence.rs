//! The Store's part in the convergence of masters: the gossip about the members, their clocks, and the fixups.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tracing::{info, warn};

use super::commits::Waiter;
use super::data::Data;
use super::{Arrivals, Effect};
use crate::proto::status::{self, ById};
use crate::proto::{Gossip, HybridTime, InstanceUuid, Lead, ReplicaId, Report, Timestamp, Vclock};
use crate::storage::versions::Rules;
use crate::storage::{Author, Visibility};

/// A master whose wall clock is further than this from this node's is reported.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(5);

/// So many versions are indexed in one piece of work, which takes a few milliseconds.
const INDEX_STEP: usize = 16 << 10;

/// What a peer has told this node in a heartbeat or an acknowledgement.
pub enum Heard {
    Gossip(Gossip),
    /// A Tarantool tells only the position of its log.
    Position(Box<Vclock>),
}

/// What the Store has for the Relays and Appliers to tell their peers.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Hearsay {
    own: Option<ReplicaId>,
    role: OwnRole,
    lead: Lead,
    pub(super) id_among_masters: Option<ReplicaId>,
    others: Vec<Report>,
}

/// The peers are told of a change in this at once.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct OwnRole {
    is_writer: bool,
    has_tarantool: bool,
}

impl Hearsay {
    pub fn role(&self) -> OwnRole {
        self.role
    }

    /// `logged` is the position of this node's log.
    pub fn to_gossip(&self, logged: Vclock, now: Timestamp) -> Gossip {
        let OwnRole { is_writer, has_tarantool } = self.role;
        let time = HybridTime::at(now, self.lead);
        let own = self.own.map(|member| Report {
            member,
            time,
            vclock: logged,
            is_writer,
            has_tarantool,
        });
        Gossip {
            sent_at: now,
            reports: own.into_iter().chain(self.others.iter().cloned()).collect(),
        }
    }
}

#[derive(Default)]
pub struct Convergence {
    /// The wall clocks of these masters are ahead of this node's by at least this much.
    clocks_ahead: BTreeMap<ReplicaId, Duration>,
    /// So many rows have come after the versions that they needed were gone.
    too_late: u64,
}

impl Data {
    pub(super) fn hear(&mut self, peer: InstanceUuid, heard: Heard) {
        let (sender, now) =
            (self.database.membership(Visibility::Latest).id_of(peer), self.env.timestamp());
        match (heard, sender) {
            (Heard::Gossip(Gossip { sent_at, reports }), _) => {
                reports.into_iter().for_each(|report| self.database.hear(sender, report, now));
                // The message has taken some time, so a clock that is behind cannot be told from a slow link.
                sender.inspect(|sender| self.note_clock(*sender, now.age(sent_at)));
            }
            (Heard::Position(vclock), Some(member)) => {
                let time = HybridTime::at(now, self.database.versions().lead());
                let report = Report { member, time, vclock: *vclock, ..Report::default() };
                self.database.hear(sender, report, now);
            }
            (Heard::Position(_), None) => {}
        }
        self.database.prune_versions();
        self.publish_hearsay();
    }

    fn note_clock(&mut self, member: ReplicaId, ahead: Duration) {
        let writers = self.database.masters();
        let clocks = &mut self.convergence.clocks_ahead;
        if ahead <= MAX_CLOCK_SKEW || !writers.contains(member) || writers.len() < 2 {
            clocks
                .remove(&member)
                .inspect(|_| info!(%member, "that master's clock is in step again"));
        } else if clocks.insert(member, ahead).is_none() {
            warn!(%member, "that master's clock is {ahead:.0?} ahead of this node's; set both by NTP");
        }
    }

    /// Follows the options and the node's role, and logs the fixups that are owed.
    pub(super) fn review_convergence(&mut self) {
        let configured = self.env.config().version_rules(self.memory.default_limit);
        let is_writer = configured.is_writer
            && self.database.limbo().ownership().owner.is_none()
            && !self.is_superseded();
        let rules = Rules {
            is_writer,
            has_tarantool: self.env.standing().oldest_peer.is_some(),
            ..configured
        };
        if rules != self.database.versions().rules() {
            self.database.set_version_rules(rules);
            self.publish_hearsay();
        }
        let is_busy = |data: &Self| data.is_congested() || data.is_closed;
        if self.database.owes_fixups()
            && let Some(own) = self.origin().ok().filter(|_| !is_busy(self))
        {
            self.database.write_fixups(own, self.env.timestamp());
            self.append(Waiter::Nobody);
        }
    }

    pub(super) fn publish_hearsay(&self) {
        let versions = self.database.versions();
        let Rules { is_writer, has_tarantool, .. } = versions.rules();
        self.env.resources().hearsay.store(Arc::new(Hearsay {
            // The peers would take a twin's position for that of the member.
            own: self.database.own_id(Visibility::Committed).filter(|_| self.gate.twin.is_none()),
            role: OwnRole { is_writer, has_tarantool },
            lead: versions.lead(),
            id_among_masters: self.database.id_among_masters(),
            others: versions.reports().cloned().collect(),
        }));
    }

    /// Whether the versions must be indexed in steps before these rows, since doing it at once would take long.
    pub(super) fn must_index_for(&mut self, rows: &Arrivals) -> bool {
        self.database.versions().unindexed() > INDEX_STEP
            && rows
                .transactions
                .last_header()
                .is_some_and(|last| self.database.may_cross(last.origin))
    }

    pub(super) fn index_versions(&mut self) {
        self.database.index_versions(INDEX_STEP);
    }

    /// A Tarantool has no gossip, but it has said where it was when the subscription began.
    pub(super) fn note_offer(&mut self, Arrivals { sender, offered, dialect, .. }: &Arrivals) {
        if dialect.author != Author::Lycosa {
            self.database.note_position(sender.id, offered);
        }
    }

    /// This follows each batch of a peer's rows.
    pub(super) fn note_crossings(&mut self) {
        let now = self.env.timestamp();
        self.database.advance_clock(now);
        self.conflicts.note(self.database.take_incidents(), now);
        let (known, replayed) = (&self.env.resources().replayed, self.database.take_replayed());
        // The batches of other links come in between.
        known.store(replayed.max(known.load(Ordering::Relaxed) / 2), Ordering::Relaxed);
        let doubts = self.database.take_doubts();
        if doubts.too_late > 0 && self.convergence.too_late == 0 {
            warn!(
                "a master's rows have come after the versions that order them were dropped, so the data is \
                 compared with the peers; raise replication_versions_size"
            );
        }
        self.convergence.too_late += doubts.too_late;
        if !doubts.is_empty() {
            self.effects.push(Effect::Doubt(doubts.into()));
        }
    }

    pub(super) fn convergence_status(&self) -> status::Convergence {
        let (versions, Convergence { clocks_ahead, too_late }) =
            (self.database.versions(), &self.convergence);
        let masters = self.database.masters();
        let ahead =
            clocks_ahead.iter().filter(|(id, _)| masters.contains(**id) && masters.len() > 1);
        status::Convergence {
            masters: masters.iter().collect(),
            versions_size: versions.size(),
            versions_limit: versions.rules().limit,
            unordered: *too_late,
            clocks_ahead: ById(ahead.map(|(id, ahead)| (*id, ahead.as_secs_f64())).collect()),
        }
    }
}
