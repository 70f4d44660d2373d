//! Taking a member out of its replica set.

use super::{Target, invalid};
use crate::proto::msgpack;
use crate::proto::status::{Link, Member};
use crate::replication::overview::ReplicasetStatus;
use crate::typed::Result;

impl Target {
    /// `wanted` is its id, name or UUID. One that is known to run stays, unless this `is_forced`.
    pub async fn remove_member(&self, wanted: &str, is_forced: bool) -> Result<()> {
        let mut session = self.open().await?;
        let info = session.status().await?;
        let is_it = |member: &&Member| {
            wanted.parse() == Ok(member.id.get())
                || wanted.parse() == Ok(member.uuid)
                || member.name.as_ref().is_some_and(|name| name.0 == wanted)
        };
        let member @ &Member { id, .. } =
            info.replication.0.values().find(is_it).ok_or_else(|| {
                invalid(format!("there is no member {wanted:?}; `lycosa status` lists them"))
            })?;
        if info.id == Some(id) {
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
            && (member.upstream.iter().chain(&member.downstream).any(Link::works) || runs().await?)
        {
            return Err(invalid(format!(
                "member {id} is connected; stop it first, or give --force"
            )));
        }
        session.delete(("_cluster", None), &msgpack::serialize(&id)).await.map(drop)
    }
}
