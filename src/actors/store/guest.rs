//! Telling whether connections that have not logged in have any rights.

use actix::{Context, Handler, Message};

use super::Store;

/// Answered with `None` while the node loads, since it has no users yet.
#[derive(Message)]
#[rtype(result = "Option<bool>")]
pub struct GuestHasRights;

impl Handler<GuestHasRights> for Store {
    type Result = Option<bool>;

    fn handle(&mut self, _: GuestHasRights, _: &mut Context<Self>) -> Option<bool> {
        self.data.as_ref().map(|data| data.database.guest_has_rights())
    }
}
