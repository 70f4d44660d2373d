//! What a leader does for the writes that other members pass to it.
//!
//! A node applies any row from a member that it follows, so that member can already write whatever it likes here. A
//! connection that is shown to come from such a member therefore acts as `admin`. The role `replication` alone is not
//! enough, since anonymous replicas and change streams have that too.

use super::BatchRun;
use crate::proto::msgpack::Encode;
use crate::proto::reply::Reply;
use crate::proto::{Code, Detail, InstanceUuid, PeerProof, Result, UserId};
use crate::storage::Visibility;
use crate::storage::schema::{Account, Privileges};
use crate::txn::data::Data;
use crate::txn::input::Peer;

impl Data {
    fn is_member(&self, instance: InstanceUuid) -> bool {
        self.database.membership(Visibility::Committed).id_of(instance).is_some()
    }

    fn check_rights(&self, account: Account, needed: Privileges) -> Result<UserId> {
        let access = self.database.access(Visibility::Latest);
        let user = access.user_of(account)?;
        access.check_universe(user, needed).map(|()| user)
    }
}

impl BatchRun<'_> {
    pub(super) fn authenticate_peer(&mut self, arguments: &[u8], reply: Reply) -> Result<()> {
        let (env, login) = (self.env, self.caller.peer.map_or(self.caller.account, |it| it.login));
        let data = self.data()?;
        data.check_rights(login, Privileges::READ)?;
        let PeerProof { instance, token, has_elections } = PeerProof::decode(arguments)?;
        let is_member = data.is_member(instance);
        let known =
            env.standing().followed.iter().find(|it| it.uuid == instance).map(|it| it.token_digest);
        let is_proven = is_member && known == Some(Some(token.digest()));
        // A member that has just started is back before the link to it is.
        let is_expected = is_member && (known.is_some() || has_elections);
        if !is_proven && is_expected && data.check_rights(login, Privileges::EVERYTHING).is_err() {
            return Err(Code::LOADING.error(format!(
                "it takes the writes of instance {instance} once it follows that; if this lasts, check its 'replication'"
            )));
        }
        self.caller.peer = is_proven.then_some(Peer { instance, login });
        self.caller.account = if is_proven { Account::ADMIN } else { login };
        reply.value(Some(Vec::new().bool(is_proven)), self.answer());
        Ok(())
    }

    /// A peer's connection goes back to the rights of its login once the reason for more has gone.
    #[inline]
    pub(super) fn review_peer(&mut self) {
        let (Some(Peer { instance, login }), Ok(data)) = (self.caller.peer, &self.data) else {
            return;
        };
        let is_followed = self.env.standing().followed.iter().any(|it| it.uuid == instance);
        if !is_followed
            || !data.is_member(instance)
            || data.check_rights(login, Privileges::READ).is_err()
        {
            (self.caller.peer, self.caller.account) = (None, login);
        }
    }

    /// Refuses a call that is meant for the leader before it can act on old data, so that its sender may repeat it elsewhere.
    pub(super) fn check_writable(&mut self) -> Result<()> {
        let read_only = |_| Code::READONLY.error("Can't modify data on a read-only instance");
        let origin = self.data().and_then(|data| data.origin().map_err(read_only));
        origin.map(drop).map_err(|refusal| refusal.with(Detail::NotRun))
    }
}
