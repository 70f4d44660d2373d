//! Reading and writing spaces, and transactions. Each statement takes the ids of its space and its index first.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::{Natives, count, text};
use crate::lua::Runtime;
use crate::lua::codec::FormatId;
use crate::lua::failure::Result;
use crate::lua::vm::{Lua, Slot, Value};
use crate::proto::msgpack::{self, Encode, Reader, encoded};
use crate::proto::{
    After, Code, Dml, IndexId, Operations, Select, SequenceId, Shape, SpaceId, Write,
};
use crate::storage::schema::{Account, system};
use crate::storage::{Database, Observer, Visibility, Watch};

/// A fiber looks this often whether the build of its index is ready.
const BUILD_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A definition that has taken longer has built an index, which does not count towards the fiber's slice.
const NOTABLE_BUILD: Duration = Duration::from_millis(50);

/// Runs the read whose key is the third argument. `push` is given the array that it finds, and its position.
#[inline]
fn read(
    runtime: &Runtime,
    lua: &Lua,
    refine: impl FnOnce(&mut Select) -> Result<()>,
    push: impl FnOnce(FormatId, &[u8], Option<String>) -> Result<usize>,
) -> Result<usize> {
    let (space, index) = (SpaceId(count(lua, 1)?), IndexId(count(lua, 2)?));
    runtime.with_buffer(|key| {
        runtime.encoder(key).key(lua, Slot(3))?;
        let mut select = Select::by_key(space, index, key[..].into());
        refine(&mut select)?;
        runtime.with_buffer(|found| {
            let position =
                runtime.access(|access| access.select(runtime.scheduler.user(), &select, found))?;
            push(runtime.schema.format_of(space), found, position)
        })
    })
}

fn get(runtime: &Runtime, lua: &mut Lua) -> Result<usize> {
    let refine = |select: &mut Select| {
        select.shape = Shape::Unique;
        Ok(())
    };
    read(runtime, lua, refine, |format, found, _| {
        let mut reader = Reader::new(found);
        match reader.array() {
            Ok(0) | Err(_) => return Ok(0),
            Ok(1) => runtime.types.push_tuple(lua, format, reader.rest()),
            Ok(_) => {
                return Err(Code::MORE_THAN_ONE_TUPLE
                    .error("Get() doesn't support partial keys and non-unique indexes")
                    .into());
            }
        }
        Ok(1)
    })
}

/// After the key, it takes the iterator, the offset, the limit, where to go on, whether to give the position, and
/// whether it is a step of `pairs`.
fn select(runtime: &Runtime, lua: &mut Lua) -> Result<usize> {
    let refine = |select: &mut Select| {
        (select.iterator, select.offset, select.limit) =
            (count(lua, 4)?, count(lua, 5)?, count(lua, 6)?);
        select.after = match lua.get(Slot(7)) {
            Value::Nil | Value::Null => None,
            Value::Str(position) => Some(After::Position(position.into()).into()),
            _ => {
                let mut tuple = Vec::new();
                runtime.encoder(&mut tuple).tuple(lua, Slot(7))?;
                Some(After::Tuple(tuple).into())
            }
        };
        select.fetches_position = lua.get(Slot(8)).is_true();
        select.shape = if lua.get(Slot(9)).is_true() { Shape::Step } else { Shape::Tuples };
        Ok(())
    };
    read(runtime, lua, refine, |format, found, position| {
        let mut lua = lua.above();
        let table = lua.push_table(Reader::new(found).array().unwrap_or_default(), 0);
        for (number, tuple) in (1..).zip(msgpack::items(found)) {
            runtime.types.push_tuple(&lua, format, tuple);
            lua.set_item(table, number);
        }
        Ok(1 + position.map(|position| lua.push_str(position)).iter().len())
    })
}

/// After the key, it takes the iterator and the offset.
fn measure(runtime: &Runtime, lua: &Lua, shape: Shape) -> Result<usize> {
    let refine = |select: &mut Select| {
        (select.shape, select.iterator, select.offset) =
            (shape, count(lua, 4)?, count(lua, 5).unwrap_or_default());
        Ok(())
    };
    read(runtime, lua, refine, |_, found, _| runtime.decoder().items(lua, found))
}

/// `request` is given the encodings of the third and the fourth argument.
#[inline]
fn write(
    runtime: &Runtime,
    lua: &Lua,
    (takes_key, takes_operations): (bool, bool),
    request: impl for<'a> FnOnce(IndexId, &'a [u8], Operations<'a>) -> Write<'a>,
) -> Result<usize> {
    let (space, index) = (SpaceId(count(lua, 1)?), IndexId(count(lua, 2)?));
    runtime.with_buffer(|buffer| {
        let mut encoder = runtime.encoder(buffer);
        if takes_key { encoder.key(lua, Slot(3)) } else { encoder.tuple(lua, Slot(3)) }?;
        let len = encoder.out.len();
        if takes_operations {
            encoder.tuple(lua, Slot(4))?;
        }
        let (first, list) = buffer.split_at(len);
        // Lua counts fields from 1.
        execute(
            runtime,
            lua,
            &Dml {
                space,
                write: request(index, first, Operations { list: list.into(), index_base: 1 }),
            },
            runtime.scheduler.user(),
        )
    })
}

