//! Whether a peer's request to replicate is served.

use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{Code, Error, InstanceUuid, Result, Version};
use crate::storage::files::WalMode;
use crate::storage::schema::Membership;
use crate::txn::Attachment;

/// Each relay is a thread. There are at most 31 members; the rest is for nodes that are joining.
const MAX_RELAYS: usize = 64;
/// Counted apart, so that they never keep a member out.
const MAX_ANONYMOUS_RELAYS: usize = 1024;

pub struct Master<'a> {
    pub instance: InstanceUuid,
    pub membership: &'a Membership,
    pub wal_mode: WalMode,
    pub is_anonymous: bool,
    /// It leaves some spaces out.
    pub is_partial: bool,
    /// The peers that have a relay now, and how many of them are anonymous.
    pub served: &'a [InstanceUuid],
    pub anonymous_count: usize,
    /// The peers that this node follows now.
    pub followed: &'a [InstanceUuid],
}

/// A peer that has a relay already is admitted, to take that one's place if it is dead.
pub fn admit(master: &Master, request: &Attach) -> Result<()> {
    let peer = request.instance();
    if peer == master.instance {
        return Err(Code::CONNECTION_TO_SELF.error("Connection to self"));
    }
    if peer.0.is_nil() {
        return Err(
            Code::INVALID_UUID.error("Nil UUID is reserved and can't be used in replication")
        );
    }
    if master.wal_mode == WalMode::None {
        return Err(Code::UNSUPPORTED.error("Replication does not support wal_mode = 'none', which in_memory implies; use a node that has a log"));
    }
    if master.is_partial {
        return Err(
            Code::UNSUPPORTED.error("A replica with replication_spaces does not support followers")
        );
    }
    if master.is_anonymous && !request.is_anonymous() {
        return Err(
            Code::UNSUPPORTED.error("Anonymous replica does not support non-anonymous followers")
        );
    }
    if request.is_anonymous() && master.membership.id_of(peer).is_some() {
        return Err(
            Code::PROTOCOL.error("Can't subscribe an anonymous replica having an ID assigned")
        );
    }
    if let Attach::Subscribe(subscribe) = request {
        if let (Some(ours), Some(theirs)) = (master.membership.replicaset, subscribe.replicaset)
            && ours != theirs
        {
            return Err(Error::other_replicaset(ours, theirs));
        }
        // Its registration may be on its way here from another member, so this is no final no.
        if master.membership.id_of(peer).is_none() && !subscribe.is_anonymous {
            let text = format!("Can't subscribe non-anonymous replica {peer} until join is done");
            return Err(Code::TOO_EARLY_SUBSCRIBE.error(text));
        }
    }
    // Only a dead member gives up its place.
    if let Attach::Join(join) | Attach::Register(join, _) = request
        && let Some((_, holder)) =
            join.name.as_deref().and_then(|name| master.membership.named(name))
        && holder.uuid != peer
        && [&[master.instance], master.served, master.followed].concat().contains(&holder.uuid)
    {
        return Err(holder.refuse_namesake());
    }
    let (count, limit, kind) = match request.is_anonymous() {
        true => (
            master.anonymous_count,
            MAX_ANONYMOUS_RELAYS,
            "anonymous replicas; follow one of them, or",
        ),
        false => (master.served.len() - master.anonymous_count, MAX_RELAYS, "replicas;"),
    };
    if count >= limit && !master.served.contains(&peer) {
        return Err(
            Code::LOADING.error(format!("This node already serves {limit} {kind} try again later"))
        );
    }
    Ok(())
}

pub fn duplicate() -> Error {
    Code::CFG.error(
        "Incorrect value for option 'replication': duplicate connection with the same replica UUID",
    )
}

/// Appends the last frame of a connection.
pub fn encode_refusal(
    Attachment { sync, request, .. }: &Attachment,
    error: Error,
    out: &mut Vec<u8>,
) {
    Reply { sync: *sync, schema_version: 0 }.error(&phrase_for(request, error), out);
}

/// Tarantool 2.6 stops for good at errors that pass by themselves, unless they come as "loading".
fn phrase_for(request: &Attach, error: Error) -> Error {
    let is_old = matches!(request, Attach::Subscribe(subscribe) if subscribe.version < Version::new(2, 10, 0));
    match error.code {
        Code::XLOG_GAP | Code::TOO_EARLY_SUBSCRIBE if is_old => Code::LOADING.error(error.message),
        _ => error,
    }
}
