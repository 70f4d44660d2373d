//! Sessions, and the user whose rights a fiber has.

use std::rc::Rc;

use serde::Serialize;

use super::{Natives, text};
use crate::lua::Runtime;
use crate::lua::failure::Result;
use crate::lua::fibers::Session;
use crate::lua::vm::{Lua, Slot};
use crate::proto::{self, UserId};
use crate::storage::Visibility;
use crate::storage::schema::{Access, Account, Privileges};
use crate::txn::SessionId;

fn current(runtime: &Runtime) -> Result<Rc<Session>> {
    let fiber = runtime.current_fiber()?;
    Ok(fiber.session.get_or_init(|| Session::new("background", fiber.user.get())).clone())
}

pub fn with_users<T>(
    runtime: &Runtime,
    look: impl FnOnce(&Access) -> proto::Result<T>,
) -> Result<T> {
    runtime.access(|access| access.look(|database| look(database.access(Visibility::Latest))))
}

impl Runtime {
    pub(super) fn check_almighty_in_sandbox(&self) -> Result<()> {
        let check = |users: &Access| {
            users.check_universe(users.user_of(self.scheduler.user())?, Privileges::EVERYTHING)
        };
        if self.is_trusted() { Ok(()) } else { with_users(self, check) }
    }
}

/// Finds a user by its name, or else by its id.
pub fn account_of(users: &Access, name: Option<&str>, id: Option<u32>) -> proto::Result<Account> {
    users.named(name.map_or_else(|| users.name_of(UserId(id.unwrap_or_default())), Ok)?)
}

/// Runs the function in slot 2 as `user`, with the values above it.
fn call_as(runtime: &Runtime, lua: &mut Lua, user: Account) -> Result<usize> {
    struct Restore(Rc<crate::lua::fibers::Fiber>, Account);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.user.set(self.1);
        }
    }
    let fiber = runtime.current_fiber()?;
    let _before = Restore(fiber.clone(), fiber.user.replace(user));
    lua.set_top(lua.top().max(Slot(2)));
    lua.call(Slot(2), None);
    Ok(lua.top().0 as usize - 1)
}

/// It takes a name or an id, and perhaps a function with its arguments.
fn su(runtime: &Runtime, lua: &mut Lua) -> Result<usize> {
    let (name, id) = (text(lua, 1).ok().map(String::from_utf8_lossy), super::count(lua, 1).ok());
    let (session, own) = (current(runtime)?, runtime.scheduler.user());
    let user = with_users(runtime, |users| {
        let user = account_of(users, name.as_deref(), id)?;
        // Tarantool lets any code become anybody, which an application counts on. A client's own code must not.
        if !runtime.is_trusted() && user != own && user != session.account.get() {
            users.check_universe(users.user_of(own)?, Privileges::EVERYTHING)?;
        }
        Ok(user)
    })?;
    if lua.top() > Slot(1) {
        return call_as(runtime, lua, user);
    }
    session.account.set(user);
    runtime.current_fiber()?.user.set(user);
    Ok(0)
}

#[derive(Serialize)]
struct Description {
    kind: &'static str,
    peer: Option<String>,
}

pub fn register(natives: &mut Natives) {
    natives.raw("session_id", |runtime, lua| {
        lua.push_number(current(runtime)?.id.0 as f64);
        Ok(1)
    });
    // It gives a table that lives as long as the session.
    natives.raw("session_object", |runtime, lua| {
        let session = current(runtime)?;
        if session.object.get().is_none() {
            lua.push_table(0, 0);
            _ = session.object.set(runtime.vm.keep(lua));
        }
        Ok(session.object.get().map(|object| lua.push_ref(object)).iter().len())
    });
    natives.plain("session_describe", |id: u64| {
        let runtime = Runtime::current()?;
        let own = Some(current(&runtime)?).filter(|own| own.id.0 == id);
        let found = own.or_else(|| runtime.sessions.borrow().get(&SessionId(id)).cloned());
        Ok(found.map(|it| Description {
            kind: it.kind,
            peer: it.client.as_ref().map(|client| client.address.clone()),
        }))
    });
    // It gives the id and the name of the session's user, or of the one whose rights the fiber has.
    natives.plain("session_user", |is_effective: bool| {
        let runtime = Runtime::current()?;
        let account =
            if is_effective { runtime.scheduler.user() } else { current(&runtime)?.account.get() };
        if account == Account::ADMIN {
            return Ok((UserId::ADMIN.0, "admin".into()));
        }
        with_users(&runtime, |users| {
            let id = users.user_of(account)?;
            Ok((id.0, users.name_of(id)?.to_owned()))
        })
    });
    natives.raw("su", su);
    // It takes a user's name, and a function with its arguments. It is for what that user has left to be called later.
    natives.raw("call_as", |runtime, lua| {
        let name = String::from_utf8_lossy(text(lua, 1)?);
        let user = with_users(runtime, |users| users.named(&name))?;
        call_as(runtime, lua, user)
    });
    // A trigger runs with the rights of others, and sees their rows.
    natives.plain("check_may_set_triggers", || Runtime::current()?.check_almighty_in_sandbox());
    natives.plain("password_hash", |password: String| {
        Ok(proto::auth::PasswordHash::of(&password).to_base64())
    });
    // It takes a function's name, and the function with its arguments. It checks the right, and heeds `setuid`.
    natives.raw("call_checked", |runtime, lua| {
        let name = String::from_utf8_lossy(text(lua, 1)?);
        let check = |users: &Access| {
            users.account(users.check_call(users.user_of(runtime.scheduler.user())?, &name)?)
        };
        let user = with_users(runtime, check)?;
        call_as(runtime, lua, user)
    });
    natives.raw("push", |runtime, lua| {
        let mut value = Vec::new();
        runtime.encoder(&mut value).value(lua, Slot(1))?;
        runtime.access(|access| access.push(&runtime.outbox, value)).map(|()| 0)
    });
    // The events are numbered as in `SessionEvent`.
    natives.plain("watch_sessions", |event: usize, is_watched: bool| {
        Runtime::current()?
            .session_triggers
            .get(event)
            .ok_or("there is no such event")?
            .set(is_watched);
        Ok(())
    });
}
