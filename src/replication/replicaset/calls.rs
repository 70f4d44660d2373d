//! An operator's calls: changing the options, resuming links, and asking for a rejoin.

use std::time::Instant;

use tracing::{info, warn};

use super::this_node::ThisNode;
use super::upstreams::Upstreams;
use super::{Context, Effect, ReplicaSet};
use crate::config::Config;
use crate::durability::checkpoints;
use crate::machine::{CallToken, ReplyToken};
use crate::proto::status::StatusReport;
use crate::proto::{Code, msgpack};
use crate::replication::links::{LinkState, Quorum};
use crate::replication::registration::Registration;
use crate::replication::upstream;
use crate::storage::files::anonymous;
use crate::txn::{self, Claim, ManagerCall, stopping};

/// The `box.cfg` calls that are not answered yet, each with its deadline.
#[derive(Default)]
pub struct WaitingCalls {
    /// These wait until each address has been tried, and until the deadline also for the links to catch up.
    for_links: Vec<(CallToken, Instant)>,
    for_id: Option<(CallToken, Instant)>,
}

impl WaitingCalls {
    pub fn poll(&mut self, upstreams: &Upstreams, is_rejoining: bool, cx: &mut Context) {
        if let Some((token, _)) = self.for_id.take_if(|(_, deadline)| cx.timer.has_come(*deadline))
        {
            let text =
                "No member has registered this node yet; it keeps trying, and box.info shows why";
            cx.reply(token, Err(Code::TIMEOUT.error(text)));
        }
        if self.for_links.is_empty() || is_rejoining || !upstreams.links.is_settled() {
            return;
        }
        let is_synced =
            upstreams.links.has_quorum(Quorum::Configured, cx.config().replication_connect_quorum);
        // A peer that cannot be reached gives nothing to catch up with.
        let is_syncing = upstreams
            .shown()
            .any(|link| matches!(link.state, LinkState::Sync | LinkState::Loading(_)));
        let done = self.for_links.extract_if(.., |(_, deadline)| {
            is_synced || !is_syncing || cx.timer.has_come(*deadline)
        });
        for (token, _) in Vec::from_iter(done) {
            cx.reply(token, Ok(None));
        }
    }

    /// An anonymous replica that wants an id is a member once its row in `_cluster` has come.
    pub fn review_registration(&mut self, node: &mut ThisNode, cx: &mut Context) {
        let Some(id) = node.id().filter(|_| node.is_anonymous() && !node.config.replication_anon)
        else {
            return;
        };
        info!(%id, "this node is a member now");
        node.registration = Registration::Member;
        cx.save("the next start tries again", |directory| anonymous::store(directory, None));
        if let Some((token, _)) = self.for_id.take() {
            cx.reply(token, Ok(None));
        }
    }
}

impl ReplicaSet {
    pub(super) fn answer(&mut self, call: ManagerCall, token: CallToken, cx: &mut Context) {
        match call {
            ManagerCall::Info(store) => {
                let status = self.status(store.map(|store| *store), &*cx.env);
                cx.reply(token, Ok(Some(msgpack::serialize(&status))));
            }
            ManagerCall::Reports => {
                let mut reports = Vec::new();
                StatusReport::encode_all(&self.reports(cx.now()), &mut reports);
                cx.reply(token, Ok(Some(reports)));
            }
            ManagerCall::Configure(form, arguments) => {
                match self.node.config.changed_by_call(form, &arguments, &self.node.identity()) {
                    Ok((config, names)) => {
                        // What follows from `sharding` counts as configured, since it is given again at the next start.
                        if !config.is_given("read_only") && config.shard_identity().is_some() {
                            self.role.configured = config.read_only;
                        }
                        self.adopt_options("box.cfg", config, &names, token, cx);
                    }
                    Err(error) => cx.reply(token, Err(error)),
                }
            }
            ManagerCall::Reload(sources) => self.reload(*sources, token, cx),
            ManagerCall::Resume { accepts_divergence } => {
                self.resume(accepts_divergence, cx);
                cx.reply(token, Ok(None));
            }
            ManagerCall::Rejoin(_) if !self.is_running() => cx.reply(token, Err(stopping())),
            ManagerCall::Rejoin(source) => {
                self.rejoining.begin_for_operator(
                    source.as_deref(),
                    token,
                    &self.upstreams,
                    &mut self.node,
                    cx,
                );
                if self.rejoining.is_under_way() {
                    self.configure_links(cx);
                }
            }
            ManagerCall::AwaitQuorum => {
                self.upstreams.await_quorum(&self.node, cx);
                cx.reply(token, Ok(None));
            }
            ManagerCall::Acknowledge => self.rejoining.acknowledge(token, cx),
            ManagerCall::ForgetFollower(peer) => {
                info!(%peer, "the operator wants no xlog kept for this follower");
                cx.emit(Effect::Checkpointer(checkpoints::Input::Forget(peer)));
                cx.reply(token, Ok(None));
            }
        }
    }

