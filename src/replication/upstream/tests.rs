//! One link, with the test in the place of its master, the Store and the ReplicasetManager.

use super::*;
use crate::machine::WireState;
use crate::machine::harness::Harness;
use crate::proto::replication::{Heartbeat, Position, Subscribed};
use crate::proto::{Greeting, Header, Kind, Salt, SyncId, frame};
use crate::sim::Surroundings;
use crate::txn::{self, Answer, Applied, Environment, RaftMessage};

/// This is the default `replication_timeout`.
const PERIOD: Duration = Duration::from_secs(1);

fn master() -> ReplicaId {
    ReplicaId::new(1).unwrap()
}

impl Harness<Upstream> {
    fn connecting() -> Self {
        let env = Surroundings::alone();
        Self::new(Upstream::new(LinkId::default(), "3301".parse().unwrap(), env.now()).0, env)
    }

    fn send_ballot(&mut self) {
        assert_eq!(self.take_sent()[0].header.kind, Kind::VOTE);
        let ballot = Ballot { is_booted: true, is_lycosa: true, ..Ballot::default() };
        self.receive(|out| frame::put(out, &Header::of(Kind::OK), |out| ballot.encode_body(out)));
    }

    fn following() -> Self {
        let mut link = Self::connecting();
        link.wire(|wire| *wire = Wire::default());
        let (version, instance) = (Version::OURS, InstanceUuid::random());
        link.receive(|out| {
            out.extend(Greeting { version, instance, salt: Salt([0; 32]) }.encode())
        });
        link.send_ballot();
        let Some(Effect::Report(_, event)) = link.effects.pop() else {
            panic!("nothing is reported")
        };
        let Event::Identified { token, .. } = *event else { panic!("the peer is not identified") };
        let (replicaset, scope, holes, accepted) = Default::default();
        let (approach, is_unsettled, is_master_former) = (Approach::Member, false, false);
        token.deliver(Ok(Permit {
            replicaset,
            approach,
            is_unsettled,
            scope,
            holes,
            accepted,
            is_master_former,
        }));
        link.settle();
        link.send_ballot();
        assert_eq!(link.take_sent()[0].header.kind, Kind::SUBSCRIBE);
        let (replicaset, replicaset_name, vclock, lineage) = Default::default();
        let answer = Subscribed { master: master(), replicaset, replicaset_name, vclock, lineage };
        link.receive(|out| answer.encode(SyncId(0), out));
        link.answer(Answer::Done);
        link.take_sent();
        link.send_heartbeat();
        assert_eq!(link.take_states(), [LinkState::Follow]);
        link.take_sent();
        link
    }

    fn send_heartbeat(&mut self) {
        let now = self.env.timestamp();
        let heartbeat = Heartbeat { timestamp: Some(now), ..Heartbeat::default() };
        self.receive(|out| heartbeat.encode(master(), SyncId(0), out));
    }

    fn send_row(&mut self, lsn: u64, size: usize) {
        let header = Header { origin: master(), lsn: Lsn(lsn), ..Header::of(Kind::INSERT) };
        let tuple = crate::proto::msgpack::serialize(&["x".repeat(size)]);
        let body =
            |out: &mut _| crate::proto::Dml::encode_tuple_body(Default::default(), &tuple, out);
        self.receive(|out| frame::put(out, &header, body));
    }

    /// Does as the Store does with the oldest batch.
    fn finish_batch(&mut self, outcome: Applied) {
        let (batch, note) = self.applied.remove(0);
        if let Applied::Written(_) = outcome {
            self.env
                .position
                .edit()
                .vclock
                .set(master(), batch.transactions.last_header().unwrap().lsn);
        }
        note(outcome);
        note(Applied::Released);
        self.settle();
    }

    fn take_states(&mut self) -> Vec<LinkState> {
        let state = |effect| match effect {
            Effect::Report(_, event) => match *event {
                Event::Changed { state, .. } => Some(state),
                _ => None,
            },
            Effect::Closed => None,
        };
        self.effects.drain(..).filter_map(state).collect()
    }

    fn take_acks(&mut self) -> Vec<u64> {
        self.take_sent()
            .iter()
            .map(|ack| Position::decode(ack).unwrap().vclock.get(master()).0)
            .collect()
    }

    fn is_connected(&mut self) -> bool {
        self.wire(|_| ()).is_some()
    }
}

#[test]
fn a_refused_connection_is_reported_and_tried_again_after_one_period() {
    let (mut link, refusal) = (Harness::connecting(), Code::SYSTEM.error("refused"));
    link.wire(|wire| wire.state = WireState::Broken(refusal.clone()));
    assert_eq!(link.take_states(), [LinkState::Disconnected(refusal)]);
    link.sleep(PERIOD / 2);
    assert!(!link.is_connected());
    link.sleep(PERIOD / 2);
    assert!(link.is_connected());
}

#[test]
fn a_row_is_acknowledged_only_once_it_is_in_the_log() {
    let mut link = Harness::following();
    link.send_row(1, 10);
    link.send_heartbeat();
    assert_eq!(link.take_acks(), [0]);
    link.finish_batch(Applied::Written(None));
    assert_eq!(link.take_acks(), [1]);
}

#[test]
fn nothing_is_read_while_the_credit_is_used_up_and_that_is_not_the_masters_silence() {
    let mut link = Harness::following();
    link.send_row(1, 5 << 20);
    for _ in 0..10 {
        link.sleep(PERIOD);
        link.take_sent();
    }
    assert_eq!((link.wire(|wire| wire.read_size), link.take_states()), (Some(0), vec![]));
    link.finish_batch(Applied::Written(None));
    assert!(link.wire(|wire| wire.read_size) > Some(0));
}

#[test]
fn a_silent_master_is_dropped_after_four_periods_and_the_store_hears_of_that() {
    let mut link = Harness::following();
    link.sleep(3 * PERIOD);
    assert!(link.told.is_empty());
    link.sleep(PERIOD);
    assert!(matches!(link.told[..], [txn::Input::Raft(RaftMessage { announcement: None, .. })]));
    assert!(
        matches!(&link.take_states()[..], [LinkState::Disconnected(it)] if it.code == Code::TIMEOUT)
    );
}

#[test]
fn the_next_attempt_waits_for_the_rows_that_the_last_has_delivered() {
    let mut link = Harness::following();
    link.send_row(1, 10);
    link.wire(|wire| wire.state = WireState::Ended);
    link.sleep(10 * PERIOD);
    assert_eq!(link.take_states(), []);
    link.finish_batch(Applied::Written(None));
    assert!(matches!(link.take_states()[..], [LinkState::Disconnected(_)]));
}

#[test]
fn a_link_that_a_row_has_stopped_stays_stopped_until_it_is_told_to_retry() {
    let (mut link, conflict) = (Harness::following(), Code::TUPLE_FOUND.error("taken"));
    link.send_row(1, 10);
    link.finish_batch(Applied::Failed(Failure::Row(conflict.clone())));
    link.sleep(100 * PERIOD);
    assert_eq!(
        (link.take_states(), link.is_connected()),
        (vec![LinkState::Stopped(conflict)], false)
    );
    link.handle(Input::RetryNow { unless_within: PERIOD });
    assert!(link.is_connected());
}
