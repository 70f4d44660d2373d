//! Whether a connection that has not logged in is of any use.

use super::{Database, Visibility};
use crate::proto::UserId;
use crate::proto::msgpack::Token;
use crate::storage::schema::{Privileges, system};

/// Tarantool lets every user call these.
const PUBLIC_FUNCTIONS: [&str; 2] = ["box.schema.user.info", "LUA"];

impl Database {
    /// Whether `guest` may write, read or call anything that a new node does not allow it.
    pub fn guest_has_rights(&self) -> bool {
        let (access, guest) = (self.access(Visibility::Committed), UserId::GUEST);
        let mut spaces = self.spaces().filter(|space| !system::contains(space.def.id));
        let mut functions =
            self.catalog.tuples(system::FUNC).filter_map(|function| match function.field(2) {
                Token::Str(name) => str::from_utf8(name).ok(),
                _ => None,
            });
        access.is_open_to_guest()
            || access.check_universe(guest, Privileges::READ).is_ok()
            || spaces.any(|space| access.check_space(guest, Privileges::READ, &space.def).is_ok())
            || functions.any(|name| {
                !PUBLIC_FUNCTIONS.contains(&name) && access.check_call(guest, name).is_ok()
            })
    }
}
