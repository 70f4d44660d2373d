//! Whether a peer's JOIN or SUBSCRIBE is served.

use crate::proto::replication::Attach;
use crate::proto::{Code, Error, InstanceUuid, Result, Version};
use crate::storage::files::WalMode;
use crate::storage::schema::Membership;

/// Each relay is a thread. There are at most 31 members; the rest is for nodes that are joining.
const MAX_RELAYS: usize = 64;

pub struct Master<'a> {
    pub instance: InstanceUuid,
    pub membership: &'a Membership,
    pub wal_mode: WalMode,
    /// The peers that have a relay now.
    pub served: &'a [InstanceUuid],
}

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
        return Err(Code::UNSUPPORTED.error("Replication does not support wal_mode = 'none'"));
    }
    if let Attach::Subscribe(subscribe) = request {
        if let (Some(ours), Some(theirs)) = (master.membership.replicaset, subscribe.replicaset)
            && ours != theirs
        {
            return Err(Error::other_replicaset(ours, theirs));
        }
        // Its registration may be on its way here from another member, so this is no final no.
        if master.membership.id_of(peer).is_none() {
            let text = format!("Can't subscribe non-anonymous replica {peer} until join is done");
            return Err(Code::TOO_EARLY_SUBSCRIBE.error(text));
        }
    }
    if master.served.contains(&peer) {
        return Err(Code::CFG.error("Incorrect value for option 'replication': duplicate connection with the same replica UUID"));
    }
    if master.served.len() >= MAX_RELAYS {
        return Err(Code::LOADING
            .error(format!("This node already serves {MAX_RELAYS} replicas; try again later")));
    }
    Ok(())
}

/// Tarantool 2.6 stops for good at errors that pass by themselves, unless they come as "loading".
pub fn phrase_for(request: &Attach, error: Error) -> Error {
    let is_old = matches!(request, Attach::Subscribe(subscribe) if subscribe.version < Version::new(2, 10, 0));
    match error.code {
        Code::XLOG_GAP | Code::TOO_EARLY_SUBSCRIBE if is_old => Code::LOADING.error(error.message),
        _ => error,
    }
}
