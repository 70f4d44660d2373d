//! Exchanging [`StatusReport`]s with the peers.
//!
//! Reports travel in heartbeats and acknowledgements. A member also passes on those that its peer would not hear
//! otherwise, so a star or a cascade is known to all, and in a full mesh nothing is sent twice. A link that has
//! failed carries nothing, and that is when a report matters most. So unless the link in the other direction works,
//! its node delivers them on a short connection.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::{Context, Effect, ReplicaSet};
use crate::machine::{Dialog, Wire};
use crate::proto::replication::{Heartbeat, Subscribe};
use crate::proto::status::{NodeState, Status, StatusReport, Text};
use crate::proto::{Code, InstanceUuid, Result, RowRef};
use crate::replication::links::{Link, LinkId, LinkState};
use crate::replication::{downstream, upstream};
use crate::session::Handover;
use crate::txn::StoreStatus;

/// A member reports this often, and sooner when its role or a link changes.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// What a peer has said is believed no longer than this.
const LIFETIME: Duration = Duration::from_secs(5);

/// What has come over a link is believed only while that works.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    Upstream,
    Downstream,
    Delivery,
}

#[derive(Default)]
pub struct Reports {
    /// Each batch has all that its sender knows, so it replaces the one before.
    heard: BTreeMap<(InstanceUuid, Channel), (Instant, Vec<StatusReport>)>,
    own: Option<(Instant, StatusReport)>,
    /// The Store's last answer stands in while it gives none.
    store: Option<StoreStatus>,
    deliveries: BTreeMap<LinkId, Delivery>,
}

/// One exchange of reports on a connection of its own.
struct Delivery {
    peer: InstanceUuid,
    dialog: Dialog,
    request: Subscribe,
    stage: Stage,
}

enum Stage {
    Identifying,
    LoggingIn,
    Exchanging,
}

impl Delivery {
    fn poll(&mut self, cx: &mut Context) -> Poll<Result<Vec<StatusReport>>> {
        let Self { peer, dialog, request, stage } = self;
        loop {
            *stage = match stage {
                Stage::Identifying => {
                    let (greeting, ballot) = ready!(dialog.poll_ballot(&mut cx.timer))?;
                    // Any other program would begin to send rows.
                    if greeting.instance != *peer || !ballot.takes_reports {
                        return Poll::Ready(
                            Err(Code::PROTOCOL.error("another node answers there")),
                        );
                    }
                    Stage::LoggingIn
                }
                Stage::LoggingIn => {
                    ready!(dialog.poll_login(&mut cx.timer))?;
                    Stage::Exchanging
                }
                Stage::Exchanging => {
                    let row =
                        ready!(dialog.poll_request(&mut cx.timer, |out| request.encode(out)))?;
                    let answer = Heartbeat::decode(RowRef { header: &row.header, body: &row.body });
                    return Poll::Ready(answer.map(|answer| answer.reports));
                }
            }
        }
    }
}

impl Reports {
    pub fn hear(
        &mut self,
        (peer, channel): (InstanceUuid, Channel),
        reports: Vec<StatusReport>,
        now: Instant,
    ) {
        // The peer uses one channel at a time, and what came by another must not outlast this one.
        if channel != Channel::Delivery {
            self.heard.retain(|(sender, _), _| *sender != peer);
        }
        self.heard.insert((peer, channel), (now, reports));
    }

    pub fn poll(&mut self, cx: &mut Context) {
        let mut ended = Vec::new();
        self.deliveries.retain(|_, delivery| {
            delivery.poll(cx).map(|outcome| ended.push((delivery.peer, outcome))).is_pending()
        });
        for (peer, outcome) in ended {
            self.hear((peer, Channel::Delivery), outcome.unwrap_or_default(), cx.now());
        }
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        for delivery in self.deliveries.values_mut() {
            visit(&mut delivery.dialog.wire);
        }
    }
}

/// The peer can be reached and would let this node in, but no subscription lasts.
fn needs_delivery(link: &Link) -> bool {
    !matches!(link.state, LinkState::Disconnected(_))
        && link.state.error().is_some_and(|error| !error.code.refuses_user())
}

impl ReplicaSet {
    /// The youngest report of each other member, by id.
    pub fn reports(&self, now: Instant) -> Vec<StatusReport> {
        let is_open = |peer, channel| match channel {
            Channel::Upstream => self.upstreams.working_link_to(peer).is_some(),
            Channel::Downstream => self.followers.is_served(peer),
            Channel::Delivery => true,
        };
        let is_peer =
            |id| self.node.membership.members.get(&id).is_some_and(|it| it.uuid != self.node.uuid);
        let (mut youngest, mut senders) = (BTreeMap::<_, StatusReport>::new(), BTreeSet::new());
        for (&(peer, channel), (at, reports)) in &self.reports.heard {
            // A peer's deliveries come last in the order. Beside a link, they may be from its twin.
            if !is_open(peer, channel)
                || now - *at >= LIFETIME
                || !senders.insert(peer) && channel == Channel::Delivery
            {
                continue;
            }
            for report in reports.iter().filter(|report| is_peer(report.member)) {
                let report = report.older_by(now - *at);
                if youngest.get(&report.member).is_none_or(|known| report.age < known.age) {
                    youngest.insert(report.member, report);
                }
            }
        }
        youngest.into_values().collect()
    }

