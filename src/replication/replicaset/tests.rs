//! The ReplicasetManager's core, with the test in the place of every other actor.

use std::time::Duration;

use serde_json::{Value as Json, json};

use super::*;
use crate::config::Form;
use crate::machine::harness::{Harness, token};
use crate::machine::{Slot, WireState};
use crate::proto::replication::Ballot;
use crate::proto::{RunId, Version, msgpack};
use crate::sim::Surroundings;
use crate::txn::{self, Answer, Question};

impl Harness<ReplicaSet> {
    fn starting(env: Arc<Surroundings>) -> Self {
        Self::new(ReplicaSet::new(&*env, Vec::new(), 1 << 30), env)
    }

    /// Does as the WalWriter, the Checkpointer and the shell do.
    fn serve(&mut self) {
        let is_due = |effect: &Effect| {
            matches!(effect, Effect::Log(_) | Effect::Checkpointer(_) | Effect::PublishConfig(_))
        };
        while let Some(at) = self.effects.iter().position(is_due) {
            match self.effects.remove(at) {
                Effect::Log(log::Input::Open(_, token)) => token.deliver(Ok("none")),
                Effect::Log(log::Input::Close(token)) => token.deliver(Ok(())),
                Effect::Checkpointer(checkpoints::Input::Start { token, .. }) => {
                    token.deliver(Vec::new())
                }
                Effect::Checkpointer(checkpoints::Input::Pause(token)) => token.deliver(()),
                Effect::PublishConfig(config) => self.env.config.set(config),
                _ => {}
            }
            self.settle();
        }
    }

    /// Gives a node that has founded a replica set, and has been started again with these options.
    fn restarted(options: &[(&str, &str)]) -> Self {
        let (env, disk) = Surroundings::on_disk();
        Self::starting(env).serve();
        let env = Surroundings::on(&disk);
        for (name, value) in options {
            env.set_option(name, value);
        }
        let mut node = Self::starting(env);
        node.serve();
        node
    }

    fn configure(&mut self, options: Json) -> Slot<Option<Result<Option<Vec<u8>>>>> {
        let (token, answer) = token();
        self.handle(Input::Call(
            ManagerCall::Configure(Form::Box, msgpack::serialize(&[options])),
            token,
        ));
        self.serve();
        answer
    }

    fn links(&self) -> Vec<LinkId> {
        self.driver.core.upstreams.appliers.keys().copied().collect()
    }

    fn change_link(&mut self, link: LinkId, state: LinkState) {
        let event = upstream::Event::Changed { state, is_outdated: false };
        self.handle(Input::Upstream(link, event.into()));
    }

    fn follow(&mut self, link: LinkId, peer: InstanceUuid) {
        let (ballot, version) =
            (Ballot { is_booted: true, is_lycosa: true, ..Ballot::default() }, Version::OURS);
        let event = upstream::Event::Identified { peer, version, ballot, token: token().0 };
        self.handle(Input::Upstream(link, event.into()));
        self.change_link(link, LinkState::Follow);
    }

    fn has_claimed(&self, is_it: impl Fn(&Claim) -> bool) -> bool {
        self.told.iter().any(|input| matches!(input, txn::Input::Claim(claim) if is_it(claim)))
    }

    fn opened(&self) -> Option<&txn::Open> {
        self.told.iter().find_map(|input| match input {
            txn::Input::Open(open) => Some(&**open),
            _ => None,
        })
    }
}

#[test]
fn the_store_gets_its_data_only_once_the_log_is_open() {
    let mut node = Harness::starting(Surroundings::alone());
    assert!(node.opened().is_none());
    node.serve();
    assert!(node.opened().is_some_and(|open| open.is_founder && !open.is_orphan));
}

#[test]
fn a_new_node_founds_nothing_while_a_listed_peer_is_down() {
    let env = Surroundings::alone();
    env.set_option("replication", "3301");
    let mut node = Harness::starting(env);
    for _ in 0..100 {
        node.wire(|wire| wire.state = WireState::Broken(Code::SYSTEM.error("refused")));
        node.sleep(Duration::from_secs(1));
        node.serve();
    }
    assert!(node.opened().is_none());
    assert_eq!(node.driver.core.node.report.activity, "waiting for 3301: refused");
}

#[test]
fn a_restarted_node_is_an_orphan_until_it_has_caught_up_with_every_peer() {
    let mut node = Harness::restarted(&[("replication", "3301,3302")]);
    assert!(node.opened().is_some_and(|open| open.is_orphan));
    let has_caught_up = |node: &Harness<_>| node.has_claimed(|it| matches!(it, Claim::CaughtUp));
    let links = node.links();
    node.follow(links[0], InstanceUuid::random());
    node.change_link(links[1], LinkState::Disconnected(Code::SYSTEM.error("refused")));
    assert!(!has_caught_up(&node));
    node.follow(links[1], InstanceUuid::random());
    assert!(has_caught_up(&node));
}

#[test]
fn a_new_list_keeps_the_working_links_and_is_answered_once_each_address_has_been_tried() {
    let mut node = Harness::restarted(&[("replication", "3301")]);
    let kept = node.links()[0];
    node.follow(kept, InstanceUuid::random());
    let answer = node.configure(json!({"replication": ["3301", "3302"]}));
    let links = node.links();
    assert_eq!((links.len(), links[0], answer.get()), (2, kept, None));
    node.change_link(links[1], LinkState::Disconnected(Code::SYSTEM.error("refused")));
    assert_eq!(answer.get(), Some(Ok(None)));
}

#[test]
fn a_starting_node_that_meets_its_twin_is_told_not_to_write() {
    let mut node = Harness::restarted(&[("replication", "3301")]);
    node.follow(node.links()[0], node.env.instance());
    assert!(
        node.has_claimed(|it| matches!(it, Claim::TwinFound(Some(address)) if address == "3301"))
    );
}

#[test]
fn a_running_master_yields_only_to_an_older_twin_that_writes() {
    use permits::yields;
    let twin =
        |run, is_read_only| Ballot { is_booted: true, is_read_only, run, ..Ballot::default() };
    let (older, own, younger) = (Some(RunId(1)), RunId(2), Some(RunId(3)));
    assert!(yields(own, true, &twin(younger, true)));
    assert!(yields(own, false, &twin(older, false)));
    assert!(yields(own, false, &twin(None, false)));
    assert!(!yields(own, false, &twin(older, true)));
    assert!(!yields(own, false, &twin(younger, false)));
    assert!(!yields(own, true, &Ballot::default()));
}

#[test]
fn a_stopping_node_closes_its_links_and_drains_the_store_before_it_closes_the_log() {
    let mut node = Harness::restarted(&[("replication", "3301")]);
    let has_stopped = |node: &Harness<ReplicaSet>| {
        matches!(node.effects.last(), Some(Effect::Lifecycle(Lifecycle::Stopped(Ok(())))))
    };
    node.handle(Input::Stop);
    node.serve();
    assert!(node.links().is_empty() && !has_stopped(&node));
    assert!(matches!(node.answer(Answer::Done), Question::Drain));
    node.serve();
    assert!(has_stopped(&node));
}
