//! One relay over a simulated log, with the test in the place of its follower and of the Store.

use super::*;
use crate::machine::harness::Harness;
use crate::proto::replication::{Position, Subscribed};
use crate::proto::{Announcement, Code, Header, Lsn, Stamps, SyncId, Term, Vote};
use crate::sim::Surroundings;
use crate::storage::files::{Wal, WalMode};
use crate::storage::{Loader, Visibility};
use crate::txn::Environment;

/// This is the default `replication_timeout`.
const PERIOD: Duration = Duration::from_secs(1);

fn own() -> ReplicaId {
    ReplicaId::new(1).unwrap()
}

fn at(lsn: u64) -> Vclock {
    format!("{{1: {lsn}}}").parse().unwrap()
}

struct Story {
    relay: Harness<Downstream>,
    wal: Wal,
}

impl Story {
    /// The log has the rows after `start` up to `end`, and the follower those up to `held`.
    fn subscribed((start, end): (u64, u64), held: u64, is_trusted: bool) -> Self {
        let (env, peer) = (Surroundings::on_disk().0, InstanceUuid::random());
        let (directory, start) = (env.directory().unwrap().clone(), (at(start), Stamps::default()));
        let disk = directory.disk();
        let mut wal =
            Wal::open(directory, disk, env.instance(), start, WalMode::Write, 1 << 20).unwrap();
        append_up_to(&mut wal, end);
        env.position.set(wal.position().clone());
        env.raft_state.edit().announcement = Announcement::follower(Vote::uncast(Term(0)));

        let subscribe =
            Subscribe { is_anonymous: false, ..Subscribe::of_reader(None, peer, at(held)) };
        let (request, authorization) = (Attach::Subscribe(subscribe).into(), Default::default());
        let attachment =
            Attachment { sync: SyncId(0), request, is_trusted, authorization, confirmed: None };
        let loader = Loader::bootstrap(Default::default(), env.instance(), None);
        let membership =
            loader.finish(env.instance(), at(0)).unwrap().membership(Visibility::Latest).clone();
        let (holes, accepted, progress) = Default::default();
        let admission = Admission { membership, holes, accepted, period: Duration::MAX, progress };
        let handover = Handover { wire: Wire::default(), address: String::new(), attachment };
        let mut relay = Harness::new(Downstream::new(env.instance(), handover, admission), env);

        if is_trusted {
            assert!(matches!(relay.answer(Answer::Done), Question::CheckPeer(..)));
        }
        assert_eq!(Subscribed::decode(&relay.take_sent()[0]).unwrap().vclock, at(end));
        let Some(Effect::Checkpointer(checkpoints::Input::Hold(_, Some(token)))) =
            relay.effects.pop()
        else {
            panic!("the files are not held before they are read")
        };
        token.deliver(());
        relay.settle();
        Self { relay, wal }
    }

    fn publish(&mut self) {
        self.relay.env.position.set(self.wal.position().clone());
        self.relay.settle();
    }

    /// A heartbeat has the LSN 0.
    fn take_lsns(&mut self) -> Vec<u64> {
        self.relay.take_sent().iter().map(|row| row.header.lsn.0).collect()
    }

    /// Returns whether the Store is told to count it.
    fn acknowledge(&mut self, lsn: u64) -> bool {
        self.relay.receive(|out| Position::at(at(lsn)).encode(SyncId(0), out));
        self.relay.told.drain(..).any(|input| matches!(input, txn::Input::Acked(_, Some(_))))
    }

    fn last_event(&self) -> Option<&Event> {
        self.relay.effects.iter().rev().find_map(|effect| match effect {
            Effect::Report(_, event) => Some(&**event),
            _ => None,
        })
    }
}

fn append_up_to(wal: &mut Wal, end: u64) {
    for lsn in wal.position().vclock.get(own()).0 + 1..=end {
        let mut row = Vec::new();
        Header { origin: own(), lsn: Lsn(lsn), ..Header::of(Kind::NOP) }.encode(&mut row);
        wal.append([&row[..]], &at(lsn), &Stamps::default()).unwrap();
    }
}

#[test]
fn a_follower_gets_the_rows_that_it_lacks_and_none_that_is_not_published() {
    let mut story = Story::subscribed((0, 3), 1, true);
    assert_eq!(story.take_lsns(), [2, 3, 0]);
    append_up_to(&mut story.wal, 4);
    story.relay.sleep(PERIOD);
    assert_eq!(story.take_lsns(), [0]);
    story.publish();
    assert_eq!(story.take_lsns(), [4]);
}

#[test]
fn only_a_trusted_followers_acknowledgement_counts() {
    assert!(Story::subscribed((0, 3), 1, true).acknowledge(3));
    assert!(!Story::subscribed((0, 3), 1, false).acknowledge(3));
}

#[test]
fn an_acknowledgement_of_rows_that_this_node_lacks_does_not_count_and_raises_an_alarm() {
    let mut story = Story::subscribed((0, 3), 1, true);
    assert!(!story.acknowledge(5));
    assert!(matches!(story.last_event(), Some(Event::Ahead(vclock)) if **vclock == at(5)));
}

#[test]
fn a_follower_from_before_the_oldest_xlog_is_told_of_the_gap_and_gets_no_row() {
    let sent = Story::subscribed((5, 7), 1, true).relay.take_sent();
    let errors = sent.into_iter().map(|row| row.into_result().err().map(|error| error.code));
    assert_eq!(Vec::from_iter(errors), [Some(Code::XLOG_GAP)]);
}

#[test]
fn a_silent_follower_is_dropped_after_four_periods_and_leaves_the_quorum() {
    let mut story = Story::subscribed((0, 3), 3, true);
    story.relay.sleep(3 * PERIOD);
    assert!(story.last_event().is_none());
    story.relay.sleep(PERIOD);
    assert!(
        matches!(story.last_event(), Some(Event::Ended(Err(error))) if error.code == Code::TIMEOUT)
    );
    assert!(matches!(story.relay.told[..], [txn::Input::Acked(_, None)]));
}

#[test]
fn a_stopping_node_sends_its_last_rows_before_it_closes() {
    let mut story = Story::subscribed((0, 3), 3, true);
    append_up_to(&mut story.wal, 4);
    story.publish();
    story.relay.handle(Input::LogClosed);
    assert_eq!(story.relay.wire(|wire| wire.is_closing), Some(false));
    assert_eq!([story.take_lsns(), story.take_lsns()].concat(), [0, 4]);
    assert_eq!(story.relay.wire(|wire| wire.is_closing), Some(true));
}

#[test]
fn files_that_the_relay_has_not_read_are_held_even_if_the_follower_has_their_rows() {
    let mut story = Story::subscribed((0, 3), 3, true);
    let last_hold = |story: &Story| {
        story.relay.effects.iter().rev().find_map(|effect| match effect {
            Effect::Checkpointer(checkpoints::Input::Hold(hold, _)) => Some(hold.vclock.clone()),
            _ => None,
        })
    };
    append_up_to(&mut story.wal, 5);
    story.publish();
    story.acknowledge(5);
    story.relay.sleep(PERIOD);
    assert_eq!(last_hold(&story), Some(at(3)));
    story.take_lsns();
    story.relay.sleep(PERIOD);
    assert_eq!(last_hold(&story), Some(at(5)));
}
