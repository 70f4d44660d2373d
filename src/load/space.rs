//! Finding, creating and dropping the space of a load, through the system spaces alone.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Layout, LoadError, Result, Server};
use crate::client::Remote;
use crate::proto::msgpack::Encoded;
use crate::proto::{self, Code, Dml, IndexId, Kind, Query, SpaceId, UserId, Write, msgpack, reply};
use crate::storage::schema::system;

const VISIBLE_SPACES: SpaceId = SpaceId(281);
const VISIBLE_USERS: SpaceId = SpaceId(305);
const BY_NAME: IndexId = IndexId(2);
/// Far above the ids that Tarantool 2.6 counts up to without looking at which are taken.
const FIRST_ID: u32 = 60_000;

/// The names mark a space as a load's own, whose rows may be overwritten.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Field {
    name: String,
    #[serde(rename = "type")]
    kind: String,
}

/// A tuple of `_space`, with its id first and its format last.
type SpaceTuple<Format> =
    (SpaceId, IgnoredAny, IgnoredAny, IgnoredAny, IgnoredAny, IgnoredAny, Format);

impl Layout {
    /// Each field's name and type, and for an indexed one whether its index is unique.
    fn fields(self) -> &'static [(&'static str, &'static str, Option<bool>)] {
        match self {
            Self::Integer => &[
                ("bench_key", "unsigned", Some(true)),
                ("bench_version", "unsigned", None),
                ("bench_text", "string", None),
            ],
            Self::String => &[
                ("bench_key", "string", Some(true)),
                ("bench_version", "unsigned", Some(false)),
                ("bench_email", "string", Some(true)),
                ("bench_text", "string", None),
            ],
        }
    }

    fn format(self) -> Vec<Field> {
        let field = |(name, kind, _): &(&str, &str, _)| Field {
            name: (*name).into(),
            kind: (*kind).into(),
        };
        self.fields().iter().map(field).collect()
    }

    /// An index has the number of its field.
    fn indexes(self) -> impl DoubleEndedIterator<Item = (usize, &'static str, &'static str, bool)> {
        let fields = self.fields().iter().enumerate();
        fields.filter_map(|(number, (name, kind, is_unique))| {
            Some((number, *name, *kind, (*is_unique)?))
        })
    }
}

fn array(values: impl Serialize) -> Encoded<'static> {
    msgpack::serialize(&values).into()
}

async fn write(client: &mut Remote, space: SpaceId, write: Write<'_>) -> proto::Result<()> {
    let dml = Dml { space, write };
    client.ask(dml.kind(), |out| dml.encode_body(out)).await.map(drop)
}

async fn query<T: DeserializeOwned>(
    client: &mut Remote,
    space: SpaceId,
    index: IndexId,
    key: impl Serialize,
) -> proto::Result<Vec<T>> {
    let key = array(key);
    let reply =
        client.ask(Kind::SELECT, |out| Query::by_key(space, index, &key).encode_body(out)).await?;
    msgpack::deserialize(reply::data_of(&reply.body)?).map_err(|error| {
        Code::INVALID_MSGPACK.error(format!("the reply has another shape than expected: {error}"))
    })
}

async fn ids(
    client: &mut Remote,
    index: IndexId,
    key: impl Serialize,
) -> proto::Result<Vec<SpaceId>> {
    let spaces: Vec<SpaceTuple<IgnoredAny>> = query(client, VISIBLE_SPACES, index, key).await?;
    Ok(spaces.into_iter().map(|space| space.0).collect())
}

pub async fn exists(server: &Server, id: SpaceId) -> Result<bool> {
    let found = ids(&mut server.connect().await?, IndexId::PRIMARY, [id]).await;
    Ok(!found.map_err(server.cannot("read the schema"))?.is_empty())
}

pub async fn find_or_create(
    server: &Server,
    name: &str,
    layout: Layout,
    is_fresh: bool,
) -> Result<SpaceId> {
    let mut client = server.connect().await?;
    let found =
        ids(&mut client, BY_NAME, [name]).await.map_err(server.cannot("read the schema"))?;
    match found.first().copied() {
        None if is_fresh => {}
        None => {
            return Err(LoadError::Request(format!(
                "this user sees no space {name:?}; fill it first, with --keep in place of --no-fill"
            )));
        }
        Some(id) => {
            let spaces = query::<SpaceTuple<Vec<Field>>>(
                &mut client,
                VISIBLE_SPACES,
                IndexId::PRIMARY,
                [id],
            )
            .await;
            if !spaces.is_ok_and(|spaces| spaces.iter().any(|space| space.6 == layout.format())) {
                return Err(LoadError::Request(format!(
                    "the space {name:?} exists, but not for this load's --keys, and is left alone; name another with --space"
                )));
            }
            if !is_fresh {
                return Ok(id);
            }
            remove(server, id, layout).await?;
        }
    }
    create(server, &mut client, name, layout).await.map_err(server.cannot("create the space"))
}

async fn create(
    server: &Server,
    client: &mut Remote,
    name: &str,
    layout: Layout,
) -> proto::Result<SpaceId> {
    let taken = ids(client, IndexId::PRIMARY, [(); 0]).await?;
    let master = client.ballot().await?.id_among_masters;
    let is_free = |id: &u32| master.is_none_or(|it| it.owns(*id)) && !taken.contains(&SpaceId(*id));
    let id = SpaceId((FIRST_ID..).find(is_free).unwrap_or_default());
    let user = [server.address.user()];
    let users: Vec<Vec<serde_json::Value>> = query(client, VISIBLE_USERS, BY_NAME, user).await?;
    let owner =
        users.first().and_then(|user| user.first()?.as_u64()).unwrap_or(UserId::GUEST.0.into());
    let tuple = array((id, owner, name, "memtx", 0, json!({}), layout.format()));
    write(client, system::SPACE, Write::Insert { tuple }).await?;
    for (number, name, kind, is_unique) in layout.indexes() {
        let tuple =
            array((id, number, name, "tree", json!({"unique": is_unique}), [(number, kind)]));
        write(client, system::INDEX, Write::Insert { tuple }).await?;
    }
    Ok(id)
}

pub async fn remove(server: &Server, id: SpaceId, layout: Layout) -> Result<()> {
    let mut client = server.connect().await?;
    let indexes = layout.indexes().rev().map(|(number, ..)| (system::INDEX, array((id, number))));
    for (space, key) in indexes.chain([(system::SPACE, array([id]))]) {
        let deleted =
            write(&mut client, space, Write::Delete { index: IndexId::PRIMARY, key }).await;
        deleted.map_err(server.cannot("drop the space"))?;
    }
    Ok(())
}
