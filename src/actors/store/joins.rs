//! The Store's part in a checkpoint or in a peer's join: a view of the data, and an id.

use actix::{Context, Handler};

use super::commits::Waiter;
use super::{Purpose, Register, Store, TakeView};
use crate::actors::now;
use crate::actors::wal_writer::Rotate;
use crate::proto::Code;
use crate::storage::Visibility;

impl Handler<TakeView> for Store {
    type Result = ();

    fn handle(&mut self, TakeView { purpose, reply }: TakeView, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        if purpose == Purpose::Snapshot {
            data.core.wal.do_send(Rotate);
        }
        if purpose == Purpose::Snapshot || !data.database.has_unconfirmed() {
            data.submit(Waiter::View { view: data.database.view().into(), reply });
        } else {
            _ = reply.send(Ok(data.database.committed_view()));
        }
    }
}

impl Handler<Register> for Store {
    type Result = ();

    fn handle(&mut self, Register { join, reply }: Register, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        let origin = match data.database.limbo().is_undoing() {
            true => Err(Code::LOADING.error("The synchronous queue is changing; try again")),
            false => data.origin().map_err(Into::into),
        };
        let is_new = data.database.membership(Visibility::Committed).id_of(join.instance).is_none();
        let registered = match data.raft.rules.quorum <= data.raft.rules.members.len() {
            true => data.database.register(&join, &origin, now()),
            false => data.database.register_without_quorum(&join, &origin, now()),
        };
        if let Err(error) = registered {
            _ = reply.send(Err(error));
            return;
        }
        if is_new {
            data.welcome(join.instance);
        }
        // Tarantool cannot write its first snapshot if the join ends in an undecided transaction.
        let needs_write_barrier = data.raft.owns_queue && !join.is_lycosa;
        if needs_write_barrier {
            data.commits.begin_write_barrier();
        }
        let needs_decision = is_new || needs_write_barrier;
        data.submit(Waiter::Registered {
            needs_decision,
            position: data.core.position.clone(),
            reply,
        });
    }
}
