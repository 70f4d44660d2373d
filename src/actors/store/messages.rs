//! How the Store takes its messages. Whatever needs no answer comes as a bare [`Input`].

use actix::prelude::*;

use super::{Store, Waiting};
use crate::actors::messages::{Apply, Ask, Connection, Transact, Watching};
use crate::session;
use crate::txn::{Health, Input, SpaceSize, StoreStatus};

impl Handler<Input> for Store {
    type Result = ();

    fn handle(&mut self, input: Input, _: &mut Context<Self>) {
        match input {
            // The batches that follow it in the mailbox may run with it.
            Input::Execute(_) => {
                self.core.handle(input);
                self.has_batches = true;
            }
            input => self.step(input),
        }
    }
}

impl Handler<Connection> for Store {
    type Result = ();

    fn handle(&mut self, Connection(id, address): Connection, _: &mut Context<Self>) {
        match address {
            Some(address) => self.sessions.insert(id, address),
            None => self.sessions.remove(&id),
        };
    }
}

impl Handler<Watching> for Store {
    type Result = ();

    fn handle(&mut self, Watching(id, key, is_watching): Watching, _: &mut Context<Self>) {
        if is_watching {
            self.watchers.entry(key).or_default().insert(id);
            // The value may have changed since the session read it.
            self.tell(id, session::Input::EventsChanged);
        } else if self.watchers.get_mut(&key).is_some_and(|all| all.remove(&id) && all.is_empty()) {
            self.watchers.remove(&key);
        }
    }
}

impl Handler<Ask> for Store {
    type Result = ();

    fn handle(&mut self, Ask(question, reply): Ask, _: &mut Context<Self>) {
        let token = self.token_for(Waiting::Question(reply));
        self.step(Input::Ask(token, question));
    }
}

impl Handler<Transact> for Store {
    type Result = ();

    fn handle(&mut self, Transact { job, reply, credit }: Transact, _: &mut Context<Self>) {
        let token = self.token_for(Waiting::Job { reply, _credit: credit });
        self.step(Input::Transact(token, job));
    }
}

impl Handler<Apply> for Store {
    type Result = ();

    fn handle(&mut self, Apply(rows, note): Apply, _: &mut Context<Self>) {
        let token = self.token_for(Waiting::Rows(note));
        self.step(Input::Apply(token, rows));
    }
}

#[derive(Message)]
#[rtype(result = "Health")]
pub struct HealthCheck;

impl Handler<HealthCheck> for Store {
    type Result = MessageResult<HealthCheck>;

    fn handle(&mut self, _: HealthCheck, _: &mut Context<Self>) -> Self::Result {
        self.step(Input::HealthCheck);
        MessageResult(self.core.health())
    }
}

/// The answer is `None` while the node loads, since it has no users yet.
#[derive(Message)]
#[rtype(result = "Option<bool>")]
pub struct GuestHasRights;

impl Handler<GuestHasRights> for Store {
    type Result = Option<bool>;

    fn handle(&mut self, _: GuestHasRights, _: &mut Context<Self>) -> Option<bool> {
        self.core.guest_has_rights()
    }
}

/// The answer is `None` while the node loads.
#[derive(Message)]
#[rtype(result = "Option<StoreStatus>")]
pub struct DescribeStore;

impl Handler<DescribeStore> for Store {
    type Result = Option<StoreStatus>;

    fn handle(&mut self, _: DescribeStore, _: &mut Context<Self>) -> Self::Result {
        self.core.status()
    }
}

/// This asks for what the HTTP routes show. The status is `None` while the node loads.
#[derive(Message)]
#[rtype(result = "(Option<StoreStatus>, Vec<SpaceSize>)")]
pub struct DescribeSpaces;

impl Handler<DescribeSpaces> for Store {
    type Result = MessageResult<DescribeSpaces>;

    fn handle(&mut self, _: DescribeSpaces, _: &mut Context<Self>) -> Self::Result {
        MessageResult((self.core.status(), self.core.space_sizes()))
    }
}