#[inline]
fn execute(runtime: &Runtime, lua: &Lua, dml: &Dml, user: Account) -> Result<usize> {
    runtime.check_may_write()?;
    let (format, started) =
        (runtime.schema.format_of(dml.space), system::contains(dml.space).then(Instant::now));
    let (tuple, progress) = loop {
        runtime.generation.update(|count| count + 1);
        let written = runtime.access(|access| match access.write(user, dml) {
            Err(error) if error.code == Code::SUSPENDED => Ok(None),
            written => written.map(Some),
        });
        match written? {
            Some(written) => break written,
            None => await_build(runtime)?,
        }
    };
    if let Some(spent) = started
        .map(|at| at.elapsed())
        .filter(|spent| *spent > NOTABLE_BUILD && runtime.is_trusted())
    {
        runtime.vm.interrupts.allow(runtime.vm.interrupts.allowed().saturating_add(spent));
    }
    // The copy is made first, since the slab that holds the tuple could not be compacted during the wait.
    let count =
        tuple.map(|tuple| runtime.types.push_tuple(lua, format, tuple.bytes())).iter().len();
    runtime.finish(progress).map(|()| count)
}

#[cold]
fn await_build(runtime: &Runtime) -> Result<()> {
    while runtime.access(|access| Ok(access.is_building()))? {
        runtime.park(Some(BUILD_POLL_INTERVAL))?;
    }
    Ok(())
}

/// Gives the last value, or with `is_next` the one after that.
fn sequence_value(runtime: &Runtime, id: SequenceId, is_next: bool) -> Result<Option<i64>> {
    runtime.access(|access| {
        let user = access.user(runtime.scheduler.user())?;
        access.note_seen();
        let (last, next) = access.look(|database| database.sequence_values(id, user))?;
        if is_next { next.map(Some) } else { Ok(last) }
    })
}

/// Sets the last value, or with nil forgets it. The right to the sequence is all that its user needs.
fn write_sequence(runtime: &Runtime, lua: &mut Lua) -> Result<usize> {
    let id = SequenceId(count(lua, 1)?);
    sequence_value(runtime, id, false)?;
    let (key, mut row): (Vec<u8>, Vec<u8>) =
        (encoded(|out| out.array(1).uint(id.0)), encoded(|out| out.array(2).uint(id.0)));
    runtime.encoder(&mut row).value(lua, Slot(2))?;
    let row = Some(&row[..]).filter(|_| lua.get(Slot(2)).is_true());
    execute(runtime, lua, &Dml::set(system::SEQUENCE_DATA, &key, row), Account::ADMIN).map(|_| 0)
}

fn next_number() -> u64 {
    thread_local!(static LAST: Cell<u64> = const { Cell::new(0) });
    LAST.replace(LAST.get() + 1) + 1
}

fn register_statements(natives: &mut Natives) {
    natives.raw("get", get);
    natives.raw("select", select);
    natives.raw("count", |runtime, lua| measure(runtime, lua, Shape::Count));
    natives.raw("size", |runtime, lua| measure(runtime, lua, Shape::Size));
    natives.raw("generation", |runtime, lua| {
        lua.push_number(runtime.generation.get() as f64);
        Ok(1)
    });
    natives.raw("insert", |runtime, lua| {
        write(runtime, lua, (false, false), |_, tuple, _| Write::Insert { tuple: tuple.into() })
    });
    natives.raw("replace", |runtime, lua| {
        write(runtime, lua, (false, false), |_, tuple, _| Write::Replace { tuple: tuple.into() })
    });
    natives.raw("delete", |runtime, lua| {
        write(runtime, lua, (true, false), |index, key, _| Write::Delete { index, key: key.into() })
    });
    natives.raw("update", |runtime, lua| {
        write(runtime, lua, (true, true), |index, key, operations| Write::Update {
            index,
            key: key.into(),
            operations,
        })
    });
    natives.raw("upsert", |runtime, lua| {
        write(runtime, lua, (false, true), |_, tuple, operations| Write::Upsert {
            tuple: tuple.into(),
            operations,
        })
    });
    natives.raw("truncate", |runtime, lua| {
        execute(
            runtime,
            lua,
            &Database::truncation(SpaceId(count(lua, 1)?)),
            runtime.scheduler.user(),
        )
    });
    // It takes the procedure's name, and then its arguments.
    natives.raw("run_procedure", |runtime, lua| {
        let (name, mut arguments) = (String::from_utf8_lossy(text(lua, 1)?), Vec::new());
        runtime.encoder(&mut arguments).rest(lua, Slot(2))?;
        runtime.check_may_write()?;
        runtime.generation.update(|count| count + 1);
        let hooks = runtime.host()?.env().hooks();
        let (value, progress) = runtime.access(|access| {
            access.run_procedure(runtime.scheduler.user(), &name, &arguments, hooks)
        })?;
        runtime.finish(progress)?;
        runtime.decoder().value(lua, &mut Reader::new(&value)).map(|()| 1)
    });
}

