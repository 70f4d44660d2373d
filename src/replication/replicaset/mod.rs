//! The core of the ReplicasetManager. It loads the node, and then owns its options, its links and its followers.
//!
//! This file routes the inputs. Each part has its own state, and all of them share [`ThisNode`].

mod boot;
mod calls;
mod followers;
mod gaps;
mod load;
mod permits;
mod rejoining;
mod reports;
mod role;
mod shutdown;
mod status;
#[cfg(test)]
mod tests;
mod this_node;
mod upstreams;

use std::mem;
use std::sync::Arc;
use std::task::Poll;

use super::downstream::{self, Downstream};
use super::links::{LinkId, LinkState};
use super::upstream::{self, Upstream};
use crate::config::Config;
use crate::durability::{checkpoints, log};
use crate::machine::{self, CallToken, StateMachine, Wire};
use crate::proto::replication::Attach;
use crate::proto::status::Retained;
use crate::proto::{Code, Error, InstanceUuid, Result};
use crate::session::Handover;
use crate::storage::files::FileError;
use crate::storage::schema::Membership;
use crate::txn::{Accuracy, Claim, Environment, ManagerCall, Standing, StoreStatus, stopping};
use boot::{Boot, Booted};
use calls::WaitingCalls;
use followers::{Ended, Followers};
use rejoining::Rejoining;
use reports::{Channel, Reports};
use role::Role;
use shutdown::Shutdown;
use this_node::ThisNode;
use upstreams::Upstreams;

pub use load::{BootError, initial_standing};
pub use reports::REPORT_INTERVAL;
pub use this_node::{LinkReport, Report};

type Context = machine::Context<ReplicaSet>;

pub enum Input {
    Call(ManagerCall, CallToken),
    Handover(Box<Handover>),
    Upstream(LinkId, Box<upstream::Event>),
    Downstream(InstanceUuid, Box<downstream::Event>),
    /// The shell could not carry out an [`Effect::StartRelay`].
    RelayNotStarted(Box<Downstream>, Error),
    /// `_cluster` has changed.
    MembershipChanged(Box<Membership>),
    Retained(Box<Retained>),
    /// The peers are to be told how this node is. See [`REPORT_INTERVAL`]. This is `None` if the Store has not answered.
    SendReports(Option<Box<StoreStatus>>),
    /// A script has changed `listen` to the first, which are bound as the second.
    Listening(Vec<crate::config::Address>, Vec<String>),
    /// The sessions have ended, and the rest of the node is to stop in order.
    Stop,
}

pub enum Effect {
    PublishConfig(Arc<Config>),
    PublishStanding(Box<Standing>),
    PublishReport(Report),
    StartApplier(LinkId, Box<Upstream>),
    Applier(LinkId, upstream::Input),
    StartRelay(InstanceUuid, Box<Downstream>),
    Relay(InstanceUuid, downstream::Input),
    /// This relay has ended, and its thread is to end too.
    ForgetRelay(InstanceUuid),
    Log(log::Input),
    Checkpointer(checkpoints::Input),
    Lifecycle(Lifecycle),
}

/// What the node's supervisor is told.
pub enum Lifecycle {
    /// The Store has been given its data, or the node cannot start.
    Loaded(Result<(), BootError>),
    /// A rejoin has failed after the old files were given up, so the node must stop at once.
    Broken(FileError),
    Stopped(Result<(), FileError>),
}

enum Phase {
    Loading(Box<Boot>),
    Running {
        wal_io: &'static str,
    },
    /// There is no shutdown under way before [`Input::Stop`] has come, or after it has ended.
    Stopping(Option<Shutdown>),
}

pub struct ReplicaSet {
    node: ThisNode,
    phase: Phase,
    upstreams: Upstreams,
    followers: Followers,
    rejoining: Rejoining,
    role: Role,
    calls: WaitingCalls,
    reports: Reports,
}

