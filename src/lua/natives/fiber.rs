//! Starting, waking and cancelling fibers. Channels and conditions are built on these, in Lua.

use std::rc::Rc;
use std::time::Duration;

use super::{Natives, Timeout, count};
use crate::lua::Runtime;
use crate::lua::failure::{Failure, Result};
use crate::lua::fibers::{Ended, Fiber};
use crate::lua::vm::{Lua, Slot, Value};
use crate::storage::schema::Account;
use crate::txn::scripts::{FiberId, Task};

/// The one argument is the fiber's object, which the hook is given.
fn spawn(runtime: &Runtime, lua: &mut Lua) -> Result<Rc<Fiber>> {
    lua.set_top(Slot(1));
    lua.push_copy(Slot(1));
    let object = runtime.vm.keep(lua);
    // Tarantool's fibers are `admin`. In a sandbox, that would give any client's code every right.
    let user = if runtime.is_trusted() { Account::ADMIN } else { runtime.scheduler.user() };
    let spawned = runtime.spawn(
        (user, None),
        (Task::default(), Ended::Alone),
        |runtime: &Runtime, lua: &mut Lua| {
            let function = runtime.push_hook(lua, "fiber_main")?;
            runtime
                .current_fiber()?
                .object
                .get()
                .into_iter()
                .for_each(|object| lua.push_ref(object));
            lua.call(function, Some(0));
            Ok(Vec::new())
        },
    );
    let fiber = spawned.map_err(|refused| refused.0)?;
    _ = fiber.object.set(object);
    if let Value::Table(table) = lua.get(Slot(1)) {
        lua.push_number(fiber.id.0 as f64);
        lua.set_item(table, 1);
    }
    Ok(fiber)
}

/// Pushes its object, which is made at the first call.
fn push_object(runtime: &Runtime, lua: &mut Lua, fiber: &Fiber) -> Result<usize> {
    if fiber.object.get().is_none() {
        let function = runtime.push_hook(lua, "fiber_object")?;
        lua.push_number(fiber.id.0 as f64);
        lua.call(function, Some(1));
        _ = fiber.object.set(runtime.vm.keep(lua));
    }
    Ok(fiber.object.get().map(|object| lua.push_ref(object)).iter().len())
}

fn find(runtime: &Runtime, lua: &Lua) -> Result<Option<Rc<Fiber>>> {
    let id = FiberId(count(lua, 1)?);
    // The fiber of a trigger is known to no other.
    Ok(runtime.scheduler.find(id).or(runtime.scheduler.current().filter(|fiber| fiber.id == id)))
}

fn check_cancelled(runtime: &Runtime) -> Result<()> {
    if runtime.current_fiber()?.is_cancelled.get() { Err(Failure::CANCELLED) } else { Ok(()) }
}

pub fn register(natives: &mut Natives) {
    natives.raw("fiber_new", |runtime, lua| {
        runtime.scheduler.enqueue(spawn(runtime, lua)?);
        Ok(0)
    });
    natives
        .raw("fiber_start", |runtime, lua| runtime.run_first(|| spawn(runtime, lua)).map(|()| 0));
    natives.raw("fiber_id", |runtime, lua| {
        lua.push_number(runtime.scheduler.current().map_or(0, |fiber| fiber.id.0) as f64);
        Ok(1)
    });
    natives.raw("fiber_find", |runtime, lua| {
        find(runtime, lua)?.map_or(Ok(0), |fiber| push_object(runtime, lua, &fiber))
    });
    natives.plain("fiber_switches", || {
        let all = Runtime::current()?.scheduler.all();
        Ok(Vec::from_iter(all.iter().map(|fiber| (fiber.id.0, fiber.switches.get()))))
    });
    // It gives whether the fiber was woken before the time was up.
    natives.raw("park", |runtime, lua| {
        let seconds =
            if let Value::Number(seconds) = lua.get(Slot(1)) { Some(seconds) } else { None };
        check_cancelled(runtime)?;
        let is_woken = runtime.park(Timeout::of(seconds).0)?;
        check_cancelled(runtime)?;
        lua.push_bool(is_woken);
        Ok(1)
    });
    natives.raw("wake", |runtime, lua| {
        runtime.scheduler.wake(FiberId(count(lua, 1)?));
        Ok(0)
    });
    natives.raw("cancel", |runtime, lua| {
        if let Some(fiber) = find(runtime, lua)? {
            fiber.is_cancelled.set(true);
            runtime.scheduler.wake(fiber.id);
        }
        Ok(0)
    });
    natives.raw("test_cancel", |runtime, _| check_cancelled(runtime).map(|()| 0));
    natives.plain("await_commits", || Runtime::current()?.await_commits());

    // The scope is "run", "more", "fiber" or "all".
    natives.plain("set_slice", |scope: String, Timeout(slice): Timeout, id: Option<u64>| {
        let (runtime, slice) = (Runtime::current()?, slice.unwrap_or(Duration::MAX));
        if !runtime.is_trusted() {
            return Err("a client's code cannot change its slice on a node that has no script; yield instead".into());
        }
        let (interrupts, current) = (&runtime.vm.interrupts, runtime.current_fiber()?);
        match (scope.as_str(), id.map_or(Some(current.clone()), |id| runtime.scheduler.find(FiberId(id)))) {
            ("more", _) => interrupts.allow(interrupts.allowed().saturating_add(slice)),
            ("all", _) => runtime.scheduler.slice.set(Some(slice)),
            ("fiber", Some(fiber)) => fiber.slice.set(Some(slice)),
            _ => {}
        }
        if scope != "more" && id.is_none_or(|id| id == current.id.0) {
            interrupts.allow(slice);
        }
        Ok(())
    });
}
