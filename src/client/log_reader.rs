//! Following a server's log as an anonymous replica that only reads: `lycosa tail`, `lycosa diff` and the like.

use std::ops::ControlFlow;
use std::time::Duration;

use tokio::sync::watch;

use super::connection::{Connection, Inbox, Outbox};
use super::remote::Remote;
use crate::proto::replication::{Heartbeat, Position, Subscribe, Subscribed};
use crate::proto::{Error, Header, Kind, Lsn, Result, Rows, SyncId, Vclock};

/// A slow reader sees no heartbeat to answer, and the server must still hear from it.
const ACK_INTERVAL: Duration = Duration::from_millis(100);

pub struct LogReader {
    pub inbox: Inbox,
    /// These rows have come, and their transaction has not ended yet.
    pub unfinished: Rows,
    acks: watch::Sender<Position>,
}

impl LogReader {
    pub async fn subscribe(
        mut remote: Remote,
        request: &Subscribe,
        time_limit: Duration,
    ) -> Result<(Self, Subscribed)> {
        let answer = Subscribed::decode(&remote.request(|out| request.encode(out)).await?)?;
        let (acks, news) = watch::channel(Position::at(request.vclock.clone()));
        let Connection { inbox, outbox } = remote.connection;
        tokio::spawn(acknowledge(outbox, news, time_limit));
        Ok((Self { inbox, unfinished: Rows::default(), acks }, answer))
    }

    /// Gives the whole transactions that have arrived. They count even if an error comes with them.
    pub fn take(&mut self, is_wanted: impl Fn(&Header) -> bool) -> (Rows, Result<()>) {
        let visited = self.inbox.visit_buffered(|row| {
            match (row.header.kind, row.header.lsn) {
                (Kind::OK, Lsn(0)) => {
                    let number = Heartbeat::decode(row)?.round;
                    self.acks.send_modify(|ack| ack.vclock_sync = number.or(ack.vclock_sync));
                }
                (_, lsn) if lsn == Lsn(0) || !is_wanted(row.header) => {}
                _ => self.unfinished.push(row),
            }
            Ok::<_, Error>(ControlFlow::<()>::Continue(()))
        });
        (self.unfinished.take_transactions(), visited.map(drop))
    }

    /// The next acknowledgement is to have this position.
    pub fn reach(&self, vclock: &Vclock) {
        self.acks.send_if_modified(|ack| {
            ack.vclock.clone_from(vclock);
            false
        });
    }
}

/// It ends with its reader. A failure shows on the receiving side too, after the rows that came before it.
async fn acknowledge(
    mut outbox: Outbox,
    mut acks: watch::Receiver<Position>,
    time_limit: Duration,
) {
    while !matches!(tokio::time::timeout(ACK_INTERVAL, acks.changed()).await, Ok(Err(_))) {
        acks.borrow_and_update().encode(SyncId(0), &mut outbox.buffer);
        if outbox.flush(time_limit).await.is_err() {
            return;
        }
    }
}
