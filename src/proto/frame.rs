//! Framing on a socket: a length, then that many bytes.

use std::ops::ControlFlow;

use bytes::{Buf, Bytes, BytesMut};

use super::msgpack::Reader;
use super::{Code, Detail, Error, Header, Result, RowRef};

/// This is the largest frame that a server can send: a reply at its limit, or a row.
pub const MAX_LEN: usize = (1 << 30) + (1 << 20);

/// Clients take exactly five bytes for a length, whatever its value.
const PREFIX: [u8; 5] = [0xce, 0, 0, 0, 0];

/// Takes the next whole frame off `input`, if it has arrived. After an error the stream cannot be
/// read further, since the next frame's start is unknown.
#[inline]
pub fn next<'a>(input: &mut &'a [u8], max_len: usize) -> Result<Option<&'a [u8]>> {
    let Some(marker) = input.first() else { return Ok(None) };
    if !matches!(marker, 0x00..=0x7f | 0xcc..=0xcf) {
        return Err(Error::invalid_msgpack("packet length"));
    }
    let mut reader = Reader::new(input);
    let Ok(len) = reader.uint::<u64>() else { return Ok(None) };
    if len > max_len as u64 {
        return Err(Code::INVALID_MSGPACK
            .error(format!(
                "Invalid MsgPack - packet length {len} is over the limit of {max_len} bytes"
            ))
            .with(Detail::OverLimit));
    }
    let Some((frame, rest)) = reader.rest().split_at_checked(len as usize) else { return Ok(None) };
    *input = rest;
    Ok(Some(frame))
}

/// This is like [`next`], for a frame that outlives the next read.
pub fn take(input: &mut BytesMut, max_len: usize) -> Result<Option<Bytes>> {
    let mut rest = &input[..];
    let Some(len) = next(&mut rest, max_len)?.map(<[u8]>::len) else { return Ok(None) };
    input.advance(input.len() - rest.len() - len);
    Ok(Some(input.split_to(len).freeze()))
}

/// Takes each whole row off `input` and shows it to `visit`, until that breaks. A row that reports an error
/// is returned as that error. Unlike [`take`], this touches no reference count.
#[inline]
pub fn visit_rows<T, E: From<Error>>(
    input: &mut BytesMut,
    mut visit: impl FnMut(RowRef) -> Result<ControlFlow<T>, E>,
) -> Result<ControlFlow<T>, E> {
    let mut rest = &input[..];
    let mut visit_all = || {
        while let Some(frame) = next(&mut rest, MAX_LEN)? {
            let (header, body) = Header::of_frame(frame)?;
            header.check(body)?;
            if let flow @ ControlFlow::Break(_) = visit(RowRef { header: &header, body })? {
                return Ok(flow);
            }
        }
        Ok(ControlFlow::Continue(()))
    };
    let flow = visit_all();
    input.advance(input.len() - rest.len());
    flow
}

/// Appends a frame around what `payload` writes.
#[inline]
pub fn put_with<T>(out: &mut Vec<u8>, payload: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    out.extend_from_slice(&PREFIX);
    let start = out.len();
    let result = payload(out);
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_be_bytes());
    result
}

/// Appends a frame with `header` and the body that `body` writes.
#[inline]
pub fn put(out: &mut Vec<u8>, header: &Header, body: impl FnOnce(&mut Vec<u8>)) {
    put_with(out, |out| {
        header.encode(out);
        body(out);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_incomplete_frame_is_not_a_bad_one() {
        for whole in [&[0x02, 7, 8][..], &[0xcd, 0, 2, 7, 8], &[0xce, 0, 0, 0, 2, 7, 8]] {
            for cut in 0..whole.len() {
                assert_eq!(take(&mut whole[..cut].into(), 2), Ok(None));
            }
            assert_eq!(take(&mut whole.into(), 2).unwrap().unwrap(), [7, 8][..]);
        }
    }

    #[test]
    fn a_bad_or_oversized_length_is_refused_before_its_bytes_arrive() {
        for start in [&[0xa5][..], &[0xff], &[0xcf, 255, 255, 255, 255, 255, 255, 255, 255], &[3]] {
            assert_eq!(take(&mut start.into(), 2).unwrap_err().code, Code::INVALID_MSGPACK);
        }
    }
}
