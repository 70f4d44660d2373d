//! The data as it was at one position, for a snapshot or a join.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::schema::Scope;
use super::space::Space;
use super::tuple::Tuple;
use super::versions::Image;
use crate::proto::{Decision, Header, IndexId, Kind, SpaceId, Stamps, Vclock, Vote};

/// Counts the readers that hold old data and will let go of it. Its clones count together.
#[derive(Default, Clone)]
#[expect(clippy::redundant_allocation, reason = "the inner count is that of the leases alone")]
pub struct Readers(Arc<Arc<AtomicU64>>);

/// One of [`Readers`], for as long as it exists.
#[derive(Clone)]
pub struct Lease {
    revocations: Arc<AtomicU64>,
    revocations_at_start: u64,
}

impl Lease {
    /// Whether writes have long been waiting for old data to be freed.
    pub fn is_revoked(&self) -> bool {
        self.revocations.load(Ordering::Relaxed) != self.revocations_at_start
    }
}

impl Readers {
    pub fn lease(&self) -> Lease {
        let revocations_at_start = self.0.load(Ordering::Relaxed);
        Lease { revocations: Arc::clone(&self.0), revocations_at_start }
    }

    pub fn are_any(&self) -> bool {
        Arc::strong_count(&*self.0) > 1
    }

    pub fn revoke(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// The durable data as it was at one position, for a snapshot or a joining replica to read on
/// another thread. It costs only the tree nodes and tuples that are replaced while it is open.
#[derive(Clone)]
pub struct ReadView {
    pub vclock: Vclock,
    pub stamps: Stamps,
    pub consensus_meta: ConsensusMeta,
    pub versions: Image,
    pub(super) spaces: Vec<Space>,
    pub(super) lease: Lease,
}

/// What a snapshot or a join carries of elections and of the synchronous queue.
#[derive(Debug, Default, Clone)]
pub struct ConsensusMeta {
    pub vote: Vote,
    /// See [`Limbo::summary`](super::limbo::Limbo::summary).
    pub summary: Option<Decision>,
}

impl ConsensusMeta {
    /// None before the first election or promotion, so that Tarantool 2.6 can still read the rest.
    pub fn rows(&self) -> Vec<(Header, Vec<u8>)> {
        let (mut vote, mut summary) = (Vec::new(), Vec::new());
        self.vote.encode_body(&mut vote);
        if let Some(decision) = &self.summary {
            decision.encode_body(&mut summary);
        }
        let vote = (Header { is_local: true, ..Header::of(Kind::RAFT) }, vote);
        let summary = self.summary.as_ref().map(|decision| {
            (Header { origin: decision.owner, ..Header::of(Kind::PROMOTE) }, summary)
        });
        (self.vote != Vote::default()).then_some(vote).into_iter().chain(summary).collect()
    }
}

pub struct StoredTuple<'a> {
    pub space: SpaceId,
    pub is_local: bool,
    pub bytes: &'a [u8],
}

impl ReadView {
    /// The same tuples as the start of a new replica set, whose one member is `instance`.
    #[cfg(feature = "cli")]
    pub fn refounded(
        mut self,
        instance: crate::proto::InstanceUuid,
        replicaset: crate::proto::ReplicasetUuid,
    ) -> Self {
        use super::schema::system;
        use crate::proto::msgpack::{Encode, Token};
        for space in &mut self.spaces {
            let old: Vec<_> = match space.def.id {
                system::CLUSTER | system::SCHEMA => space.tuples().cloned().collect(),
                _ => continue,
            };
            for tuple in &old {
                match tuple.field(0) {
                    Token::Str(key @ (b"cluster" | b"replicaset_uuid")) => space.exchange(
                        Some(tuple),
                        Some(&Tuple::new(Vec::new().array(2).str(key).str(replicaset.to_string()))),
                    ),
                    _ if space.def.id == system::CLUSTER => space.exchange(Some(tuple), None),
                    _ => {}
                }
            }
            if space.def.id == system::CLUSTER {
                space.exchange(
                    None,
                    Some(&Tuple::new(Vec::new().array(2).uint(1u8).str(instance.to_string()))),
                );
            }
        }
        let (vclock, stamps, consensus_meta, versions) = Default::default();
        Self { vclock, stamps, consensus_meta, versions, ..self }
    }

    /// How many tuples a snapshot has.
    pub fn tuple_count(&self) -> usize {
        self.spaces.iter().map(Space::len).sum()
    }

    /// About how many bytes its tuples and indexes have.
    pub fn size(&self) -> u64 {
        self.spaces.iter().map(Space::memory).sum::<usize>() as u64
    }

    /// Whether writes have long been waiting for the old data in this view to be freed. A reader
    /// that a peer can stall must give up then.
    pub fn is_revoked(&self) -> bool {
        self.lease.is_revoked()
    }

    /// How many tuples a join carries.
    pub fn replicated_len(&self) -> usize {
        self.spaces.iter().filter(|space| space.def.scope != Scope::Local).map(Space::len).sum()
    }

    /// Gives the tuples in the order of a snapshot.
    pub fn tuples(&self) -> impl Iterator<Item = StoredTuple<'_>> {
        self.spaces.iter().flat_map(|space| {
            let (id, is_local) = (space.def.id, space.def.scope == Scope::Local);
            space.tuples().map(move |tuple| StoredTuple {
                space: id,
                is_local,
                bytes: tuple.bytes(),
            })
        })
    }
}

/// A walk over the replicated tuples of a view, which can pause.
pub struct ViewCursor {
    pub view: ReadView,
    space: usize,
    last: Option<Tuple>,
}

impl ViewCursor {
    pub fn new(view: ReadView) -> Self {
        Self { view, space: 0, last: None }
    }

    /// Shows `visit` the next tuples for as long as it returns true. Returns whether all have been shown.
    pub fn advance(&mut self, mut visit: impl FnMut(SpaceId, &[u8]) -> bool) -> bool {
        while let Some(space) = self.view.spaces.get(self.space) {
            if let Some(primary) =
                space.index(IndexId::PRIMARY).ok().filter(|_| space.def.scope != Scope::Local)
                && let Some(last) = primary
                    .after(self.last.as_ref())
                    .find(|tuple| !visit(space.def.id, tuple.bytes()))
            {
                self.last = Some(last.clone());
                return false;
            }
            (self.space, self.last) = (self.space + 1, None);
        }
        true
    }
}