impl ReplicaSet {
    /// `listen` has the addresses that the node is bound to, and `default_memory` is the default of `memtx_memory`.
    pub fn new(env: &dyn Environment, listen: Vec<String>, default_memory: usize) -> Self {
        let node = ThisNode::new(env, listen);
        Self {
            phase: Phase::Loading(Boot::new(node.standing.is_member, default_memory).into()),
            role: Role::new(node.config.read_only),
            upstreams: Upstreams::default(),
            followers: Followers::default(),
            rejoining: Rejoining::default(),
            calls: WaitingCalls::default(),
            reports: Reports::default(),
            node,
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. })
    }

    fn has_links(&self) -> bool {
        self.is_running() && !self.rejoining.is_under_way()
    }

    fn start(&mut self, booted: Booted, cx: &mut Context) {
        let Booted { mut loaded, wal_io, former_followers, default_memory } = booted;
        self.role.recall(loaded.role, &mut self.node, cx);
        self.node.adopt(&mut loaded, cx);
        self.rejoining.set_aside = mem::take(&mut loaded.set_aside);
        let quorum = loaded.open(&self.node, !former_followers.is_empty(), default_memory, cx);
        self.phase = Phase::Running { wal_io };
        self.role.await_followers(!former_followers.is_empty(), cx);
        (self.upstreams.awaited_quorum, self.upstreams.unsettled) = (quorum, former_followers);
        self.node.forget_releases(|_| false, cx);
        self.configure_links(cx);
    }

    fn configure_links(&mut self, cx: &mut Context) {
        let addresses = if self.has_links() { &self.node.config.replication[..] } else { &[] };
        self.upstreams.configure(addresses, cx);
        self.review_links(cx);
    }

    /// Ends the waits that the links' states now allow to end.
    fn review_links(&mut self, cx: &mut Context) {
        let followed = self.upstreams.peers();
        let direct = followed.iter().filter(|peer| peer.is_following).map(|peer| peer.uuid);
        let direct = direct.chain([self.node.uuid]).filter_map(|it| self.node.membership.id_of(it));
        let direct = direct.collect();
        self.node.publish(cx, |standing| (standing.followed, standing.direct) = (followed, direct));
        if self.rejoining.is_under_way() {
            return;
        }
        self.upstreams.review_alarms(cx);
        self.role.review_awaited_followers(&self.upstreams, &self.node, cx);
        let will_rejoin = self.rejoining.review(&self.upstreams, &mut self.node, cx);
        if self.rejoining.is_under_way() {
            return self.configure_links(cx);
        }
        let links = self.upstreams.reports();
        self.node.report(cx, |report| (report.links, report.will_rejoin) = (links, will_rejoin));
        self.upstreams.review_quorum(&self.node, cx);
    }

    fn hear_link(&mut self, link: LinkId, event: upstream::Event, cx: &mut Context) {
        match event {
            upstream::Event::Identified { peer, version, ballot, token } => {
                let permit =
                    self.upstreams.identified(link, (peer, version), ballot, &mut self.node, cx);
                self.review_links(cx);
                if let Some(permit) = permit {
                    cx.reply(token, permit);
                }
            }
            upstream::Event::Registered { has_id } => self.node.registration.answered(has_id),
            upstream::Event::Subscribed { peer_id, ballot, fills_hole } => {
                self.upstreams.subscribed(link, peer_id, ballot, fills_hole);
                self.role.followed.insert(peer_id);
            }
            upstream::Event::Changed { state, is_outdated } => {
                self.link_changed(link, state, is_outdated, cx)
            }
            upstream::Event::Heard(reports) => {
                let link = self.upstreams.links.get(link).filter(|link| link.state.is_working());
                if let Some(peer) = link.and_then(|link| link.peer) {
                    self.reports.hear((peer, Channel::Upstream), reports, cx.now());
                }
            }
        }
    }

    fn link_changed(
        &mut self,
        link: LinkId,
        state: LinkState,
        is_outdated: bool,
        cx: &mut Context,
    ) {
        if let Some((peer, error)) = self.upstreams.note_outcome(link, &state, &self.node, cx) {
            self.note_fork_with_tarantool(peer, error, cx);
        }
        if matches!(state, LinkState::Disconnected(_)) {
            self.role.take_over_if_hung(link, &self.upstreams, &self.node, cx);
        }
        let has_diverged = matches!(state, LinkState::Diverged(_));
        self.upstreams.changed(link, state, cx);
        self.review_links(cx);
        if has_diverged && self.has_links() {
            self.rejoining.begin_if_outdated(
                link,
                is_outdated,
                &self.upstreams,
                &mut self.node,
                cx,
            );
            if self.rejoining.is_under_way() {
                self.configure_links(cx);
            }
        }
    }

    /// Tarantool takes this node's next rows unchecked, and its last row then matches.
    fn note_fork_with_tarantool(&mut self, peer: InstanceUuid, error: &Error, cx: &mut Context) {
        if self.node.remember_fork(peer, error, cx) {
            self.followers.dismiss(peer, error.clone(), cx);
        }
    }

    fn receive(&mut self, handover: Handover, cx: &mut Context) {
        if let Attach::Subscribe(request) = &*handover.attachment.request
            && request.reports.is_some()
        {
            return self.accept_delivery(request.clone(), handover, cx);
        }
        match self.upstreams.other_run_of(&handover.attachment.request) {
            Some(other) => self.followers.check_for_twin(handover, other, cx),
            None => self.serve(handover, cx),
        }
    }

    fn serve(&mut self, handover: Handover, cx: &mut Context) {
        let attachment = &handover.attachment;
        let (request, peer) = (&*attachment.request, attachment.request.instance());
        let believed = match request {
            Attach::Subscribe(subscribe) if attachment.is_trusted_member() => Some(subscribe),
            _ => None,
        };
        let admitted =
            if self.is_running() { self.rejoining.check_serves(request) } else { Err(stopping()) };
        let followed = self.upstreams.followed();
        if let Err(error) =
            admitted.and_then(|()| self.followers.admit(request, &followed, &self.node))
        {
            // The rows that this node has lost may include the one that registered the peer.
            if let Some(subscribe) = believed.filter(|_| error.code == Code::TOO_EARLY_SUBSCRIBE) {
                cx.claim(Claim::PeerHolds(
                    peer,
                    subscribe.vclock.clone().into(),
                    Accuracy::AtLeast,
                ));
            }
            return self.followers.refuse(handover, error, cx);
        }
        if self.followers.is_served(peer) {
            return self.followers.contest(handover, cx);
        }
        self.node.note_release_of(request, cx);
        if let Some(subscribe) = believed {
            self.upstreams.note_subscription(subscribe, &self.node, cx);
            self.role.heed_successor(subscribe, &self.upstreams, &self.node, cx);
        }
        self.upstreams.note_request(request, cx);
        self.role.review_awaited_followers(&self.upstreams, &self.node, cx);
        self.followers.start_relay(handover, &self.node, cx);
    }

    fn hear_relay(&mut self, peer: InstanceUuid, event: downstream::Event, cx: &mut Context) {
        match event {
            downstream::Event::Ahead(vclock) => {
                self.upstreams.fetch_own_rows(peer, &vclock, &self.node, cx);
                cx.claim(Claim::PeerHolds(peer, vclock, Accuracy::AtLeast));
            }
            downstream::Event::Joined => {
                self.node.change_divergences(cx, |known| known.forget(|other| other == peer));
                self.upstreams.unchecked.remove(&peer);
            }
            downstream::Event::Heard(reports) => {
                self.reports.hear((peer, Channel::Downstream), reports, cx.now())
            }
            downstream::Event::Ended(outcome) => {
                let Ended { waiting, error_with_tarantool } =
                    self.followers.relay_ended(peer, outcome, cx);
                if let Some(error) = error_with_tarantool {
                    self.note_fork_with_tarantool(peer, &error, cx);
                }
                for handover in waiting {
                    self.receive(handover, cx);
                }
                self.followers.forget_departed(&mut self.node, cx);
            }
        }
    }

    fn change_membership(&mut self, new: Membership, cx: &mut Context) {
        self.upstreams.unchecked.retain(|peer, _| new.id_of(*peer).is_some());
        self.node.change_membership(new, cx);
        self.calls.review_registration(&mut self.node, cx);
        self.followers.forget_departed(&mut self.node, cx);
    }

    fn finish_rejoin(&mut self, cx: &mut Context) {
        let Poll::Ready(end) = self.rejoining.poll(&self.followers, &mut self.node, cx) else {
            return;
        };
        if end.outcome.is_ok() {
            self.upstreams.start_anew(end.has_dropped_rows);
            self.followers.forget_errors();
        }
        self.configure_links(cx);
        if let Some(token) = end.token {
            cx.reply(token, end.outcome.map(|()| None));
        }
    }

    fn stop(&mut self, cx: &mut Context) {
        (self.phase, self.upstreams.awaited_quorum) = (Phase::Stopping(None), None);
        self.rejoining.abandon(cx);
        self.configure_links(cx);
        self.phase = Phase::Stopping(Some(Shutdown::begin(cx)));
    }
}

