//! The core on a clock that stands still, with the test in the place of the log and of the peers.

mod connections;

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::*;
use crate::consensus::{Ack, RoleChange};
use crate::proto::msgpack;
use crate::proto::{
    Batch, Dml, Header, InstanceUuid, Kind, Lsn, ReplicaId, ReplicasetUuid, Row, RowRef, Rows,
    Salt, SpaceId, Vclock, frame, reply,
};
use crate::proto::{IndexId, Query};
use crate::sim::Surroundings;
use crate::storage::schema::system;
use crate::storage::{Dialect, Loader, Sender};

const SPACE: SpaceId = SpaceId(512);
const PEER: InstanceUuid = InstanceUuid(uuid::Uuid::from_u128(2));

/// A reply's tuples, or its error code.
type Outcome = Result<Json, Code>;

struct Node {
    core: StoreCore,
    env: Arc<Surroundings>,
    /// The last batch that the log has been given, until it is written.
    unwritten: Option<BatchId>,
    replies: Vec<Outcome>,
    sessions: u64,
    /// The effects that are neither for the log nor for clients.
    others: Vec<Effect>,
}

impl Node {
    fn loading() -> Self {
        let env = Surroundings::alone();
        let core = StoreCore::new(env.clone(), Audience::Sessions);
        Self { core, env, unwritten: None, sessions: 0, replies: Vec::new(), others: Vec::new() }
    }

    fn open(&mut self) {
        let loader = Loader::bootstrap(ReplicasetUuid::random(), self.env.instance(), None);
        self.step(Input::Open(Box::new(Open {
            database: loader.finish(self.env.instance(), Vclock::default()).unwrap(),
            is_orphan: false,
            is_restored: false,
            is_anonymous: false,
            is_founder: true,
            awaits_followers: false,
            loss: None,
            default_memory: 1 << 30,
            seed: 1,
        })));
    }

    fn with_space(options: Json) -> Self {
        let mut node = Self::loading();
        node.open();
        node.insert(system::SPACE, json!([SPACE, 1, "s", "memtx", 0, options, []]));
        node.insert(system::INDEX, json!([SPACE, 0, "pk", "tree", {}, [[0, "unsigned"]]]));
        node.write_log();
        assert!(node.take_replies().iter().all(Result::is_ok));
        node
    }

    fn step(&mut self, input: Input) {
        self.core.handle(input);
        while self.core.work() {}
        let mut effects = Vec::new();
        self.core.take_effects(&mut effects);
        for effect in effects {
            match effect {
                Effect::Append(append) => self.unwritten = Some(append.batch),
                Effect::Executed(executed) => {
                    self.receive(&executed.replies);
                    if !executed.rest.is_empty() {
                        self.step(Input::Execute(Execute::new(executed.caller, executed.rest)));
                    }
                }
                Effect::Answered(_, answered) => self.receive(&answered.replies),
                other => self.others.push(other),
            }
        }
    }

    fn receive(&mut self, mut frames: &[u8]) {
        while let Some(frame) = frame::next(&mut frames, usize::MAX).unwrap() {
            let reply = Row::from_frame(frame.to_vec().into()).unwrap().into_result();
            let tuples =
                |row: Row| msgpack::deserialize(reply::data_of(&row.body).unwrap()).unwrap();
            self.replies.push(reply.map(tuples).map_err(|error| error.code));
        }
    }

    fn take_replies(&mut self) -> Vec<Outcome> {
        std::mem::take(&mut self.replies)
    }

    /// Each request comes from an operator's connection of its own.
    fn request(&mut self, kind: Kind, body: &[u8]) {
        self.pipeline(&[(kind, body.to_vec())]);
    }

    fn insert(&mut self, space: SpaceId, tuple: Json) {
        let mut body = Vec::new();
        Dml::encode_tuple_body(space, &msgpack::serialize(&tuple), &mut body);
        self.request(Kind::INSERT, &body);
    }

    /// Selects all of [`SPACE`].
    fn select(&mut self) {
        self.pipeline(&[selection(SPACE, json!([]))]);
    }

    fn write_log(&mut self) {
        while let Some(batch) = self.unwritten.take() {
            self.step(Input::Written(batch));
        }
    }

    fn configure(&mut self, name: &str, value: &str) {
        self.env.set_option(name, value);
        self.step(Input::OptionsChanged);
    }

    fn sleep_until_wakeup(&mut self) {
        self.env.clock.advance_to(self.core.next_wakeup().unwrap());
        self.step(Input::Timer);
    }