    fn reload(&mut self, sources: [Config; 2], token: CallToken, cx: &mut Context) {
        let file = sources[1].clone();
        let (config, names) = match self.node.config.reloaded(sources, &self.node.identity()) {
            Ok(changed) => changed,
            Err(error) => return cx.reply(token, Err(error)),
        };
        let mut completed = file.clone();
        if completed.complete().is_ok() {
            self.role.configured = completed.read_only;
        }
        self.adopt_options("the configuration file", config, &names, ReplyToken::new(drop), cx);
        for name in self.node.config.overrides_of(&file) {
            warn!(
                "{name} is not as configured, since a call has changed it; undo that with 'lycosa set'"
            );
        }
        // This does not wait for new links, which would hold up the next reload.
        cx.reply(token, Ok(None));
    }

    fn adopt_options(
        &mut self,
        source: &str,
        config: Config,
        names: &[String],
        token: CallToken,
        cx: &mut Context,
    ) {
        if !names.is_empty() {
            info!("{source} set {}", names.join(", "));
        }
        let (old, is_named) = (self.node.config.clone(), |name| names.iter().any(|it| it == name));
        self.node.set_config(config, cx);
        let new = self.node.config.clone();
        cx.emit(Effect::Checkpointer(checkpoints::Input::Collect));
        // A change of `sharding` sets `read_only` without naming it.
        if !new.read_only && (old.read_only || is_named("read_only")) {
            self.role.take_over(old.read_only, (&self.upstreams, &self.followers), &self.node, cx);
        }
        cx.tell_store(txn::Input::OptionsChanged);
        self.role.remember(&self.node, cx);
        if is_named("replication_skip_conflict") || is_named("replication_resolve_conflict") {
            self.upstreams.retry(|state| matches!(state, LinkState::Stopped(_)), cx);
        }
        if self.is_running() && old.replication_anon && !new.replication_anon {
            self.configure_links(cx);
            // Each link learns what to do about the id when it connects again.
            for link in self.upstreams.appliers.keys() {
                cx.emit(Effect::Applier(*link, upstream::Input::Reconnect));
            }
            self.calls.for_id = Some((token, cx.now() + new.replication_connect_timeout));
            self.calls.review_registration(&mut self.node, cx);
        } else if self.has_links() && is_named("replication") {
            self.node.registration.answered(false);
            self.calls.for_links.push((token, cx.now() + new.replication_sync_timeout));
            self.configure_links(cx);
        } else {
            self.review_links(cx);
            cx.reply(token, Ok(None));
        }
    }

    fn resume(&mut self, accepts_divergence: bool, cx: &mut Context) {
        if accepts_divergence {
            let mut reached = cx.env.position().vclock.replicated();
            let ballots =
                self.upstreams.appliers.values().filter_map(|it| Some(&it.ballot.as_ref()?.vclock));
            for vclock in ballots.chain(self.followers.peers.values().map(|it| &it.subscribed_at)) {
                reached.merge(vclock);
            }
            warn!("the operator has accepted that rows up to {reached} may differ from the peers'");
            self.node.change_divergences(cx, |known| known.accept(&reached));
            self.upstreams.links.forget_divergences();
            cx.claim(Claim::AcceptDivergence);
        }
        for link in
            self.upstreams.shown().filter(|link| matches!(link.state, LinkState::Stopped(_)))
        {
            info!("resuming the link to {}", link.address);
        }
        self.upstreams.retry(|state| state.error().is_some(), cx);
    }
}
