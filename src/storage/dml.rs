//! Carrying out one write request on one space.

use super::portability;
use super::schema::{Engine, Scope};
use super::space::{OnExisting, Space};
use super::tuple::Tuple;
use super::update::{Dialect, OnFailure, Program};
use crate::proto::msgpack::{self, Encoded};
use crate::proto::vshard::BucketId;
use crate::proto::{Code, Error, IndexId, Operations, Result, UserId, Version, Write};
use crate::storage::Author;

/// A client that asks for a write, and the limits that it is held to.
#[derive(Debug, Clone, Copy)]
pub struct Writer {
    pub user: UserId,
    pub quota: Quota,
}

#[derive(Debug, Clone, Copy)]
pub struct Quota {
    pub tuple_size: usize,
    pub memory: usize,
    pub dialect: Dialect,
    /// The oldest release among the Tarantool peers.
    pub oldest_peer: Option<Version>,
    /// It is the Sharder, which writes the tuples of buckets that are on their way.
    pub may_move_buckets: bool,
    /// It is a routed call, which this bucket's transfer waits for.
    pub held_bucket: Option<BucketId>,
}

impl Quota {
    pub const UNLIMITED: Self = Self {
        tuple_size: usize::MAX,
        memory: usize::MAX,
        dialect: Dialect::OURS,
        oldest_peer: None,
        may_move_buckets: false,
        held_bucket: None,
    };
}

#[derive(Debug, Clone, Copy)]
pub enum Source {
    Client(Writer),
    /// A row that some node has accepted already. Refusing it would only set the two apart.
    Log(Dialect),
}

impl Source {
    fn is_client(self) -> bool {
        matches!(self, Self::Client(_))
    }

    fn dialect(self) -> Dialect {
        match self {
            Self::Client(writer) => writer.quota.dialect,
            Self::Log(dialect) => dialect,
        }
    }

    /// The release that a client's write to `space` must not stop.
    #[inline]
    fn oldest_peer(self, space: &Space) -> Option<Version> {
        let Self::Client(writer) = self else { return None };
        writer.quota.oldest_peer.filter(|_| space.def.scope == Scope::Replicated)
    }

    /// Whether a key may name a tuple that has its [twin](super::index::Index::twin_of).
    #[inline]
    fn meets_twins(self, space: &Space) -> bool {
        space.may_have_twins() && self.dialect().author != Author::FirstLycosa
    }
}

/// What a request did. Both tuples are `None` if it did nothing.
#[derive(Default)]
pub struct Effect {
    pub old: Option<Tuple>,
    pub new: Option<Tuple>,
    pub record: Record,
}

