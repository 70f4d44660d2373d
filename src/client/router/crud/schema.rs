//! `schema`, `storage_info` and `unflatten_rows`.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::time::Instant;

use super::super::catalog::{Catalog, Refusal, Table};
use super::arguments::Call;
use super::results::{Answer, Problem};
use crate::client::shards::Peer;
use crate::proto::Result;
use crate::proto::msgpack::{self, Encode, NIL, Reader, encoded};
use crate::sharding::schema::Kind;
use crate::storage::Part;
use crate::storage::schema::IndexDef;

fn describe_part(part: &Part, catalog: &Catalog) -> Json {
    let mut described = json!({
        "fieldno": part.field + 1,
        "type": part.kind.to_string(),
        "is_nullable": part.is_nullable,
        "exclude_null": part.excludes_null,
    });
    if !part.path.is_empty() {
        described["path"] = part.path.iter().join("").into();
    }
    if let Some(collation) = &part.collation {
        described["collation"] = catalog.collations.get(&collation.id).cloned().into();
    }
    described
}

/// A client need not give the bucket, and so sees its field as optional and its index not at all.
fn describe(table: &Table, catalog: &Catalog, shard_index: &str) -> Vec<u8> {
    let bucket_field = table.placement.bucket_field().ok();
    let put_field = |out: &mut Vec<u8>, (at, field): (u32, &[u8])| match Some(at) == bucket_field {
        false => _ = out.raw(field),
        true => {
            let is_kept = |(key, _): &(&[u8], &[u8])| Reader::new(key).text() != Ok("is_nullable");
            let kept: Vec<_> = msgpack::pairs(field).filter(is_kept).collect();
            let out = out.map(kept.len() + 1).str("is_nullable").bool(true);
            kept.into_iter().for_each(|(key, value)| _ = out.raw(key).raw(value));
        }
    };
    let describe_index = |index: Arc<IndexDef>| {
        let IndexDef { id, name, kind, is_unique, parts, .. } = &*index;
        let parts: Vec<_> = parts.iter().map(|part| describe_part(part, catalog)).collect();
        (
            id.0,
            json!({"id": id.0, "name": name, "type": kind.to_string(), "unique": is_unique, "parts": parts}),
        )
    };
    let indexes = table.space.index_defs().into_iter().filter(|index| index.name != shard_index);
    let indexes: BTreeMap<_, _> = indexes.map(describe_index).collect();
    encoded(|out| {
        out.map(2).str("format").array(msgpack::items(table.format()).count());
        (0..).zip(msgpack::items(table.format())).for_each(|field| put_field(out, field));
        out.str("indexes").raw(&msgpack::serialize(&indexes))
    })
}

impl Call<'_> {
    pub async fn schema(&self) -> Result<Answer> {
        let (core, name) =
            (&self.router.core, (self.arguments.raw(0) != NIL).then(|| self.space()).transpose()?);
        let index = core.cluster.load().config.shard_index.name().to_owned();
        let described = core.refresh(Instant::now()).await.map_err(Refusal::from).and_then(
            |catalog| match name {
                Some(name) => {
                    let table = catalog
                        .tables
                        .get(name)
                        .ok_or_else(|| Refusal::NoSuchSpace(name.into()))?;
                    Ok(describe(table, &catalog, &index))
                }
                None => Ok(encoded(|out| {
                    let tables: Vec<_> =
                        catalog.tables.iter().filter(|(name, _)| !Kind::has_table(name)).collect();
                    tables.iter().fold(out.map(tables.len()), |out, (name, it)| {
                        out.str(name).raw(&describe(it, &catalog, &index))
                    })
                })),
            },
        );
        Ok(Answer::alone_unless(
            described.map_err(|refusal| Problem::of("SchemaError", "schema", refusal)),
        ))
    }

    pub async fn storage_info(&self) -> Answer {
        let (cluster, timeout) =
            (self.router.core.cluster.load_full(), self.caller.options.timeout);
        let ask = |(peer, was_master): (Arc<Peer>, bool)| async move {
            let state = match peer.info(Default::default(), timeout).await {
                Ok(info) => json!({"status": "running", "is_master": info.is_master}),
                Err(fault) => {
                    json!({"status": "error", "is_master": was_master, "message": fault.to_string()})
                }
            };
            (peer.id.to_string(), state)
        };
        let mut peers = Vec::new();
        for set in cluster.sets.values() {
            peers.extend(set.peers.iter().map(|peer| ask((peer.clone(), set.is_master(peer)))));
        }
        Answer::alone(msgpack::serialize(&BTreeMap::from_iter(join_all(peers).await)))
    }

    pub fn unflatten_rows(&self) -> Result<Answer> {
        #[derive(Deserialize)]
        struct Field {
            name: String,
        }
        let format: Vec<Field> = self.arguments.get(1, "a format")?;
        let rows = self.list(0)?;
        Ok(Answer::alone(encoded(|out| {
            out.array(msgpack::items(&rows).count());
            for row in msgpack::items(&rows) {
                let fields = Vec::from_iter(format.iter().zip(msgpack::items(row)));
                fields.iter().fold(out.map(fields.len()), |out, (field, value)| {
                    out.str(&field.name).raw(value)
                });
            }
            out
        })))
    }
}
