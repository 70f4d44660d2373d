//! Batches of several connections in one commit, and the reads that a session answers itself.

use std::time::Duration;

use super::*;

impl Node {
    /// Gives the core one request of each of several connections before it works.
    fn send_together(&mut self, requests: impl IntoIterator<Item = (Kind, Vec<u8>)>) {
        for request in requests {
            let mut batch = self.batch_of(&[request]);
            batch.caller.is_admitted = true;
            self.core.handle(Input::Execute(batch));
        }
        self.step(Input::NextTurn);
    }

    /// Gives the replies that a session finds by itself.
    fn read_alone(&mut self, requests: &[(Kind, Vec<u8>)]) -> Vec<Outcome> {
        let Execute { mut caller, requests, .. } = self.batch_of(requests);
        caller.is_admitted = true;
        let reads =
            read_committed(&*self.env, &caller, &requests, self.env.now() + Duration::from_secs(1));
        assert_eq!(reads.needs_store, reads.count < requests.len());
        self.receive(&reads.replies);
        self.take_replies()
    }

    /// The first read finds no view, and so makes the Store show one.
    fn begin_showing(&mut self) {
        assert_eq!(self.read_alone(&[all()]), []);
        self.select();
        self.replies.clear();
    }
}

fn all() -> (Kind, Vec<u8>) {
    selection(SPACE, json!([]))
}

#[test]
fn short_batches_share_one_commit_and_each_has_its_own_outcome() {
    let mut node = Node::with_space(json!({}));
    let first = node.core.data.as_ref().unwrap().commits.next_batch();
    node.send_together([insertion(1), all(), insertion(1), insertion(2)]);
    assert_eq!((node.unwritten, node.take_replies()), (Some(first), vec![Ok(json!([]))]));
    node.write_log();
    assert_eq!(node.take_replies(), [Ok(json!([[1]])), Err(Code::TUPLE_FOUND), Ok(json!([[2]]))]);

    node.send_together([insertion(3), insertion(4)]);
    node.step(Input::WriteFailed(Code::WAL_IO.error("no space left")));
    node.select();
    assert_eq!(node.take_replies(), [Err(Code::WAL_IO), Err(Code::WAL_IO), Ok(json!([[1], [2]]))]);
}

#[test]
fn a_session_finds_a_write_once_it_is_answered_and_leaves_all_else_to_the_store() {
    let mut node = Node::with_space(json!({}));
    node.pipeline(&[insertion(1)]);
    node.begin_showing();
    assert_eq!(node.read_alone(&[all()]), [Ok(json!([]))]);
    node.write_log();
    assert_eq!(node.take_replies(), [Ok(json!([[1]]))]);
    for other in [insertion(2), selection(SpaceId(999), json!([])), selection(SPACE, json!(["a"]))]
    {
        assert_eq!(node.read_alone(&[all(), other, all()]), [Ok(json!([[1]]))]);
    }
}

#[test]
fn a_session_finds_only_the_part_of_a_batch_that_a_quorum_has_confirmed() {
    let (mut node, peer) = Node::with_synchronous_space();
    node.begin_showing();
    let StoreStatus { mut vclock, synchro, .. } = node.core.status().unwrap();
    let (term, round) = (synchro.queue.term, Default::default());
    node.pipeline(&[insertion(1), insertion(2)]);
    node.write_log();
    for shown in [json!([]), json!([[1]]), json!([[1], [2]])] {
        let ack = Ack { vclock: vclock.clone(), term, queue_term: Some(term), round };
        node.step(Input::Acked(peer, Some(ack)));
        node.write_log();
        node.replies.clear();
        assert_eq!(node.read_alone(&[all()]), [Ok(shown)]);
        vclock.advance(ReplicaId::new(1).unwrap());
    }
}

#[test]
fn the_store_shows_the_data_only_for_as_long_as_sessions_read_it() {
    let mut node = Node::with_space(json!({}));
    let is_shown = |node: &Node| node.env.resources().view.load().is_some();
    for key in [1, 2] {
        assert!(!is_shown(&node));
        node.begin_showing();
        for _ in 0..30 {
            node.step(Input::HealthCheck);
            assert_eq!(
                node.read_alone(&[all()]),
                [Ok(json!(Vec::from_iter((1..key).map(|it| [it]))))]
            );
        }
        (0..11).for_each(|_| node.step(Input::HealthCheck));
        node.pipeline(&[insertion(key)]);
        node.write_log();
        node.replies.clear();
    }
}
