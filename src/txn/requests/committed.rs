//! Answering a connection's SELECTs on its own thread, from the data that the Store shows.
//!
//! The Store shows a write before it answers it. So a connection that has all its answers finds its own writes here,
//! and those of everyone who has told it about theirs. Whatever fails here is left to the Store, which makes all errors.

use std::time::Instant;

use arrayvec::ArrayVec;

use super::{MAX_REPLIES_PER_TURN, TYPICAL_REPLY_SIZE, cost, lookups};
use crate::proto::reply::Reply;
use crate::proto::{Batch, Command, Request, UserId};
use crate::storage::{Committed, Touch, WARM_BATCH};
use crate::txn::{Caller, Environment};

/// The answers to the first requests of a batch.
pub struct Reads {
    pub replies: Vec<u8>,
    pub count: usize,
    /// The next request is for the Store. Otherwise the requests, the time or the room have run out.
    pub needs_store: bool,
}

/// The Store must owe the connection no reply. Only one brief read may end after `deadline`.
pub fn read_committed(
    env: &dyn Environment,
    caller: &Caller,
    requests: &Batch,
    deadline: Instant,
) -> Reads {
    let mut reads = Reads { replies: Vec::new(), count: 0, needs_store: true };
    // The Store has yet to run the triggers for the one, and reviews the rights of the other for each batch.
    if !requests.starts_with_select() || !caller.is_admitted || caller.peer.is_some() {
        return reads;
    }
    env.resources().view.ask();
    if let Some(view) = &*env.resources().view.load()
        && let Ok(user) = view.access().user_of(caller.account)
    {
        reads.replies.reserve(requests.len() * TYPICAL_REPLY_SIZE);
        reads.needs_store =
            reads.serve_all((view, user), requests, || env.now() >= deadline).is_none();
    }
    reads
}

impl Reads {
    /// Returns `None` at the first request that it cannot answer.
    fn serve_all(
        &mut self,
        (view, user): (&Committed, UserId),
        requests: &Batch,
        is_late: impl Fn() -> bool,
    ) -> Option<()> {
        let (mut requests, mut run) = (requests.iter(), ArrayVec::<_, WARM_BATCH>::new());
        loop {
            run.clear();
            run.extend(requests.by_ref().take(WARM_BATCH));
            let found = view.get_each(user, lookups::of(&run, view.schema_version));
            let count = lookups::answer(&run, found, view.schema_version, &mut self.replies);
            self.count += count;
            let rest = &mut run[count..];
            view.warm(user, rest.iter().filter_map(|it| Touch::of(it.command.as_ref().ok()?)));
            for request in rest {
                if self.replies.len() >= MAX_REPLIES_PER_TURN {
                    return Some(());
                }
                self.serve(view, user, request)?;
                if !cost::is_quick(request) && is_late() {
                    return Some(());
                }
            }
            if requests.len() == 0 || self.replies.len() >= MAX_REPLIES_PER_TURN || is_late() {
                return Some(());
            }
        }
    }

    #[inline]
    fn serve(&mut self, view: &Committed, user: UserId, request: &mut Request) -> Option<()> {
        let Request {
            sync,
            schema_version,
            stream: None,
            names,
            command: Ok(Command::Select(select)),
        } = request
        else {
            return None;
        };
        if let Some(names) = names {
            if names.method.is_some() || names.has_wide_decimal || names.needs_writable {
                return None;
            }
            view.resolve(names, select).ok()?;
        }
        if ![0, view.schema_version].contains(schema_version) {
            return None;
        }
        let reply = Reply { sync: *sync, schema_version: view.schema_version };
        reply.try_data(&mut self.replies, |out| view.select(user, select, out)).ok()?;
        self.count += 1;
        Some(())
    }
}
