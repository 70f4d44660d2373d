//! The requests of `lycosa console`. They use the node's own module `console`.

use serde::Serialize;
use serde_bytes::ByteBuf;
use serde_json::json;

use super::{CALL_TIMEOUT, Session, Target, show};
use crate::proto::{self, Code, Kind, msgpack, reply};
use crate::typed::Result;

const EVALUATE: &str = include_str!("console.lua");
/// The first that the handler gives is what all the others begin with.
const COMPLETE: &str = "local word = ...
    return unpack(require('console').completion_handler(word, 0, #word) or {}, 2)";

impl Target {
    /// It has no password.
    pub fn label(&self) -> &str {
        &self.label
    }
}

impl Session {
    /// Gives what the console prints, or nothing if the statement `may_go_on` and is unfinished. Each value that
    /// the statement pushes goes to `on_push`, as JSON.
    pub async fn evaluate(
        &mut self,
        statement: &str,
        may_go_on: bool,
        on_push: impl FnMut(String),
    ) -> Result<Option<String>> {
        Ok(self.eval_texts(EVALUATE, &(statement, may_go_on), on_push).await?.pop())
    }

    /// Gives the names that begin with `word`.
    pub async fn complete(&mut self, word: &str) -> Result<Vec<String>> {
        self.eval_texts(COMPLETE, &[word], drop).await
    }

    async fn eval_texts(
        &mut self,
        code: &str,
        arguments: &impl Serialize,
        mut on_push: impl FnMut(String),
    ) -> Result<Vec<String>> {
        let arguments = msgpack::serialize(arguments);
        let mut next =
            self.remote.ask(Kind::EVAL, |out| proto::encode_eval(code, &arguments, out)).await;
        loop {
            let row = match next {
                // The node has stopped the statement from outside, and the connection is sound.
                Err(error) if [Code::PROC_LUA, Code::MEMORY_ISSUE].contains(&error.code) => {
                    return Ok(vec![format!("---\n- error: {}\n...\n", json!(error.to_string()))]);
                }
                next => next.map_err(|error| self.explain(error))?,
            };
            let values = msgpack::items(reply::data_of(&row.body)?);
            if row.header.kind != Kind::CHUNK {
                let texts = values.filter_map(|value| msgpack::deserialize::<ByteBuf>(value).ok());
                return Ok(texts.map(|text| String::from_utf8_lossy(&text).into()).collect());
            }
            values.map(show).for_each(&mut on_push);
            next = self.remote.connection.inbox.next(CALL_TIMEOUT).await;
        }
    }
}
