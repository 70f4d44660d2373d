//! Taking a backup of a node, and restoring one.

use std::path::Path;

use itertools::Itertools;

use super::Target;
use crate::diff::Replica;
use crate::proto::{Lsn, ReplicaId, Vclock};
use crate::storage::files::tools::goal::Goal;
use crate::storage::files::tools::{self, ToolError, backup, restore};
use crate::typed::Position;

impl Target {
    /// Copies its files if it is a directory, after a checkpoint if it keeps no log. Otherwise fetches the data as an anonymous replica does, into one snapshot.
    pub async fn backup(&self, out: &Path) -> Result<Position, Box<dyn std::error::Error>> {
        if self.directory.is_some() {
            // Its node need not be running.
            if self.answer().await.is_ok_and(|answer| answer.info["wal"]["mode"] == "none") {
                self.open().await?.call_json("box.snapshot", &[]).await?;
            }
            return Ok(Position::new(None, &backup::copy_files(self.label.as_ref(), out)?));
        }
        tools::check_unused(out)?;
        let instance = self.connect().await?.greeting.instance;
        let Replica { mut database, .. } = Replica::fetch(&self.address).await?;
        database.forget_vote();
        let view = database.committed_view();
        backup::write_view(instance, &view, out)?;
        Ok(Position::new(None, &view.vclock))
    }
}

/// Gives the position reached, and the new replica set's UUID.
pub fn restore(source: &Path, goal: &Goal, out: &Path) -> Result<(Position, String), ToolError> {
    let restored = restore::restore(source, goal, out)?;
    Ok((Position::new(None, &restored.position), restored.replicaset.to_string()))
}

/// Also in the form `{1: 500, 2: 7}`, which logs have.
pub fn parse_position(text: &str) -> Result<Goal, &'static str> {
    let pairs = parse_pairs(text).ok_or("write each member's id and LSN once, as in 1:500,2:7")?;
    let mut position = Vclock::default();
    pairs.into_iter().for_each(|(id, lsn)| position.set(id, lsn));
    Ok(Goal::Position(position.into()))
}

/// For the goal just before a row.
pub fn parse_row(text: &str) -> Result<Goal, &'static str> {
    match parse_pairs(text).as_deref() {
        Some(&[(origin, lsn)]) => Ok(Goal::Before(origin, lsn)),
        _ => Err("write the row's origin and LSN, as in 1:501"),
    }
}

fn parse_pairs(text: &str) -> Option<Vec<(ReplicaId, Lsn)>> {
    let text = text.trim().trim_matches(['{', '}']);
    let pair = |pair: &str| {
        let (id, lsn) = pair.split_once(':')?;
        let id = ReplicaId::members()
            .chain([ReplicaId::LOCAL])
            .find(|known| known.to_string() == id.trim())?;
        Some((id, Lsn(lsn.trim().parse().ok()?)))
    };
    let pairs: Vec<_> = text.split('@').next()?.split(',').map(pair).collect::<Option<_>>()?;
    pairs.iter().map(|(id, _)| id).all_unique().then_some(pairs)
}
