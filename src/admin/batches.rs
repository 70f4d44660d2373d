//! Sending several requests at once, on their own or as one transaction.

use std::num::NonZeroU64;

use super::{CALL_TIMEOUT, Session};
use crate::proto::{Dml, Header, Kind, Row, StreamId, frame};
use crate::typed::Result;

/// A session has one transaction at a time.
pub const STREAM: StreamId = StreamId(NonZeroU64::MIN);

/// Appends a request, with the kind of `dml` in the place of the header's.
pub fn put_write(dml: &Dml, header: Header, out: &mut Vec<u8>) {
    frame::put_with(out, |out| {
        Header { kind: dml.kind(), ..header }.encode_request(out);
        dml.encode_body(out);
    });
}

impl Session {
    /// Sends a request that has no body.
    pub(super) async fn control(&mut self, kind: Kind, stream: Option<StreamId>) -> Result<Row> {
        let mut request = Vec::new();
        frame::put_with(&mut request, |out| {
            Header { stream, ..Header::of(kind) }.encode_request(out)
        });
        self.exchange(request, 1).await
    }

    /// Reads all `count` replies, at least one. Gives the first refusal, or else the last reply.
    pub(super) async fn exchange(&mut self, requests: Vec<u8>, count: usize) -> Result<Row> {
        let replies = self.exchange_all(requests, count).await?.into_iter().map(Row::into_result);
        let reply = replies.reduce(Result::and).expect("there is at least one");
        reply.map_err(|error| self.explain(error))
    }

    pub(super) async fn exchange_all(
        &mut self,
        requests: Vec<u8>,
        count: usize,
    ) -> Result<Vec<Row>> {
        let connection = &mut self.remote.connection;
        connection.outbox.buffer = requests;
        let receive = async {
            let mut replies = Vec::with_capacity(count);
            while replies.len() < count {
                match connection.inbox.buffered_reply()? {
                    Some(reply) => replies.push(reply),
                    None => connection.inbox.fill(CALL_TIMEOUT).await?,
                }
            }
            Ok(replies)
        };
        let ((), replies) = tokio::try_join!(connection.outbox.flush(CALL_TIMEOUT), receive)?;
        Ok(replies)
    }
}
