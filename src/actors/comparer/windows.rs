//! Comparing by plain SELECTs: single keys with any peer, and all the data with a Tarantool.
//!
//! A SELECT has no position. But if the peer had all the rows of a cut before it, and this node's log has all the peer's
//! rows after it, then a key that no row in that *window* has written must be the same in the cut and in the reply.

use std::time::{Duration, Instant};

use itertools::Itertools;

use super::WAIT;
use super::local::Local;
use super::slices::{REST_PER_WORK, Slice, count_within, not_level};
use crate::client::Remote;
use crate::diff::Cut;
use crate::proto::comparison::{Array, KeyRange};
use crate::proto::msgpack::{self, EMPTY_ARRAY, Token};
use crate::proto::{Code, Header, IndexId, Kind, Query, Result, SpaceId, SyncId, frame, reply};
use crate::replication::drift::{Bookmark, MAX_DIFFERENCES, Verdict};
use crate::storage::files::WalPosition;
use crate::storage::schema::{Engine, IndexKind, system};
use crate::storage::{Keys, Space, Touched, Tuple};

/// A page has at most so many tuples, and about so many bytes. Tarantool serves nobody else while it makes one.
const PAGE_LEN: usize = 1024;
const PAGE_SIZE: usize = 256 << 10;
const PAGES_PER_WINDOW: usize = 32;
/// So many keys are asked for at once.
const KEYS_PER_FLIGHT: usize = 256;
const BALLOT_PERIOD: Duration = Duration::from_millis(10);
/// Tarantool gives the ids from here on to spaces whose very definition is its own.
const FIRST_UNRECORDED_ID: u64 = 1 << 30;

struct Window {
    cut: Cut,
    start: WalPosition,
}

impl Window {
    async fn open(local: &Local, remote: &mut Remote) -> Result<Self> {
        let ((cut, start), deadline) = (local.open_cut().await?, Instant::now() + WAIT);
        while !remote.ballot().await?.vclock.covers(cut.vclock()) {
            if Instant::now() >= deadline {
                return Err(not_level());
            }
            tokio::time::sleep(BALLOT_PERIOD).await;
        }
        Ok(Self { cut, start })
    }

    /// Gives those of `keys` that no row has written since the window opened.
    async fn close(&self, local: &Local, remote: &mut Remote, keys: &Keys) -> Result<Keys> {
        if keys.is_empty() {
            return Ok(Keys::new());
        }
        if !local.reach(&remote.ballot().await?.vclock, WAIT).await {
            return Err(not_level());
        }
        let (mut tail, mut touched) = (local.tail_at(&self.start)?, Touched::default());
        local.note_touched(&mut tail, &self.cut, self.cut.vclock(), &mut touched)?;
        let is_quiet = |(space, key): &&(_, Box<[u8]>)| {
            self.cut.space(*space).is_some_and(|it| !touched.contains(it, key))
        };
        Ok(keys.iter().filter(is_quiet).cloned().collect())
    }

    /// Gives those of `keys` under which the peer has something else than the cut.
    async fn look_up<'a>(
        &self,
        remote: &mut Remote,
        keys: impl Iterator<Item = &'a (SpaceId, Box<[u8]>)>,
    ) -> Result<Keys> {
        let spaces = keys.filter_map(|key| Some((self.cut.space(key.0)?, key)));
        let asked =
            Vec::from_iter(spaces.filter(|(space, (_, key))| space.identify(key).is_some()));
        let mut different = Keys::new();
        for flight in asked.chunks(KEYS_PER_FLIGHT) {
            let queries =
                flight.iter().map(|(_, (id, key))| Query::by_key(*id, IndexId::PRIMARY, key));
            for ((space, key), theirs) in flight.iter().zip(select(remote, queries).await?) {
                let is_same = theirs.is_none_or(|it| {
                    it.first().map(Array::bytes) == space.get(&key.1).map(Tuple::bytes)
                });
                different.extend((!is_same).then(|| (*key).clone()));
            }
        }
        Ok(different)
    }
}

