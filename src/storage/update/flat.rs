//! The commonest updates, in one pass: they assign to whole fields, or add to integers, from left to right.

use super::parse::{Action, Operation};
use crate::proto::msgpack::{Encode, Reader, Token};
use crate::storage::field::Number;

/// Room for fields that grow, which spares most results a second allocation.
const SLACK: usize = 16;

/// Gives `None` for any other operations, and for those that fail. A [`Draft`](super::Draft) then takes them.
#[inline]
pub fn run(operations: &[Operation], tuple: &[u8]) -> Option<Vec<u8>> {
    let mut fields = Reader::new(tuple);
    let (len, mut next) = (u64::from(fields.array().ok()?), 0);
    let mut out = Vec::with_capacity(tuple.len() + SLACK);
    out.array(len as usize);
    for operation in operations {
        let at = u64::try_from(operation.field).ok().filter(|at| (next..len).contains(at))?;
        let untouched = fields.rest();
        fields.skip(at - next).ok()?;
        out.raw(&untouched[..untouched.len() - fields.rest().len()]);
        match (operation.action, operation.path) {
            (Action::Assign(value), None) => _ = (fields.skip(1).ok()?, out.raw(value)),
            (Action::Add(Number::Integer(amount)), None) => {
                let old = match fields.token().ok()? {
                    Token::Uint(old) => i128::from(old),
                    Token::Int(old) => i128::from(old),
                    _ => return None,
                };
                let sum = if operation.symbol == '-' { old - amount } else { old + amount };
                match u64::try_from(sum) {
                    Ok(sum) => out.uint(sum),
                    Err(_) => out.int(i64::try_from(sum).ok()?),
                };
            }
            _ => return None,
        }
        next = at + 1;
    }
    out.raw(fields.rest());
    Some(out)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::{Dialect, Draft, OnFailure, Program};
    use super::*;
    use crate::proto::{Operations, msgpack};
    use crate::storage::Format;

    #[test]
    fn what_it_takes_gives_the_bytes_that_a_draft_does() {
        let values = [
            json!(0),
            json!(200),
            json!(-5),
            json!(u64::MAX),
            json!(i64::MIN),
            json!(1.5),
            json!("text"),
            json!([1, {"a": 2}]),
            Value::Null,
        ];
        let (mut random, format, mut taken) = (fastrand::Rng::with_seed(1), Format::default(), 0);
        for _ in 0..20_000 {
            let fields: Vec<_> = (0..random.usize(..5)).map(|_| random.choice(&values)).collect();
            let list: Vec<_> = (0..random.usize(..4))
                .map(|_| {
                    let symbol = random.choice(["=", "=", "+", "-", "!"]);
                    json!([symbol, random.i64(-1..5), random.choice(&values)])
                })
                .collect();
            let (tuple, list) = (msgpack::serialize(&fields), msgpack::serialize(&list));
            let operations = Operations { list: list.into(), index_base: 0 };
            let Ok(program) = Program::parse(&operations, &format) else { continue };
            let Some(flat) = run(&program.operations, &tuple) else { continue };
            let mut draft = Draft::new(&tuple, Dialect::OURS, OnFailure::Fail, true);
            program.operations.iter().for_each(|operation| draft.apply(operation).unwrap());
            let drafted = draft.finish(&format, 0);
            assert_eq!((flat, true), (drafted.tuple, drafted.is_portable));
            taken += program.operations.len();
        }
        assert!(taken > 500, "{taken}");
    }
}
