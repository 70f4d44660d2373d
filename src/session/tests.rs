//! One session, with the test in the place of its client and of the Store.

use super::*;
use crate::machine::harness::Harness;
use crate::proto::{Code, Salt};
use crate::sim::Surroundings;
use crate::txn::{Client, SessionId};

impl Harness<SessionCore> {
    fn greeted() -> Self {
        let (env, caller) = (
            Surroundings::alone(),
            Caller::new(
                Client { session: SessionId(1), address: "client".into(), is_operator: false },
                Salt([0; 32]),
            ),
        );
        let mut session = Self::new(SessionCore::new(env.instance(), Wire::default(), caller), env);
        assert_eq!(session.wire(|wire| mem::take(&mut wire.output).len()), Some(Greeting::LEN));
        session
    }

    fn send_pings(&mut self, count: usize) {
        self.receive(|out| {
            for _ in 0..count {
                frame::put(out, &Header::of(Kind::PING), |_| {});
            }
        });
    }

    /// Answers the one batch that the Store has with this many bytes, and gives its requests.
    fn execute(&mut self, reply_size: usize) -> Batch {
        let (Some(txn::Input::Execute(batch)), []) = (self.told.pop(), &self.told[..]) else {
            panic!("the Store has not exactly one batch")
        };
        let Execute { caller, requests, .. } = batch;
        let (replies, answered, rest) = (vec![0; reply_size], requests.len(), Batch::default());
        let executed =
            Executed { caller, replies, answered, calls: 0, held_size: 0, rest, attachment: None };
        self.handle(Input::Executed(executed.into()));
        requests
    }

    fn has_ended(&self) -> bool {
        matches!(self.effects.last(), Some(Effect::End(None)))
    }
}

#[test]
fn the_requests_that_come_while_a_batch_runs_make_up_the_next() {
    let mut session = Harness::greeted();
    for count in [1, 2, 3] {
        session.send_pings(count);
    }
    assert_eq!([session.execute(1).len(), session.execute(1).len()], [1, 5]);
}

#[test]
fn a_client_that_does_not_read_is_served_no_further_until_it_does() {
    let mut session = Harness::greeted();
    session.send_pings(1);
    session.send_pings(1);
    session.execute(MAX_UNSENT);
    assert_eq!((session.told.len(), session.wire(|wire| wire.read_size)), (0, Some(0)));
    session.wire(Wire::note_flushed);
    assert_eq!(session.execute(1).len(), 1);
}

#[test]
fn a_large_request_before_a_login_is_refused_with_the_remedy_and_ends_the_connection() {
    let mut session = Harness::greeted();
    session.receive(|out| _ = out.uint(MAX_REQUEST_BEFORE_LOGIN as u64 + 1));
    let error = session.execute(0).iter().next().unwrap().command.unwrap_err();
    assert!(error.code == Code::INVALID_MSGPACK && error.message.ends_with("log in first"));
    assert!(session.has_ended());
}

#[test]
fn a_stopping_node_sends_the_replies_that_it_owes_before_it_closes() {
    let mut session = Harness::greeted();
    session.send_pings(1);
    session.handle(Input::Stop);
    session.execute(1);
    assert!(!session.has_ended());
    session.wire(Wire::note_flushed);
    assert!(session.has_ended());
}

#[test]
fn requests_that_come_together_with_the_end_of_the_stream_are_still_served() {
    let mut session = Harness::greeted();
    session.driver.core.wire.state = WireState::Ended;
    session.send_pings(2);
    assert_eq!(session.execute(0).len(), 2);
    assert!(session.has_ended());
}