/// Gives each query's tuples. One gives `None` if the peer lacks its space or index, as the system spaces then show.
async fn select<'a>(
    remote: &mut Remote,
    queries: impl Iterator<Item = Query<'a>>,
) -> Result<Vec<Option<Vec<Array>>>> {
    let (connection, mut results) = (&mut remote.connection, Vec::new());
    for (number, query) in (0..).zip(queries) {
        let header = Header { sync: SyncId(number), ..Header::of(Kind::SELECT) };
        frame::put(&mut connection.outbox.buffer, &header, |out| query.encode_body(out));
        results.push(None);
    }
    connection.outbox.flush(super::TIMEOUT).await?;
    for _ in 0..results.len() {
        match connection.inbox.next(super::TIMEOUT).await {
            Ok(row) => {
                let tuples = msgpack::items(reply::data_of(&row.body)?).map(Array::new).collect();
                results.get_mut(row.header.sync.0 as usize).map(|slot| slot.insert(tuples));
            }
            Err(error)
                if matches!(
                    error.code,
                    Code::NO_SUCH_SPACE
                        | Code::NO_SUCH_INDEX_ID
                        | Code::KEY_PART_TYPE
                        | Code::EXACT_MATCH
                ) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(results)
}

/// A key counts as different only if two windows show it so, since Tarantool lets readers see a write before it logs that.
pub async fn verify(local: &Local, remote: &mut Remote, keys: Keys) -> Result<Verdict> {
    let (mut verdict, mut different) = (Verdict::default(), keys);
    for _ in 0..2 {
        if different.is_empty() {
            break;
        }
        let window = Window::open(local, remote).await?;
        let unequal = window.look_up(remote, different.iter()).await?;
        let quiet = window.close(local, remote, &different).await?;
        let is_gone = |(space, _): &&(SpaceId, _)| window.cut.space(*space).is_none();
        verdict.same.extend(
            (&quiet - &unequal).into_iter().chain(different.iter().filter(is_gone).cloned()),
        );
        different = &quiet & &unequal;
    }
    Ok(Verdict { different, ..verdict })
}

pub async fn compare(local: &Local, remote: &mut Remote, from: Bookmark) -> Result<Slice> {
    let (started, window) = (Instant::now(), Window::open(local, remote).await?);
    let (mut next, mut unequal) = (Some(from), Keys::new());
    for _ in 0..PAGES_PER_WINDOW {
        let Some((first, after)) = next.take() else { break };
        let holds_tuples =
            |space: &&Space| matches!(space.def.engine, Engine::Memtx | Engine::Vinyl);
        let mut spaces = window.cut.spaces().iter().filter(holds_tuples);
        let Some(space) = spaces.find(|space| space.def.id >= first && !space.indexes().is_empty())
        else {
            break;
        };
        let after =
            after.filter(|key| space.def.id == first && space.identify(key.bytes()).is_some());
        let through = compare_page(&window, remote, space, after, &mut unequal).await?;
        next = Some(
            through.map_or((SpaceId(space.def.id.0 + 1), None), |key| (space.def.id, Some(key))),
        );
    }
    let quiet = window.close(local, remote, &unequal).await?;
    drop(window);
    let different =
        verify(local, remote, quiet.into_iter().take(MAX_DIFFERENCES).collect()).await?.different;
    Ok(Slice { different, next, rest: started.elapsed() * REST_PER_WORK })
}

/// Adds the keys that differ to `unequal`. Returns the key after which the next page starts, if there is one.
async fn compare_page(
    window: &Window,
    remote: &mut Remote,
    space: &Space,
    after: Option<Array>,
    unequal: &mut Keys,
) -> Result<Option<Array>> {
    let (id, cut, limit) =
        (space.def.id, &window.cut, PAGE_LEN.min(count_within(space, PAGE_SIZE)));
    let (own, _) = cut.next_range(id, after.clone(), limit)?;
    let page = |key, limit| {
        let iterator = if key == EMPTY_ARRAY { Query::ALL } else { Query::GT };
        Query { iterator, limit, ..Query::by_key(id, IndexId::PRIMARY, key) }
    };
    let key_of =
        |tuple: &Array| Array::new(space.key_of(&Tuple::new(tuple.bytes())).unwrap_or_default());
    if space.primary()?.def.kind == IndexKind::Hash {
        // Tarantool has its own order here. But each tuple that only it has follows the start or some key of both.
        let keys = Keys::from_iter(
            cut.rows(&own, &mut 0)?.iter().map(|(key, _)| (id, key.bytes().into())),
        );
        unequal.extend(window.look_up(remote, keys.iter()).await?);
        let starts = keys
            .iter()
            .map(|(_, key)| &**key)
            .chain(after.is_none().then_some(EMPTY_ARRAY))
            .collect_vec();
        for flight in starts.chunks(KEYS_PER_FLIGHT) {
            let successors = select(remote, flight.iter().map(|key| page(key, 1))).await?;
            let unknown = successors
                .iter()
                .flatten()
                .flatten()
                .map(key_of)
                .filter(|key| space.get(key.bytes()).is_none());
            unequal.extend(unknown.map(|key| (id, key.bytes().into())));
        }
        return Ok(own.through);
    }
    let start = after.as_ref().map_or(EMPTY_ARRAY, Array::bytes);
    let Some(mut theirs) =
        select(remote, [page(start, limit as _)].into_iter()).await?.pop().flatten()
    else {
        return Ok(None);
    };
    // A peer that lacks the rest of the space must not make one page of all that.
    let through = match theirs.last() {
        Some(last) if theirs.len() == limit => Some(key_of(last)),
        last => cut.next_range(id, last.map(key_of).or(after.clone()), limit)?.0.through,
    };
    let is_unrecorded = |tuple: &Array| {
        matches!(id, system::SPACE | system::INDEX)
            && matches!(msgpack::item(tuple.bytes(), 0), Some(Token::Uint(FIRST_UNRECORDED_ID..)))
    };
    theirs.retain(|tuple| !is_unrecorded(tuple));
    let differences =
        cut.differences(&KeyRange { space: id, after, through: through.clone() }, &theirs, &mut 0)?;
    unequal.extend(differences.iter().map(|difference| (id, difference.key.bytes().into())));
    Ok(through)
}