fn register_transactions(natives: &mut Natives) {
    natives.raw("begin", |runtime, lua| {
        runtime.check_may_write()?;
        runtime.access(|access| access.begin(lua.get(Slot(1)).is_true())).map(|()| 0)
    });
    // This and the next give whether the triggers of some transaction's end are due.
    natives.raw("commit", |runtime, lua| {
        runtime.check_may_write()?;
        let is_synchronous = lua.get(Slot(1)).is_true();
        runtime.generation.update(|count| count + 1);
        runtime.finish(runtime.access(|access| access.commit(is_synchronous))?)?;
        lua.push_bool(!runtime.endings.1.is_empty());
        Ok(1)
    });
    natives.raw("rollback", |runtime, lua| {
        runtime.generation.update(|count| count + 1);
        runtime.access(|access| access.roll_back())?;
        lua.push_bool(!runtime.endings.1.is_empty());
        Ok(1)
    });
    natives.raw("is_in_txn", |runtime, lua| {
        lua.push_bool(runtime.lent.with(|access| access.is_in_transaction()).unwrap_or_default());
        Ok(1)
    });
    natives.plain("savepoint", |name: Option<String>| {
        let number = next_number();
        Runtime::current()?.access(|access| access.savepoint(number, name)).map(|()| number)
    });
    natives.plain("rollback_to", |number: Option<u64>, name: Option<String>| {
        let runtime = Runtime::current()?;
        runtime.generation.update(|count| count + 1);
        let is_it = |own, own_name: Option<&str>| {
            number.map_or(own_name == name.as_deref(), |number| number == own)
        };
        runtime.access(|access| access.roll_back_to(is_it))
    });
    // It gives the id under which the end of the open transaction will be told.
    natives.plain("observe", || {
        let runtime = Runtime::current()?;
        let (id, endings) = (next_number(), runtime.endings.0.clone());
        runtime.access(|access| {
            access.observe(|| Observer::new(id, move |ending| _ = endings.send((id, ending))))
        })
    });
    // It gives that id, whether the transaction has committed, and its changes: three items for each.
    natives.raw("next_ending", |runtime, lua| {
        let Ok((id, ending)) = runtime.endings.1.try_recv() else { return Ok(0) };
        lua.push_number(id as f64);
        lua.push_bool(ending.is_committed);
        let table = lua.push_table(3 * ending.changes.len() as u32, 0);
        for (first, change) in (1..).step_by(3).zip(&ending.changes) {
            runtime.push_tuples(lua, change);
            lua.push_number(change.space.0);
            (first..first + 3).rev().for_each(|position| lua.set_item(table, position));
        }
        Ok(3)
    });
}

pub fn register(natives: &mut Natives) {
    register_statements(natives);
    register_transactions(natives);
    natives.plain("watch_space", |id: u32, before: bool, after: bool| {
        let (runtime, watch) = (Runtime::current()?, Watch { before, after });
        let mut watched = runtime.watched.borrow_mut();
        match watch.is_any() {
            true => watched.insert(SpaceId(id), watch),
            false => watched.remove(&SpaceId(id)),
        };
        Ok(())
    });
    natives.plain("sequence_value", |id: u32, is_next: bool| {
        sequence_value(&*Runtime::current()?, SequenceId(id), is_next)
    });
    natives.raw("write_sequence", write_sequence);
    // With several masters, each takes only the ids that leave its own as the remainder.
    natives.plain("id_among_masters", || {
        Runtime::current()?
            .access(|access| Ok(access.look(Database::id_among_masters).map(|id| id.get())))
    });
    // It needs no right, since a new function or sequence must differ from those that its user cannot see too.
    natives.plain("last_id", |space: u32| {
        let last_id = |database: &Database| {
            let space =
                Some(SpaceId(space)).filter(|id| [system::FUNC, system::SEQUENCE].contains(id))?;
            Reader::new(msgpack::items(database.space(space).ok()?.last()?.bytes()).next()?)
                .uint()
                .ok()
        };
        Runtime::current()?.access(|access| Ok(access.look(last_id).unwrap_or(0u32)))
    });
    natives.plain("schema_version", || {
        Runtime::current()?.access(|access| {
            Ok(access.look(|database| database.schema_version(Visibility::Latest)))
        })
    });
}
