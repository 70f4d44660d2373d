//! The manager's side of an anonymous replica that becomes a member.

use actix::prelude::*;
use tracing::{error, info};

use super::{RegisterAnswered, ReplicasetManager};
use crate::actors::applier::Reconnect;
use crate::actors::session::Responder;
use crate::proto::Code;
use crate::replication::registration::Registration;
use crate::storage::files::anonymous;

impl ReplicasetManager {
    /// Each link learns what to do about it when it connects again.
    pub(super) fn register(&mut self, responder: Responder, ctx: &mut Context<Self>) {
        self.awaiting_id = Some(responder);
        self.applier_handles.values().for_each(|handle| handle.applier.do_send(Reconnect));
        self.note_own_id();
        ctx.run_later(self.core.config().replication_connect_timeout, |manager, _| {
            let error = Code::TIMEOUT.error(
                "No member has registered this node yet; it keeps trying, and box.info shows why",
            );
            if let Some(responder) = manager.awaiting_id.take() {
                responder.returns(Err(&error));
            }
        });
    }

    pub(super) fn note_own_id(&mut self) {
        let is_waiting =
            self.registration != Registration::Member && !self.core.config().replication_anon;
        let Some(id) = self.own_id().filter(|_| is_waiting) else {
            return;
        };
        info!(%id, "this node is a member now");
        self.registration = Registration::Member;
        if let Err(failure) =
            self.core.directory().and_then(|directory| anonymous::store(directory, None))
        {
            error!("{failure}; the next start tries again");
        }
        if let Some(responder) = self.awaiting_id.take() {
            responder.returns(Ok(None));
        }
    }
}

impl Handler<RegisterAnswered> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, RegisterAnswered { has_id }: RegisterAnswered, _: &mut Context<Self>) {
        self.registration.answered(has_id);
    }
}
