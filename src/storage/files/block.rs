//! A block: rows that are written, checksummed and, after a crash, kept or lost together.

use std::io::Read;

use zstd::zstd_safe::DCtx;

use crate::proto::Rows;
use crate::proto::msgpack::{Encode, Reader};

pub const HEADER_LEN: usize = 19;
pub const END_MARKER: [u8; 4] = [0xd5, 0x10, 0xad, 0xed];
const PLAIN_MARKER: [u8; 4] = [0xd5, 0xba, 0x0b, 0xab];
const ZSTD_MARKER: [u8; 4] = [0xd5, 0xba, 0x0b, 0xba];

/// A compressed block does not state its size, so this is all that stops a bad one.
const MAX_DECOMPRESSED: u64 = 1 << 31;

/// Tarantool and lycosa end a block soon after 128 KiB.
const TYPICAL_DECOMPRESSED: usize = 160 << 10;

/// CRC-32C without the usual inversion at the start and the end.
fn checksum(payload: &[u8]) -> u32 {
    !crc32c::crc32c_append(!0, payload)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Plain,
    Zstd,
}

/// Appends a block whose payload, as stored, is the concatenation of `parts`.
pub fn put<'a>(out: &mut Vec<u8>, encoding: Encoding, parts: impl IntoIterator<Item = &'a [u8]>) {
    let start = out.len();
    out.resize(start + HEADER_LEN, 0);
    parts.into_iter().for_each(|part| out.extend_from_slice(part));
    let (slot, payload) = out[start..].split_at_mut(HEADER_LEN);

    let mut header = Vec::with_capacity(HEADER_LEN);
    header.raw(if encoding == Encoding::Zstd { &ZSTD_MARKER } else { &PLAIN_MARKER });
    // The middle number is the previous block's checksum, which nobody fills in.
    header.uint(payload.len() as u64).uint(0u8).uint(checksum(payload));
    let padding = HEADER_LEN - header.len() - 1;
    slot.copy_from_slice(header.str(&[0; HEADER_LEN][..padding]));
}

#[derive(Debug, Clone, Copy)]
pub struct BlockHeader {
    encoding: Encoding,
    pub payload_len: usize,
    checksum: u32,
}

impl BlockHeader {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (marker, numbers) = bytes.get(..HEADER_LEN)?.split_first_chunk()?;
        let encoding = match *marker {
            PLAIN_MARKER => Encoding::Plain,
            ZSTD_MARKER => Encoding::Zstd,
            _ => return None,
        };
        let mut numbers = Reader::new(numbers);
        let mut next = || numbers.uint::<u32>().ok();
        let (payload_len, _, checksum) = (next()? as usize, next()?, next()?);
        Some(Self { encoding, payload_len, checksum })
    }

    /// The checksum of zeros is zero, so a header that a power cut has torn would match them. No payload starts with one.
    pub fn matches(&self, payload: &[u8]) -> bool {
        payload.first().is_some_and(|first| *first != 0) && checksum(payload) == self.checksum
    }
}

/// A block as it is in the file, not yet checked.
#[derive(Debug)]
pub struct Packed {
    pub header: BlockHeader,
    pub payload: Vec<u8>,
}

/// Keeps zstd's tables and window from one block to the next.
#[derive(Default)]
pub struct Unpacker(Option<DCtx<'static>>);

impl Unpacker {
    /// The error says what is wrong with the block.
    pub fn unpack(&mut self, Packed { header, mut payload }: Packed) -> Result<Rows, &'static str> {
        if !header.matches(&payload) {
            return Err("checksum mismatch");
        }
        if header.encoding == Encoding::Zstd {
            payload = self.decompress(&payload).ok_or("a block does not decompress")?;
        }
        Rows::of_block(payload).map_err(|_| "a row does not parse")
    }

    fn decompress(&mut self, payload: &[u8]) -> Option<Vec<u8>> {
        let context = self.0.get_or_insert_default();
        // In one call, zstd writes straight to the buffer. That must be large enough, or it fails.
        let mut plain = Vec::with_capacity(TYPICAL_DECOMPRESSED.min(64 * payload.len()));
        if context.decompress(&mut plain, payload).is_ok() {
            return Some(plain);
        }
        plain.clear();
        let decoder = zstd::Decoder::with_buffer(payload).ok()?;
        let len = decoder.take(MAX_DECOMPRESSED).read_to_end(&mut plain).ok()?;
        ((len as u64) < MAX_DECOMPRESSED).then_some(plain)
    }
}

/// The offset of the first whole block in `bytes` whose checksum is right.
pub fn find_intact(bytes: &[u8]) -> Option<usize> {
    (0..bytes.len()).find(|at| {
        let is_intact = |header: BlockHeader| {
            bytes[at + HEADER_LEN..]
                .get(..header.payload_len)
                .is_some_and(|payload| header.matches(payload))
        };
        BlockHeader::decode(&bytes[*at..]).is_some_and(is_intact)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_tarantools() {
        assert_eq!(checksum(b"123456789"), 0x58e3_fa20);
    }

    #[test]
    fn a_block_that_ends_in_zeros_from_any_byte_on_is_not_intact() {
        let mut block = Vec::new();
        put(&mut block, Encoding::Plain, [&[0x80; 300][..]]);
        for len in 0..block.len() {
            let torn = [&block[..len], &[0; 400]].concat();
            assert_eq!(find_intact(&torn), None, "{len}");
        }
    }

    #[test]
    fn a_block_is_byte_for_byte_what_tarantool_writes() {
        let row = b"\x83\x00\x02\x02\x01\x03\x01\x82\x10\xcd\x02\x00\x21\x91\x01";
        let header = b"\xd5\xba\x0b\xab\x0f\x00\xce\xbe\x8b\x36\x63\xa7\0\0\0\0\0\0\0";
        let mut block = Vec::new();
        put(&mut block, Encoding::Plain, [&row[..7], &row[7..]]);
        assert_eq!(block, [&header[..], row].concat());
    }
}
