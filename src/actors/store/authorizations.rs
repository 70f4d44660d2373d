//! Ending a relay once its user may no longer read the log.

use tokio::sync::watch;

use super::Data;
use crate::proto::Error;
use crate::storage::Visibility;
use crate::storage::files::WalPosition;
use crate::storage::schema::{Account, Privileges};

/// A relay's right to go on.
#[derive(Debug, Clone)]
pub struct Authorization(watch::Receiver<Option<Revocation>>);

#[derive(Debug, Clone)]
pub struct Revocation {
    pub reason: Error,
    /// The end of the log when it committed. A write that began after that lies beyond it.
    pub end: WalPosition,
}

impl Authorization {
    pub fn revocation(&self) -> Option<Revocation> {
        self.0.borrow().clone()
    }

    pub fn check(&self) -> Result<(), Error> {
        self.revocation().map_or(Ok(()), |revocation| Err(revocation.reason))
    }

    pub async fn revoked(&self) {
        if self.0.clone().wait_for(Option::is_some).await.is_err() {
            std::future::pending().await
        }
    }
}

/// Those that relays hold.
#[derive(Default)]
pub struct Authorizations {
    holders: Vec<(Account, watch::Sender<Option<Revocation>>)>,
    /// The edition of the users and grants that they were last checked against.
    checked: u64,
}

impl Authorizations {
    pub fn issue(&mut self, account: Account) -> Authorization {
        let (sender, receiver) = watch::channel(None);
        self.holders.retain(|(_, sender)| !sender.is_closed());
        self.holders.push((account, sender));
        Authorization(receiver)
    }
}

impl Data {
    /// Before the writer who took a right away is answered.
    pub(super) fn review_authorizations(&mut self) {
        let (access, issued) =
            (self.database.access(Visibility::Committed), &mut self.authorizations);
        if std::mem::replace(&mut issued.checked, access.edition()) == access.edition() {
            return;
        }
        issued.holders.retain(|(account, sender)| {
            let checked =
                access.user_of(*account).and_then(|id| access.check_universe(id, Privileges::READ));
            let Err(reason) = checked else { return true };
            sender.send_replace(Some(Revocation { reason, end: self.core.position() }));
            false
        });
    }
}
