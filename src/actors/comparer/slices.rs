//! Comparing with a lycosa peer, a slice of the keys at a time.
//!
//! Each slice has its own pair of cuts, which live for milliseconds. So neither node holds old data for long.

use std::time::{Duration, Instant};

use super::WAIT;
use super::local::Local;
use crate::client::Remote;
use crate::diff::{self, Cut, Reconciliation, Side, SpacePair, Suspect};
use crate::proto::comparison::Query;
use crate::proto::{Code, Error, Result, SpaceId};
use crate::replication::drift::{Bookmark, MAX_DIFFERENCES};
use crate::storage::{Keys, Space};

/// A slice has at most so many tuples, and about so many bytes. Hashing them takes some 10 ms.
const SLICE_LEN: usize = 1 << 17;
const SLICE_SIZE: usize = 32 << 20;

/// The pause after a slice is this many times as long as the slice, which includes the peer's work.
pub const REST_PER_WORK: u32 = 20;

pub struct Slice {
    pub different: Keys,
    /// The last slice of a round has none.
    pub next: Option<Bookmark>,
    pub rest: Duration,
}

pub fn not_level() -> Error {
    Code::TIMEOUT.error(
        "the two do not reach a common position, so one of them does not get all rows of the other",
    )
}

/// Gives how many tuples of the space take about `size` bytes.
pub fn count_within(space: &Space, size: usize) -> usize {
    (size / (space.memory() / space.len().max(1)).max(1)).max(1)
}

/// A key counts only if it differs at two positions, since a repair or a late row may blur one.
pub async fn compare(local: &Local, remote: Remote, from: Bookmark) -> Result<(Slice, Remote)> {
    let (first, remote) = compare_once(local, remote, from.clone()).await?;
    if first.different.is_empty() {
        return Ok((first, remote));
    }
    let (second, remote) = compare_once(local, remote, from).await?;
    let (different, rest) = (&first.different & &second.different, first.rest + second.rest);
    Ok((Slice { different, rest, ..first }, remote))
}

async fn compare_once(
    local: &Local,
    mut remote: Remote,
    from: Bookmark,
) -> Result<(Slice, Remote)> {
    let (started, (mut cut, start)) = (Instant::now(), local.open_cut().await?);
    let before = cut.outline();
    let open = Query::Open { replicaset: before.replicaset, covering: before.position, wait: WAIT };
    let theirs = diff::outline(&mut remote, &open).await?;
    if theirs.position.0.covers(cut.vclock()) {
        local.advance(&mut cut, &start, &theirs.position.0, WAIT).await?;
    }
    let outlines = [cut.outline(), theirs];
    if outlines[0].position != outlines[1].position {
        return Err(not_level());
    }
    // Any other space differs in its definition, which the system spaces show.
    let spaces = SpacePair::all(&outlines).into_iter().filter(SpacePair::is_comparable);
    let (suspects, next) = plan(&cut, spaces.map(|space| space.id()), from)?;
    let (mut search, mut different) = (Reconciliation::new(suspects), Keys::new());
    let mut sides = [Side::Local(cut.into()), Side::Remote(remote.into())];
    while different.len() < MAX_DIFFERENCES
        && let Some(found) = search.next(&mut sides).await?
    {
        different.extend(found.iter().map(|it| (it.space, it.key.bytes().into())));
    }
    let [Side::Local(cut), Side::Remote(mut remote)] = sides else { unreachable!() };
    let rest = started.elapsed() * REST_PER_WORK;
    drop(cut);
    diff::call(&mut remote, crate::proto::comparison::COMPARE, &Query::Close).await?;
    Ok((Slice { different, next, rest }, *remote))
}

/// Gives the ranges of one slice, and where the next starts.
fn plan(
    cut: &Cut,
    spaces: impl Iterator<Item = SpaceId>,
    (first, mut after): Bookmark,
) -> Result<(Vec<Suspect>, Option<Bookmark>)> {
    let (mut suspects, mut share) = (Vec::new(), 1.0);
    for space in spaces.filter(|id| *id >= first).filter_map(|id| cut.space(id)) {
        let (id, whole) = (space.def.id, SLICE_LEN.min(count_within(space, SLICE_SIZE)) as f64);
        // The space may have got another kind of key since the last slice.
        let after = after.take().filter(|key| id == first && space.identify(key.bytes()).is_some());
        let (range, count) = cut.next_range(id, after, (whole * share).ceil().max(1.0) as usize)?;
        let next = range.through.clone().map(|key| (id, Some(key)));
        suspects.push(Suspect::new(range, [count as u64; 2]));
        if next.is_some() {
            return Ok((suspects, next));
        }
        share -= count as f64 / whole;
    }
    Ok((suspects, None))
}
