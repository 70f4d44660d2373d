//! `lycosa export` of a running node, or of a whole cluster.

use std::error::Error;
use std::io::Write;

use serde_json::json;

use super::{Session, Target};
use crate::diff::Replica;
use crate::proto::msgpack::EMPTY_ARRAY;
use crate::proto::{IndexId, Kind, Query, SpaceId};
use crate::sharding::schema::Kind as SchemaKind;
use crate::storage::export::{self, ExportError};
use crate::storage::schema::system;

/// The tuples that a router is asked for at once.
const PAGE: u32 = 250;

impl Target {
    /// A node gives its data of one moment. A router gives each row once, as it is when its turn comes.
    pub async fn export(
        &self,
        spaces: &[String],
        is_raw: bool,
        out: &mut impl Write,
    ) -> Result<(), Box<dyn Error>> {
        let mut session = self.open().await?;
        if session.remote.ballot().await?.shard_index.is_none() {
            let Replica { database, .. } = Replica::fetch(&self.address).await?;
            return Ok(export::export_database(&database, spaces, is_raw, out)?);
        }
        let rows = session.select_json(("_vspace", None), &json!([])).await?;
        let found = rows
            .iter()
            .filter_map(|row| Some((SpaceId(row[0].as_u64()? as u32), row[2].as_str()?)));
        let found: Vec<_> = found
            .filter(|(id, name)| !system::contains(*id) && !SchemaKind::has_table(name))
            .collect();
        if let Some(name) = spaces.iter().find(|name| found.iter().all(|(_, known)| known != name))
        {
            return Err(ExportError::NoSuchSpace(name.clone()).into());
        }
        for space in found
            .into_iter()
            .filter(|(_, name)| spaces.is_empty() || spaces.iter().any(|it| it == name))
        {
            let mut last = None;
            loop {
                let mut tuples = session.page(space.0, last.as_deref()).await?;
                for tuple in &tuples {
                    export::write_line(space, tuple, is_raw, out).map_err(ExportError::Output)?;
                }
                last = tuples.pop().filter(|_| tuples.len() + 1 == PAGE as usize);
                if last.is_none() {
                    break;
                }
            }
        }
        Ok(out.flush().map_err(ExportError::Output)?)
    }
}

impl Session {
    async fn page(&mut self, space: SpaceId, after: Option<&[u8]>) -> crate::Result<Vec<Vec<u8>>> {
        let query = Query {
            iterator: Query::ALL,
            limit: PAGE,
            ..Query::by_key(space, IndexId::PRIMARY, EMPTY_ARRAY)
        };
        self.ask(Kind::SELECT, |out| query.encode_body_after(after, out)).await
    }
}