    /// This node's own report, and those of `known` that `peer` does not hear by itself.
    fn reports_for(
        &self,
        peer: InstanceUuid,
        known: &[StatusReport],
        now: Instant,
    ) -> Vec<StatusReport> {
        let fresh = self.reports.own.as_ref().filter(|(at, _)| now - *at < LIFETIME);
        let Some((at, own)) = fresh else { return Vec::new() };
        let mut reports = vec![own.older_by(now - *at)];
        let id = self.node.membership.id_of(peer);
        let theirs = known.iter().find(|report| Some(report.member) == id);
        // An anonymous replica does not say whom it hears.
        let lacked =
            known.iter().filter(|it| theirs.map_or(id.is_none(), |to| it.is_lacked_by(to)));
        reports.extend(lacked.map(|report| report.passed_on_by(own.member)));
        reports
    }

    fn own_report(&self, cx: &Context) -> Option<StatusReport> {
        let has_peers = self.node.membership.members.len() > 1 || !self.followers.peers.is_empty();
        let store = self.reports.store.clone().filter(|_| self.is_running() && has_peers)?;
        let status = self.status(Some(store), &*cx.env);
        StatusReport::of(match cx.env.resources().meters.store_busy.stall(cx.now()) {
            None => status,
            Some(stall) => Status {
                status: NodeState::Stuck,
                ro_reason: None,
                ro_details: Some(Text(format!(
                    "it has served no request for {} s; look for a transaction or a script that does not end, or restart it",
                    stall.as_secs()
                ))),
                ..status
            },
        })
    }

    /// Makes this node's report, and sends each peer what it needs by one channel.
    pub(super) fn send_reports(&mut self, store: Option<StoreStatus>, cx: &mut Context) {
        let now = cx.now();
        self.reports.heard.retain(|_, (at, _)| now - *at < LIFETIME);
        self.reports.store = store.or(self.reports.store.take());
        self.reports.own = self.own_report(cx).map(|own| (now, own));
        if self.reports.own.is_none() {
            return;
        }
        let (known, mut told) = (self.reports(now), BTreeSet::from([self.node.uuid]));
        let links = Vec::from_iter(self.upstreams.shown().filter_map(|link| {
            Some((link.peer?, self.upstreams.ballot(link.id)?.takes_reports.then_some(link)?))
        }));
        // Acknowledgements are preferred, since a heartbeat waits behind the rows for a replica that lags.
        for &(peer, link) in &links {
            if link.state.is_working() && told.insert(peer) {
                let reports = self.reports_for(peer, &known, now);
                cx.emit(Effect::Applier(link.id, upstream::Input::Send(reports)));
            }
        }
        for (&peer, follower) in &self.followers.peers {
            let relay = follower.relay.as_ref().filter(|relay| relay.takes_reports);
            if relay.is_some_and(|relay| relay.progress.get().is_some()) && told.insert(peer) {
                let reports = self.reports_for(peer, &known, now);
                cx.emit(Effect::Relay(peer, downstream::Input::Send(reports)));
            }
        }
        for (peer, link) in links {
            if needs_delivery(link) && self.node.is_member(peer) && told.insert(peer) {
                let (replicaset, reports) =
                    (self.node.membership.replicaset, self.reports_for(peer, &known, now));
                self.reports.deliveries.entry(link.id).or_insert_with(|| Delivery {
                    peer,
                    dialog: Dialog::dial(&link.address, LIFETIME),
                    request: Subscribe::delivering(replicaset, self.node.uuid, reports),
                    stage: Stage::Identifying,
                });
            }
        }
    }

    /// Takes the reports that a peer has delivered, and answers with this node's.
    pub(super) fn accept_delivery(
        &mut self,
        request: Subscribe,
        mut handover: Handover,
        cx: &mut Context,
    ) {
        let (peer, now) = (request.instance, cx.now());
        if !handover.attachment.is_trusted_member()
            || !self.node.is_member(peer)
            || request.replicaset != self.node.membership.replicaset
        {
            let text = "Only a member with the role 'replication' may report its status";
            return self.followers.refuse(handover, Code::ACCESS_DENIED.error(text), cx);
        }
        self.reports.hear((peer, Channel::Delivery), request.reports.unwrap_or_default(), now);
        let reports = self.reports_for(peer, &self.reports(now), now);
        let (own, sync) = (self.node.id().unwrap_or_default(), handover.attachment.sync);
        Heartbeat { reports, ..Heartbeat::default() }.encode(own, sync, &mut handover.wire.output);
        self.followers.close(handover.wire, cx);
    }
}
