//! Taking a member out of its replica set.

use serde_json::Value as Json;

use super::{Session, invalid};
use crate::proto::msgpack;
use crate::replication::overview::{by_id, works};
use crate::typed::Result;

impl Session {
    /// `wanted` is its id, name or UUID. One that is connected stays, unless this `is_forced`.
    pub async fn remove_member(&mut self, wanted: &str, is_forced: bool) -> Result<()> {
        let info = self.call_json("box.info", &[]).await?;
        let is_it = |(id, member): &(u64, &Json)| {
            wanted.parse() == Ok(*id) || member["uuid"] == wanted || member["name"] == wanted
        };
        let (id, member) =
            by_id(&info["replication"]).into_iter().find(is_it).ok_or_else(|| {
                invalid(format!("there is no member {wanted:?}; `lycosa status` lists them"))
            })?;
        if info["id"] == id {
            return Err(invalid(
                "a node cannot remove itself; make another one the master, and name that",
            ));
        }
        if !is_forced && (works(&member["upstream"]) || works(&member["downstream"])) {
            return Err(invalid(format!(
                "member {id} is connected; stop it first, or give --force"
            )));
        }
        self.delete(("_cluster", None), &msgpack::serialize(&id)).await.map(drop)
    }
}