    /// It owns the synchronous queue, and needs the member that is returned for its quorum.
    fn with_synchronous_space() -> (Self, InstanceUuid) {
        let (mut node, peer) = (Self::with_space(json!({"is_sync": true})), InstanceUuid::random());
        node.step(Input::Ask(Token(1), Question::ChangeRole(RoleChange::Promote)));
        node.write_log();
        node.configure("replication_synchro_quorum", "1");
        node.insert(system::CLUSTER, json!([2, peer.to_string()]));
        node.write_log();
        node.configure("replication_synchro_quorum", "2");
        node.replies.clear();
        (node, peer)
    }

    /// Sends an INSERT of the peer with the id 2.
    fn apply(&mut self, source: (u64, u64), lsn: u64, key: u64) {
        self.send_row(source, (2, lsn), SPACE, json!([key]));
    }

    fn send_row(
        &mut self,
        (token, subscription): (u64, u64),
        (origin, lsn): (u64, u64),
        space: SpaceId,
        tuple: Json,
    ) {
        let (origin, mut transactions, mut body) =
            (ReplicaId::new(origin).unwrap(), Rows::default(), Vec::new());
        Dml::encode_tuple_body(space, &msgpack::serialize(&tuple), &mut body);
        let header = Header { origin, lsn: Lsn(lsn), ..Header::of(Kind::INSERT) };
        transactions.push(RowRef { header: &header, body: &body });
        let rows = Arrivals {
            subscription: SubscriptionId(subscription),
            sender: Sender { id: ReplicaId::new(2).unwrap(), uuid: PEER },
            transactions,
            dialect: Dialect::OURS,
            offered: Arc::default(),
        };
        self.step(Input::Apply(Token(token), rows));
    }
}

#[test]
fn a_write_is_answered_and_shown_only_once_it_is_in_the_log() {
    let mut node = Node::with_space(json!({}));
    node.insert(SPACE, json!([1]));
    node.select();
    assert_eq!(node.take_replies(), [Ok(json!([]))]);
    node.write_log();
    node.select();
    assert_eq!(node.take_replies(), [Ok(json!([[1]])), Ok(json!([[1]]))]);
}

#[test]
fn a_failed_write_undoes_every_pending_batch_and_lets_the_log_go_on() {
    let mut node = Node::with_space(json!({}));
    node.insert(SPACE, json!([1]));
    node.insert(SPACE, json!([2]));
    node.unwritten = None;
    node.step(Input::WriteFailed(Code::WAL_IO.error("no space left")));
    assert!(node.others.iter().any(|effect| matches!(effect, Effect::RolledBack)));
    node.insert(SPACE, json!([1]));
    node.write_log();
    assert_eq!(node.take_replies(), [Err(Code::WAL_IO), Err(Code::WAL_IO), Ok(json!([[1]]))]);
}

#[test]
fn writes_wait_for_room_in_the_logs_queue_and_reads_pass_them() {
    let mut node = Node::with_space(json!({}));
    node.configure("wal_queue_max_size", "1");
    node.insert(SPACE, json!([1]));
    let first = node.unwritten;
    node.insert(SPACE, json!([2]));
    node.select();
    assert_eq!((node.unwritten, node.take_replies()), (first, vec![Ok(json!([]))]));
    node.write_log();
    assert_eq!(node.take_replies(), [Ok(json!([[1]])), Ok(json!([[2]]))]);
}

#[test]
fn a_synchronous_write_is_answered_once_a_quorum_has_it_and_the_confirmation_is_in_the_log() {
    let (mut node, peer) = Node::with_synchronous_space();
    node.insert(SPACE, json!([1]));
    node.write_log();
    node.select();
    assert_eq!(node.take_replies(), [Ok(json!([]))]);

    let StoreStatus { vclock, synchro, .. } = node.core.status().unwrap();
    let term = synchro.queue.term;
    let ack = Ack { vclock, term, queue_term: Some(term), round: Default::default() };
    node.step(Input::Acked(peer, Some(ack)));
    assert_eq!(node.take_replies(), []);
    node.write_log();
    assert_eq!(node.take_replies(), [Ok(json!([[1]]))]);
}

#[test]
fn a_synchronous_write_without_a_quorum_times_out_and_is_never_shown() {
    let (mut node, _) = Node::with_synchronous_space();
    node.insert(SPACE, json!([1]));
    node.write_log();
    for _ in 0..10 {
        if node.replies.is_empty() {
            node.sleep_until_wakeup();
            node.write_log();
        }
    }
    node.select();
    assert_eq!(node.take_replies(), [Err(Code::SYNC_QUORUM_TIMEOUT), Ok(json!([]))]);
}

