//! `lycosa export` of a data directory, a running node or a whole cluster, and the tuples of `lycosa select`.

use std::error::Error;
use std::io::Write;
use std::path::Path;

use itertools::Itertools;

use super::{OutputFormat, Session, Target};
use crate::diff::Replica;
use crate::proto::msgpack::EMPTY_ARRAY;
use crate::proto::{Code, IndexId, Kind, Query, SpaceId};
use crate::sharding::schema::Kind as SchemaKind;
use crate::storage::export::{self, ExportError};
use crate::storage::schema::{Scope, SpaceDef};
use crate::storage::{Selection, Space};

/// The tuples that a router is asked for at once.
const PAGE: u32 = 250;

/// What is exported, and how.
#[derive(Debug)]
pub struct Export {
    /// None stands for all user spaces.
    pub spaces: Vec<String>,
    /// How each is printed.
    pub format: OutputFormat,
}

impl Export {
    fn choose<T>(
        &self,
        mut all: Vec<T>,
        def: impl Fn(&T) -> &SpaceDef,
    ) -> Result<Vec<T>, ExportError> {
        let is_absent = |name: &&String| all.iter().all(|space| def(space).name != **name);
        if let Some(name) = self.spaces.iter().find(is_absent) {
            return Err(ExportError::NoSuchSpace(name.clone()));
        }
        all.retain(|space| self.spaces.is_empty() || self.spaces.contains(&def(space).name));
        if all.len() != 1 && matches!(self.format, OutputFormat::Objects | OutputFormat::Csv) {
            let names = all.iter().map(|space| def(space).name.clone());
            return Err(ExportError::NotOneSpace(names.collect()));
        }
        Ok(all)
    }

    fn print(&self, space: &Space, out: &mut impl Write) -> Result<(), ExportError> {
        let tuples = space.tuples().map(|tuple| tuple.bytes()).collect_vec();
        Ok(self.format.print(&space.def, &tuples, out)?)
    }

    /// It changes no file, and takes no lock.
    pub fn of_directory(
        &self,
        directory: &Path,
        force_recovery: bool,
        out: &mut impl Write,
    ) -> Result<(), ExportError> {
        let spaces = export::user_spaces(&export::recover(directory, force_recovery)?);
        let spaces = self.choose(spaces, |space| &space.def)?;
        spaces.iter().try_for_each(|space| self.print(space, out))
    }

    /// A node gives its replicated data of one moment. A router gives each row once, as it is when its turn comes.
    pub async fn of_node(&self, node: &Target, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
        let mut session = node.open().await?;
        if session.remote.ballot().await?.shard_index.is_some() {
            return self.by_selects(&mut session, PAGE, out).await;
        }
        let database = match Replica::fetch_only(&node.address, Selection::of(&self.spaces)).await {
            Ok(replica) => replica.database,
            // The user may lack the role, or the node a log. Only a space that is named cannot be left out unnoticed.
            Err(refusal) if [Code::ACCESS_DENIED, Code::UNSUPPORTED].contains(&refusal.code) => {
                if self.spaces.is_empty() {
                    let refusal = session.explain(refusal);
                    let remedy = "a whole export takes the role 'replication' and a node with a log; name the spaces with --space instead";
                    return Err(format!("{refusal}; {remedy}").into());
                }
                return self.by_selects(&mut session, u32::MAX, out).await;
            }
            Err(error) => return Err(error.into()),
        };
        for space in self.choose(export::user_spaces(&database), |space| &space.def)? {
            // A replica is not sent the rows of the others.
            match space.def.scope {
                Scope::Replicated => self.print(&space, out)?,
                Scope::Temporary if self.spaces.is_empty() => {}
                _ => self.select(&mut session, &space.def, u32::MAX, out).await?,
            }
        }
        Ok(())
    }

    async fn by_selects(
        &self,
        session: &mut Session,
        page: u32,
        out: &mut impl Write,
    ) -> Result<(), Box<dyn Error>> {
        let mut spaces = session.user_spaces().await?;
        spaces.retain(|space| !SchemaKind::has_table(&space.name));
        let spaces = match self.choose(spaces, |space| space) {
            // It may be there, and hidden from this user.
            Err(ExportError::NoSuchSpace(name)) => return Err(session.no_such_space(&name).into()),
            chosen => chosen?,
        };
        for space in spaces {
            self.select(session, &space, page, out).await?;
        }
        Ok(())
    }

    async fn select(
        &self,
        session: &mut Session,
        space: &SpaceDef,
        page: u32,
        out: &mut impl Write,
    ) -> Result<(), Box<dyn Error>> {
        let (mut tuples, mut last) = (Vec::new(), None);
        loop {
            let found = session.page(space.id, page, last.as_deref()).await?;
            last = found.last().filter(|_| found.len() == page as usize).cloned();
            tuples.extend(found);
            if last.is_none() || self.format != OutputFormat::Csv {
                self.format.print(space, &tuples, out).map_err(ExportError::Output)?;
                tuples.clear();
            }
            if last.is_none() {
                return Ok(());
            }
        }
    }
}

impl Session {
    async fn page(
        &mut self,
        space: SpaceId,
        limit: u32,
        after: Option<&[u8]>,
    ) -> crate::Result<Vec<Vec<u8>>> {
        let all = Query::by_key(space, IndexId::PRIMARY, EMPTY_ARRAY);
        let query = Query { iterator: Query::ALL, limit, ..all };
        self.ask(Kind::SELECT, |out| query.encode_body_after(after, out)).await
    }

    /// Gives the text of some tuples of a space.
    pub async fn format(
        &mut self,
        space: &str,
        tuples: &[Vec<u8>],
        format: OutputFormat,
    ) -> Result<String, Box<dyn Error>> {
        let mut text = Vec::new();
        format.print(&self.definition(space).await?.def, tuples, &mut text)?;
        Ok(String::from_utf8(text)?)
    }
}
