//! Taking a backup of a node, and restoring one.

use std::path::Path;

use super::Target;
use crate::diff::Replica;
use crate::storage::files::tools::restore::{self, Goal};
use crate::storage::files::tools::{self, ToolError, backup};
use crate::typed::Position;

impl Target {
    /// Copies its files if it is a directory. Otherwise fetches the data as an anonymous replica does, into one snapshot.
    pub async fn backup(&self, out: &Path) -> Result<Position, Box<dyn std::error::Error>> {
        if self.directory.is_some() {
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

/// Without a position or a time, up to the end of the log. Gives the position reached, and the new replica set's UUID.
pub fn restore(
    source: &Path,
    position: Option<&Position>,
    time: Option<std::time::SystemTime>,
    out: &Path,
) -> Result<(Position, String), ToolError> {
    let goal = position
        .map(|position| Goal::Position(position.vclock.clone().into()))
        .or(time.map(Goal::Time));
    let restored = restore::restore(source, &goal.unwrap_or(Goal::End), out)?;
    Ok((Position::new(None, &restored.position), restored.replicaset.to_string()))
}