impl Node {
    /// [`SPACE`] has the rows `[n, n]`.
    fn with_large_space() -> Self {
        let mut node = Self::with_space(json!({}));
        for key in 0..20_000 {
            node.insert(SPACE, json!([key, key]));
        }
        node.write_log();
        node.replies.clear();
        node
    }

    fn replace(&mut self, tuple: Json) {
        let mut body = Vec::new();
        Dml::encode_tuple_body(SPACE, &msgpack::serialize(&tuple), &mut body);
        self.request(Kind::REPLACE, &body);
        self.write_log();
        self.replies.pop().unwrap().unwrap();
    }

    /// Runs the round that is due, as the worker does. `meanwhile` runs before it ends.
    fn run_build(&mut self, meanwhile: impl FnOnce(&mut Self)) -> bool {
        let mut builds = self.others.extract_if(.., |effect| matches!(effect, Effect::Build(_)));
        let Some(Effect::Build(mut build)) = builds.next() else { return false };
        drop(builds);
        build.run();
        meanwhile(self);
        self.step(Input::Built(build));
        self.write_log();
        true
    }

    fn create_unique_index(&mut self) {
        self.insert(system::INDEX, json!([SPACE, 1, "sk", "tree", {}, [[1, "unsigned"]]]));
    }
}

#[test]
fn writes_go_on_during_an_index_build_and_the_index_has_them_all() {
    for changes in [0, 10, 5000] {
        let (mut node, mut random) = (Node::with_large_space(), fastrand::Rng::with_seed(changes));
        let mut model = std::collections::BTreeMap::from_iter((0..20_000).map(|key| (key, key)));
        node.create_unique_index();
        assert_eq!(node.take_replies(), []);
        let (mut rounds, mut value) = (0, 100_000);
        while node.run_build(|node| {
            for _ in 0..changes >> (4 * rounds) {
                let key = random.u64(..30_000);
                value += 1;
                node.replace(json!([key, value]));
                model.insert(key, value);
            }
        }) {
            rounds += 1;
        }
        assert!(node.take_replies()[0].is_ok() && (rounds > 1) == (changes == 5000));
        let mut body = Vec::new();
        Query::by_key(SPACE, IndexId(1), msgpack::EMPTY_ARRAY).encode_body(&mut body);
        node.request(Kind::SELECT, &body);
        node.run_scan();
        let mut rows = Vec::from_iter(model);
        rows.sort_by_key(|(_, value)| *value);
        assert_eq!(node.take_replies(), [Ok(json!(rows))]);
    }
}

#[test]
fn a_write_during_a_build_that_does_not_fit_the_index_stands_and_the_build_fails() {
    for (tuple, code) in [(json!([7, 8]), Code::TUPLE_FOUND), (json!([7, "x"]), Code::FIELD_TYPE)] {
        let mut node = Node::with_large_space();
        node.create_unique_index();
        assert!(node.run_build(|node| node.replace(tuple)));
        assert_eq!(node.take_replies(), [Err(code)]);
        node.replace(json!([9, 8]));
    }
}

#[test]
fn statements_that_each_need_a_build_take_one_each() {
    let mut node = Node::with_large_space();
    for id in 1..=4 {
        let kind = ["unsigned", "integer", "number", "scalar"][id - 1];
        node.insert(system::INDEX, json!([SPACE, id, format!("i{id}"), "tree", {}, [[1, kind]]]));
    }
    assert_eq!((0..20).take_while(|_| node.run_build(|_| {})).count(), 4);
    assert_eq!(node.take_replies().len(), 4);
}

#[test]
fn a_build_whose_statement_is_refused_or_whose_space_is_emptied_is_not_kept() {
    let mut node = Node::with_large_space();
    node.replace(json!([7, 8]));
    node.create_unique_index();
    node.run_build(|node| node.configure("read_only", "true"));
    assert_eq!(node.take_replies(), [Err(Code::READONLY)]);
    node.configure("read_only", "false");
    node.replace(json!([7, 7]));
    node.create_unique_index();
    assert!(node.run_build(|node| node.insert(system::TRUNCATE, json!([SPACE, 1]))));
    assert!(matches!(node.take_replies()[..], [Ok(_), Ok(_)]));
}

#[test]
fn a_truncated_space_is_freed_by_the_worker_once_that_has_committed() {
    let mut node = Node::with_large_space();
    let is_freed = |node: &Node| node.others.iter().any(|effect| matches!(effect, Effect::Free(_)));
    node.insert(system::TRUNCATE, json!([SPACE, 1]));
    assert!(!is_freed(&node));
    node.write_log();
    assert!(is_freed(&node));
}

