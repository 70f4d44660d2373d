//! Noticing that the server to which a client writes has lost the lead.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;

use super::Remote;
use super::link::{ELECTION, Link, ServerState};
use crate::config::Address;

/// A member that cannot be reached is tried again after this time.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// Returns once `server` is no longer the one to write to. A leader that hangs or is cut off cannot say so itself, so
/// the `others` are watched too.
pub async fn end_of_lead(
    server: watch::Sender<ServerState>,
    others: Vec<Address>,
    time_limit: Duration,
) {
    let is_over = |it: &ServerState| {
        it.is_disconnected
            || it.is_stopping
            || it.is_replaced
            || it.election.is_some_and(|election| election.is_ro)
    };
    let mut own = server.subscribe();
    let mut successors: FuturesUnordered<_> = others
        .into_iter()
        .map(|other| later_leader(other, server.subscribe(), time_limit))
        .collect();
    tokio::select! {
        () = async { _ = own.wait_for(is_over).await } => {}
        Some(()) = successors.next() => server.send_modify(|it| it.is_replaced = true),
    }
}

/// Returns once the member at `address` knows a leader of a later term than `current` has.
async fn later_leader(
    address: Address,
    mut current: watch::Receiver<ServerState>,
    time_limit: Duration,
) {
    _ = current.wait_for(|it| it.election.is_some()).await;
    let is_later = |other: &ServerState| {
        let elections = other.election.zip(current.borrow().election);
        elections.is_some_and(|(other, current)| other.leader != 0 && other.term > current.term)
    };
    loop {
        if let Ok(remote) = Remote::logged_in(&address, time_limit).await {
            let link = Link::watching(address.clone(), remote, time_limit, &[ELECTION]);
            let mut other = link.server.subscribe();
            if other
                .wait_for(|it| it.is_disconnected || is_later(it))
                .await
                .is_ok_and(|it| is_later(&it))
            {
                return;
            }
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
}
