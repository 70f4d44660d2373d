//! Ending a relay once its user may no longer read the log.

use tokio::sync::watch;

use crate::proto::Error;
use crate::storage::files::WalPosition;
use crate::storage::schema::Account;
use crate::txn::StoreCore;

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

/// The authorizations that relays hold.
#[derive(Default)]
pub struct Authorizations(Vec<(Account, watch::Sender<Option<Revocation>>)>);

impl Authorizations {
    pub fn issue(&mut self, account: Account) -> Authorization {
        let (sender, receiver) = watch::channel(None);
        self.0.retain(|(_, sender)| !sender.is_closed());
        self.0.push((account, sender));
        Authorization(receiver)
    }

    /// This must happen before the writer who took a right away is answered.
    pub fn review(&mut self, store: &StoreCore, log_end: impl Fn() -> WalPosition) {
        self.0.retain(|(account, sender)| {
            let Err(reason) = store.check_may_replicate(*account) else { return true };
            sender.send_replace(Some(Revocation { reason, end: log_end() }));
            false
        });
    }
}
