//! The Store's part in a rejoin: holding the old data still, then taking the new.

use actix::{Context, Handler, Message};
use tokio::sync::oneshot;

use super::Store;
use super::commits::Waiter;
use crate::proto::Result;
use crate::storage::{Database, Visibility};

/// No replicated row is written from now until [`Thaw`]. Answered once the last has committed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Freeze(pub oneshot::Sender<Result<()>>);

/// No row at all is written from now until [`Thaw`]. Answered with the data as that leaves it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Suspend(pub oneshot::Sender<Result<Box<Database>>>);

/// Goes on with the old data, or with new data at whose position the log is open.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Thaw(pub Option<Replacement>);

pub struct Replacement {
    pub database: Box<Database>,
    /// It may lack own rows that the old data had, so the peers must be heard anew before a write.
    pub is_forced: bool,
}

impl Handler<Freeze> for Store {
    type Result = ();

    fn handle(&mut self, Freeze(reply): Freeze, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        data.gate.is_rejoining = true;
        data.announce();
        data.submit(Waiter::Done(reply));
    }
}

impl Handler<Suspend> for Store {
    type Result = ();

    fn handle(&mut self, Suspend(reply): Suspend, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        data.is_suspended = true;
        data.submit(Waiter::Fork(reply));
    }
}

impl Handler<Thaw> for Store {
    type Result = ();

    fn handle(&mut self, Thaw(replacement): Thaw, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        if let Some(Replacement { database, is_forced }) = replacement {
            assert!(data.commits.is_empty(), "a suspended Store writes nothing");
            data.members_at_boot =
                database.membership(Visibility::Committed).others(data.core.instance);
            data.database = *database;
            data.rollbacks.of_data += 1;
            data.raft.restart(&data.database);
            data.conflicts.forget_stops();
            data.core.shipped.reset();
            if let Some(publisher) = &mut data.publisher {
                publisher.restart(&mut data.database);
            }
            data.gate.is_orphan |= is_forced;
            data.gate.retract(|_| is_forced);
        }
        (data.gate.is_rejoining, data.is_suspended) = (false, false);
        data.announce();
        self.resume();
    }
}