/// What the log must hold so that every reader of it gets the same effect.
#[derive(Default)]
pub enum Record {
    #[default]
    Request,
    Instead(Box<Write<'static>>),
    Nop,
}

impl Record {
    fn instead(write: Write<'static>) -> Self {
        Self::Instead(write.into())
    }
}

/// On an error the space is as it was.
#[inline]
pub fn execute(space: &mut Space, write: &Write, source: Source) -> Result<Effect> {
    let name = &space.def.name;
    match (space.def.engine, source) {
        (Engine::View { .. }, _) => {
            return Err(Code::VIEW_IS_RO.error(format!("View '{name}' is read-only")));
        }
        (Engine::Inert, Source::Log(_)) => return Ok(Effect::default()),
        (Engine::Inert, _) => return Err(Error::unsupported(format_args!("writes to '{name}'"))),
        _ => {}
    }
    match write {
        Write::Insert { tuple } => {
            put(space, admit(space, tuple, source)?, OnExisting::Refuse, source)
        }
        Write::Replace { tuple } => {
            put(space, admit(space, tuple, source)?, OnExisting::Replace, source)
        }
        Write::Delete { index, key } => delete(space, *index, key, source),
        Write::DeleteIf { key, field, value } => {
            match find_if(space, key, *field, value, source)? {
                Some(_) => {
                    let index = IndexId::PRIMARY;
                    let record = Record::instead(Write::Delete { index, key: key.to_vec().into() });
                    Ok(Effect { record, ..delete(space, index, key, source)? })
                }
                None => Ok(miss(false)),
            }
        }
        Write::DeleteRange { .. } => Err(Error::unsupported("DELETE_RANGE here")),
        Write::Update { index, key, operations } => update(space, *index, key, operations, source),
        Write::Upsert { tuple, operations } => match upsert(space, tuple, operations, source) {
            // Vinyl logs an UPSERT before it has read the old tuple, and drops it later if it fails.
            Err(error)
                if space.def.engine == Engine::Vinyl
                    && matches!(source, Source::Log(_))
                    && error.code != Code::UNSUPPORTED =>
            {
                Ok(Effect::default())
            }
            effect => effect,
        },
    }
}

#[inline]
fn admit(space: &Space, tuple: &[u8], source: Source) -> Result<Tuple> {
    space.format.check(tuple)?;
    if source.is_client() {
        space.check_special(tuple)?;
    }
    if let Some(peer) = source.oldest_peer(space) {
        portability::check_tuple(peer, space, tuple)?;
    }
    match source {
        Source::Client(writer) if tuple.len() > writer.quota.tuple_size => Err(Code::MEMTX_MAX_TUPLE_SIZE.error(format!(
            "Failed to allocate {} bytes for tuple: tuple is too large. Check 'memtx_max_tuple_size' configuration option.",
            tuple.len()
        ))),
        _ => Ok(Tuple::new(tuple)),
    }
}

#[inline]
fn put(
    space: &mut Space,
    mut new: Tuple,
    on_existing: OnExisting,
    source: Source,
) -> Result<Effect> {
    let old = match source.meets_twins(space) {
        true => space.put_among_twins(&mut new, on_existing)?,
        false => space.put(&mut new, on_existing)?,
    };
    Ok(Effect { old, new: Some(new), record: Record::Request })
}

fn find_for(space: &Space, index: IndexId, key: &[u8], source: Source) -> Result<Option<Tuple>> {
    match find(space, index, key)? {
        None if source.meets_twins(space) => {
            Ok(space.index(index).ok().and_then(|index| index.twin_of(key, &|_| false)).cloned())
        }
        found => Ok(found),
    }
}

fn find_if(
    space: &Space,
    key: &[u8],
    field: u32,
    value: &[u8],
    source: Source,
) -> Result<Option<Tuple>> {
    let found = find_for(space, IndexId::PRIMARY, key, source)?;
    Ok(found.filter(|tuple| msgpack::items(tuple.bytes()).nth(field as usize) == Some(value)))
}

/// Whether the request's own key may go into the log.
fn is_loggable(space: &Space, index: IndexId, key: &[u8], source: Source) -> bool {
    index == IndexId::PRIMARY
        && source.oldest_peer(space).is_none_or(|peer| portability::takes_key(peer, space, key))
}

pub fn find(space: &Space, index: IndexId, key: &[u8]) -> Result<Option<Tuple>> {
    let Some(position) = space.position_of(index) else {
        return Ok(space.find_special(space.special_index(index)?, key)?.cloned());
    };
    let index = &space.indexes()[position];
    Ok(index.get(&index.order.exact(key)?).cloned())
}

/// The log names tuples by primary key, since a peer may lack the secondary index by then.
fn primary_key(space: &Space, tuple: &Tuple) -> Result<Encoded<'static>> {
    let order = &space.primary()?.order;
    Ok(order.position_of(order.entry(tuple)).into())
}

fn miss(is_loggable: bool) -> Effect {
    Effect { record: if is_loggable { Record::Request } else { Record::Nop }, ..Effect::default() }
}

fn delete(space: &mut Space, index: IndexId, key: &[u8], source: Source) -> Result<Effect> {
    let is_loggable = is_loggable(space, index, key, source);
    let Some(old) = find_for(space, index, key, source)? else { return Ok(miss(is_loggable)) };
    let record = match is_loggable {
        true => Record::Request,
        false => Record::instead(Write::Delete {
            index: IndexId::PRIMARY,
            key: primary_key(space, &old)?,
        }),
    };
    space.exchange(Some(&old), None);
    Ok(Effect { old: Some(old), new: None, record })
}

/// Logs the result of operations that the releases disagree on.
fn as_replace(space: &Space, tuple: Vec<u8>, source: Source) -> Result<Record> {
    if let Some(peer) = source.oldest_peer(space) {
        portability::check_defaults(peer, space, &tuple)?;
    }
    Ok(Record::instead(Write::Replace { tuple: tuple.into() }))
}