#[test]
fn a_request_waits_for_a_loading_node_but_not_for_ever() {
    let mut node = Node::loading();
    node.select();
    assert_eq!(node.take_replies(), []);
    node.sleep_until_wakeup();
    node.select();
    assert_eq!(node.take_replies(), [Err(Code::LOADING)]);
    node.open();
    assert_eq!(node.take_replies(), [Err(Code::NO_SUCH_SPACE)]);
}

#[test]
fn a_stopping_node_finishes_its_pending_writes_and_refuses_new_ones() {
    let mut node = Node::with_space(json!({}));
    let is_drained =
        |node: &Node| node.others.iter().any(|it| matches!(it, Effect::Reply(Token(7), Ok(_))));
    node.insert(SPACE, json!([1]));
    node.step(Input::Ask(Token(7), Question::Drain));
    node.insert(SPACE, json!([2]));
    assert!(!is_drained(&node));
    node.write_log();
    assert!(is_drained(&node));
    assert_eq!(node.take_replies(), [Err(Code::SYSTEM), Ok(json!([[1]]))]);
}

#[test]
fn after_a_failed_row_only_a_new_subscription_is_applied_and_every_credit_is_returned() {
    let mut node = Node::with_space(json!({}));
    node.insert(system::CLUSTER, json!([2, PEER.to_string()]));
    node.write_log();
    node.replies.clear();
    node.apply((1, 1), 1, 10);
    node.apply((2, 1), 2, 10);
    node.apply((3, 1), 2, 20);
    node.apply((4, 2), 2, 30);
    node.write_log();
    node.select();
    assert_eq!(node.take_replies(), [Ok(json!([[10], [30]]))]);
    let has = |is_so: &dyn Fn(&Effect) -> bool| node.others.iter().any(is_so);
    assert!(has(&|effect| matches!(effect, Effect::Applied(Token(2), Err(_)))));
    for token in (1..=4).map(Token) {
        assert!(has(&|effect| matches!(effect, Effect::Release(released) if *released == token)));
    }
}

#[test]
fn a_peer_is_answered_only_once_the_rows_that_it_has_lost_are_written_or_undone() {
    for (peers_lsn, is_written) in [(0, true), (0, false), (1, true)] {
        let mut node = Node::with_space(json!({}));
        node.insert(system::CLUSTER, json!([2, PEER.to_string()]));
        node.write_log();
        node.apply((1, 1), 1, 10);
        let mut vclock = Vclock::default();
        vclock.set(ReplicaId::new(2).unwrap(), Lsn(peers_lsn));
        node.step(Input::Ask(Token(9), Question::CheckPeer(PEER, vclock.into(), Accuracy::Exact)));
        let is_answered = |node: &Node| {
            node.others.iter().any(|effect| matches!(effect, Effect::Reply(Token(9), Ok(_))))
        };
        assert_eq!(is_answered(&node), peers_lsn == 1);
        if is_written {
            node.write_log();
        } else {
            node.step(Input::WriteFailed(Code::WAL_IO.error("no space left")));
        }
        assert!(is_answered(&node));
    }
}

impl Node {
    /// Sends the requests on one connection.
    fn pipeline(&mut self, requests: &[(Kind, Vec<u8>)]) {
        let batch = self.batch_of(requests);
        self.step(Input::Execute(batch));
    }

    fn batch_of(&mut self, requests: &[(Kind, Vec<u8>)]) -> Execute {
        let mut batch = Batch::default();
        for (kind, body) in requests {
            batch.push(&Header::of(*kind), body);
        }
        self.sessions += 1;
        let session = SessionId(self.sessions);
        let client = Client { session, address: "client".into(), is_operator: true };
        Execute::new(Caller::new(client, Salt([0; 32])), batch)
    }

    /// Runs the oldest scan, as a worker does. Returns whether there was one.
    fn run_scan(&mut self) -> bool {
        let at = self.others.iter().position(|effect| matches!(effect, Effect::Scan(..)));
        let Some(Effect::Scan(scan, mut executed)) = at.map(|at| self.others.remove(at)) else {
            return false;
        };
        scan.run(&mut executed);
        self.step(Input::Scanned(executed));
        true
    }
}

/// Counts the rows of [`SPACE`] from the key 1 on, which takes a walk over them.
fn long_count() -> (Kind, Vec<u8>) {
    let (mut body, arguments) = (Vec::new(), msgpack::serialize(&json!([[1], {"iterator": "GE"}])));
    crate::proto::encode_call("box.space.s:count", &arguments, &mut body);
    (Kind::CALL, body)
}