impl StateMachine for ReplicaSet {
    type Input = Input;
    type Effect = Effect;

    fn handle(&mut self, input: Input, cx: &mut Context) {
        match input {
            Input::Call(call, token) => self.answer(call, token, cx),
            Input::Handover(handover) => self.receive(*handover, cx),
            Input::Upstream(link, event) => self.hear_link(link, *event, cx),
            Input::Downstream(peer, event) => self.hear_relay(peer, *event, cx),
            Input::RelayNotStarted(relay, error) => {
                let handover = relay.into_handover();
                let peer = handover.attachment.request.instance();
                self.followers.refuse(handover, error.clone(), cx);
                self.hear_relay(peer, downstream::Event::Ended(Err(error)), cx);
            }
            Input::MembershipChanged(new) => self.change_membership(*new, cx),
            Input::Retained(retained) => self.node.note_retained(*retained, cx),
            Input::SendReports(store) => self.send_reports(store.map(|store| *store), cx),
            Input::Listening(addresses, bound) => self.node.note_listening(addresses, bound, cx),
            Input::Stop => self.stop(cx),
        }
    }

    fn poll(&mut self, cx: &mut Context) {
        if let Phase::Loading(boot) = &mut self.phase
            && let Poll::Ready(booted) = boot.poll(&mut self.node, cx)
        {
            self.phase = Phase::Stopping(None);
            let outcome = booted.map(|booted| self.start(booted, cx));
            cx.emit(Effect::Lifecycle(Lifecycle::Loaded(outcome)));
        }
        for handover in self.followers.poll_twin_checks(cx) {
            self.serve(handover, cx);
        }
        self.followers.poll(cx);
        self.reports.poll(cx);
        self.finish_rejoin(cx);
        self.role.poll(cx);
        self.calls.poll(&self.upstreams, self.rejoining.is_under_way(), cx);
        if let Phase::Stopping(Some(shutdown)) = &mut self.phase
            && let Poll::Ready(closed) = shutdown.poll(&self.followers, cx)
        {
            self.phase = Phase::Stopping(None);
            cx.emit(Effect::Lifecycle(Lifecycle::Stopped(closed)));
        }
    }

    fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if let Phase::Loading(boot) = &mut self.phase {
            boot.wires(visit);
        }
        self.followers.wires(visit);
        self.reports.wires(visit);
        self.rejoining.wires(visit);
    }
}