fn update(
    space: &mut Space,
    index: IndexId,
    key: &[u8],
    operations: &Operations,
    source: Source,
) -> Result<Effect> {
    let is_loggable = is_loggable(space, index, key, source);
    let Some(old) = find_for(space, index, key, source)? else { return Ok(miss(is_loggable)) };
    let updated = Program::parse(operations, &space.format)?.run(
        old.bytes(),
        &space.format,
        (OnFailure::Fail, source.dialect()),
        source.is_client(),
    )?;
    let new = admit(space, &updated.tuple, source)?;
    if !space.primary()?.have_same_key(&old, &new) {
        // If the new key is taken too, that is what Tarantool reports.
        space.check_vacant(&new)?;
        return Err(key_is_changed(space));
    }
    let record = match is_loggable {
        _ if !updated.is_portable => as_replace(space, updated.tuple, source)?,
        true => Record::Request,
        false => {
            let key = primary_key(space, &old)?;
            let Operations { list, index_base } = operations;
            let operations = Operations { list: list.to_vec().into(), index_base: *index_base };
            Record::instead(Write::Update { index: IndexId::PRIMARY, key, operations })
        }
    };
    Ok(Effect { record, ..put(space, new, OnExisting::Replace, source)? })
}

fn upsert(
    space: &mut Space,
    tuple: &[u8],
    operations: &Operations,
    source: Source,
) -> Result<Effect> {
    let fresh = admit(space, tuple, source)?;
    let primary = space.primary()?;
    let twin = || source.meets_twins(space).then(|| primary.twin_of_tuple(&fresh, &|_| false))?;
    let old = primary.get_like(&fresh).or_else(twin).cloned();
    let program = Program::parse(operations, &space.format)?;
    let Some(old) = old else {
        let record = match program.is_portable() {
            true => Record::Request,
            false => Record::instead(Write::Replace { tuple: tuple.to_vec().into() }),
        };
        return Ok(Effect { record, ..put(space, fresh, OnExisting::Refuse, source)? });
    };

    let rules = (OnFailure::Skip, source.dialect());
    let updated = program.run(old.bytes(), &space.format, rules, source.is_client())?;
    let new = admit(space, &updated.tuple, source)?;
    // Where an UPDATE would be refused for this, an UPSERT silently does nothing.
    if !space.primary()?.have_same_key(&old, &new) {
        let record = if updated.is_portable { Record::Request } else { Record::Nop };
        return Ok(Effect { record, ..Effect::default() });
    }
    let record = match updated.is_portable {
        true => Record::Request,
        false => as_replace(space, updated.tuple, source)?,
    };
    Ok(Effect { record, ..put(space, new, OnExisting::Replace, source)? })
}

pub fn key_is_changed(space: &Space) -> Error {
    Code::CANT_UPDATE_PRIMARY_KEY.error(format!(
        "Attempt to modify a tuple field which is part of primary index in space '{}'",
        space.def.name
    ))
}

/// Gives the tuple that `write` would meet and the one that it would leave, if no key were taken.
pub fn preview(
    space: &Space,
    write: &Write,
    source: Source,
) -> Result<(Option<Tuple>, Option<Tuple>)> {
    let run = |old: &Tuple, operations, on_failure| {
        let rules = (on_failure, source.dialect());
        let program = Program::parse(operations, &space.format)?;
        admit(
            space,
            &program.run(old.bytes(), &space.format, rules, source.is_client())?.tuple,
            source,
        )
    };
    match write {
        Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. } => {
            let new = admit(space, tuple, source)?;
            match (space.primary()?.get_like(&new).cloned(), write) {
                (Some(old), Write::Upsert { operations, .. }) => {
                    run(&old, operations, OnFailure::Skip).map(|new| (Some(old), Some(new)))
                }
                (old, _) => Ok((old, Some(new))),
            }
        }
        Write::Update { index, key, operations } => {
            let old = find_for(space, *index, key, source)?;
            let new = old.as_ref().map(|old| run(old, operations, OnFailure::Fail));
            Ok((old, new.transpose()?))
        }
        Write::Delete { index, key } => Ok((find_for(space, *index, key, source)?, None)),
        Write::DeleteIf { key, field, value } => {
            Ok((find_if(space, key, *field, value, source)?, None))
        }
        Write::DeleteRange { .. } => Ok((None, None)),
    }
}

/// Runs `operations` on a tuple that is in no space.
pub fn updated(
    tuple: &[u8],
    operations: &Operations,
    format: &super::format::Format,
    on_failure: OnFailure,
) -> Result<Vec<u8>> {
    let program = Program::parse(operations, format)?;
    let updated = program.run(tuple, format, (on_failure, Dialect::OURS), true)?.tuple;
    format.check(&updated).map(|()| updated)
}