fn selection(space: SpaceId, key: Json) -> (Kind, Vec<u8>) {
    let mut body = Vec::new();
    Query::by_key(space, IndexId::PRIMARY, &msgpack::serialize(&key)).encode_body(&mut body);
    (Kind::SELECT, body)
}

fn insertion(key: u64) -> (Kind, Vec<u8>) {
    let mut body = Vec::new();
    Dml::encode_tuple_body(SPACE, &msgpack::serialize(&[key]), &mut body);
    (Kind::INSERT, body)
}

#[test]
fn a_long_read_holds_up_only_its_own_connection_and_sees_the_data_of_its_start() {
    let mut node = Node::with_large_space();
    node.pipeline(&[long_count(), insertion(30_000)]);
    node.replace(json!([40_000]));
    assert_eq!(node.take_replies(), []);
    assert!(node.run_scan());
    node.write_log();
    assert_eq!(node.take_replies(), [Ok(json!([19_999])), Ok(json!([[30_000]]))]);
}

#[test]
fn a_long_read_sees_the_earlier_writes_of_its_connection() {
    let mut node = Node::with_large_space();
    node.pipeline(&[insertion(30_000), long_count()]);
    assert!(!node.run_scan());
    node.write_log();
    assert!(node.run_scan());
    assert_eq!(node.take_replies(), [Ok(json!([[30_000]])), Ok(json!([20_000]))]);
}

#[test]
fn only_four_long_reads_run_at_a_time_and_the_others_follow() {
    let mut node = Node::with_large_space();
    for _ in 0..10 {
        node.pipeline(&[long_count()]);
    }
    assert_eq!(node.others.iter().filter(|effect| matches!(effect, Effect::Scan(..))).count(), 4);
    while node.run_scan() {}
    assert_eq!(node.take_replies(), vec![Ok(json!([19_999])); 10]);
}

#[test]
fn a_rollback_that_cannot_be_written_is_tried_again_only_after_a_pause() {
    let (mut node, _) = Node::with_synchronous_space();
    node.insert(SPACE, json!([1]));
    node.write_log();
    while node.unwritten.take().is_none() {
        node.sleep_until_wakeup();
    }
    let failed_at = node.env.now();
    node.step(Input::WriteFailed(Code::WAL_IO.error("no space left")));
    while node.unwritten.is_none() {
        node.sleep_until_wakeup();
    }
    assert_eq!(node.env.now() - failed_at, node.env.config().replication_timeout);
}

#[test]
fn a_peer_that_has_lost_some_of_this_nodes_lost_rows_too_is_waited_for_only_with_the_rest() {
    let mut node = Node::loading();
    node.open();
    for (lsn, accuracy) in [(9, Accuracy::AtLeast), (1, Accuracy::Exact)] {
        let vclock = format!("{{1: {lsn}}}").parse::<Vclock>().unwrap();
        node.step(Input::Claim(Claim::PeerHolds(PEER, vclock.into(), accuracy)));
    }
    assert!(node.core.status().unwrap().read_only.is_some());
    node.send_row((1, 1), (1, 1), system::SCHEMA, json!(["note"]));
    node.write_log();
    assert_eq!(node.core.status().unwrap().read_only, None);
}

#[test]
fn a_long_read_behind_a_hung_log_does_not_hold_up_its_connection() {
    let mut node = Node::with_large_space();
    node.pipeline(&[insertion(30_000), long_count(), (Kind::EVAL, Vec::new())]);
    node.env.resources().meters.wal_busy.set(Some(node.env.now()));
    node.step(Input::HealthCheck);
    assert_eq!(node.take_replies(), []);
    while node.replies.is_empty() {
        node.sleep_until_wakeup();
    }
    node.write_log();
    assert_eq!(node.take_replies()[1..], [Ok(json!([[30_000]])), Ok(json!([20_000]))]);
}

#[test]
fn a_read_sees_its_connections_asynchronous_write_even_while_a_later_one_waits_for_a_quorum() {
    let (mut node, _) = Node::with_synchronous_space();
    let mut note = Vec::new();
    Dml::encode_tuple_body(system::SCHEMA, &msgpack::serialize(&["note"]), &mut note);
    let read = selection(system::SCHEMA, json!(["note"]));
    node.pipeline(&[(Kind::INSERT, note), insertion(1), read, selection(SPACE, json!([]))]);
    assert_eq!(node.take_replies(), []);
    node.write_log();
    assert_eq!(node.take_replies(), [Ok(json!([["note"]])), Ok(json!([]))]);
}
