//! Taking a member out of its replica set.

use serde_json::Value as Json;

use super::{Target, invalid};
use crate::proto::msgpack;
use crate::replication::overview::{ReplicasetStatus, by_id, works};
use crate::typed::Result;

impl Target {
    /// `wanted` is its id, name or UUID. One that is known to run stays, unless this `is_forced`.
    pub async fn remove_member(&self, wanted: &str, is_forced: bool) -> Result<()> {
        let mut session = self.open().await?;
        let info = session.call_json("box.info", &[]).await?;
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
        // It may be linked to other members only.
        let runs = async || {
            let members = ReplicasetStatus::of(vec![self.clone()]).await?.members;
            Result::<_>::Ok(members.iter().any(|member| member.id == id && member.vclock.is_some()))
        };
        if !is_forced
            && (works(&member["upstream"]) || works(&member["downstream"]) || runs().await?)
        {
            return Err(invalid(format!(
                "member {id} is connected; stop it first, or give --force"
            )));
        }
        session.delete(("_cluster", None), &msgpack::serialize(&id)).await.map(drop)
    }
}
