//! Hashes, random bytes, and binary data as text.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use xxhash_rust::{xxh32::xxh32, xxh64::xxh64};

use crate::lua::failure::Result;
use crate::lua::natives::{Bytes, Natives, count, text};
use crate::lua::vm::{Lua, Slot};

/// Nothing can interrupt a native. This is ten times Tarantool's default.
const MAX_PBKDF2_ITERATIONS: u32 = 1_000_000;
const MAX_RANDOM_LEN: usize = 16 << 20;

pub fn register(natives: &mut Natives) {
    natives.raw("md4", |_, lua| hash::<md4::Md4>(lua));
    natives.raw("md5", |_, lua| hash::<md5::Md5>(lua));
    natives.raw("sha1", |_, lua| hash::<sha1::Sha1>(lua));
    natives.raw("sha224", |_, lua| hash::<Sha224>(lua));
    natives.raw("sha256", |_, lua| hash::<Sha256>(lua));
    natives.raw("sha384", |_, lua| hash::<Sha384>(lua));
    natives.raw("sha512", |_, lua| hash::<Sha512>(lua));
    // Tarantool leaves out the inversions before and after a CRC.
    natives.raw("crc32", |_, lua| seeded(lua, |bytes, crc| !crc32c::crc32c_append(!crc, bytes)));
    natives.raw("murmur", |_, lua| seeded(lua, murmur3::murmur3_32_of_slice));
    natives.raw("xxhash32", |_, lua| seeded(lua, xxh32));
    natives.raw("xxhash64", |_, lua| {
        lua.push_wide(xxh64(text(lua, 1)?, count(lua, 2)?), false);
        Ok(1)
    });
    natives.plain("guava", |state: i64, buckets: i32| Ok(guava(state as u64, buckets)));
    natives.plain("pbkdf2", derive_key);
    natives.raw("random_bytes", |_, lua| {
        let len: usize = count(lua, 1)?;
        if len > MAX_RANDOM_LEN {
            return Err(
                format!("digest.urandom gives at most {MAX_RANDOM_LEN} bytes at a time").into()
            );
        }
        let mut bytes = vec![0; len];
        getrandom::fill(&mut bytes).map_err(|error| error.to_string())?;
        lua.push_str(bytes);
        Ok(1)
    });

    natives.raw("to_hex", |_, lua| {
        lua.push_str(hex::encode(text(lua, 1)?));
        Ok(1)
    });
    // It gives nothing if the text is not hexadecimal.
    natives.raw("from_hex", |_, lua| {
        Ok(hex::decode(text(lua, 1)?).map(|bytes| lua.push_str(bytes)).iter().len())
    });
    natives.raw("to_base64", |_, lua| {
        let [is_padded, is_wrapped, is_url_safe] =
            [2, 3, 4].map(|slot| lua.get(Slot(slot)).is_true());
        let (bytes, engine) = (text(lua, 1)?, if is_padded { &STANDARD } else { &STANDARD_NO_PAD });
        lua.push_str(match (is_url_safe, is_wrapped) {
            (true, _) => URL_SAFE_NO_PAD.encode(bytes),
            (false, true) => wrapped_base64(engine, bytes),
            (false, false) => engine.encode(bytes),
        });
        Ok(1)
    });
    natives.raw("from_base64", |_, lua| {
        lua.push_str(from_base64(text(lua, 1)?)?);
        Ok(1)
    });
}

fn hash<D: Digest>(lua: &Lua) -> Result<usize> {
    lua.push_str(D::digest(text(lua, 1)?).as_slice());
    Ok(1)
}

fn seeded(lua: &Lua, hash: fn(&[u8], u32) -> u32) -> Result<usize> {
    lua.push_number(hash(text(lua, 1)?, count(lua, 2)?));
    Ok(1)
}

/// This is the jump consistent hash of Lamping and Veach, with the generator that Guava gives it.
fn guava(mut state: u64, buckets: i32) -> i32 {
    let mut bucket = 0;
    loop {
        state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let fraction = f64::from(((state >> 33) + 1) as i32) / f64::from(1u32 << 31);
        match (f64::from(bucket + 1) / fraction) as i32 {
            next if (0..buckets).contains(&next) => bucket = next,
            _ => return bucket,
        }
    }
}

fn derive_key(password: Bytes, salt: Bytes, iterations: i64, len: u8) -> Result<Bytes> {
    let iterations =
        u32::try_from(iterations).ok().filter(|count| (1..=MAX_PBKDF2_ITERATIONS).contains(count));
    let iterations = iterations.ok_or_else(|| {
        format!("digest.pbkdf2 takes from 1 to {MAX_PBKDF2_ITERATIONS} iterations")
    })?;
    let mut key = vec![0; len.into()];
    pbkdf2::pbkdf2_hmac::<Sha256>(&password, &salt, iterations, &mut key);
    Ok(key.into())
}

fn wrapped_base64(engine: &impl Engine, bytes: &[u8]) -> String {
    const BYTES_PER_LINE: usize = 54;
    let mut text = String::new();
    for line in bytes.chunks(BYTES_PER_LINE) {
        engine.encode_string(line, &mut text);
        if line.len() == BYTES_PER_LINE {
            text.push('\n');
        }
    }
    text
}

/// It takes both alphabets, and passes over any other character.
fn from_base64(text: &[u8]) -> Result<Vec<u8>> {
    let mut digits = Vec::from_iter(text.iter().filter_map(|digit| match digit {
        b'+' | b'-' => Some(b'+'),
        b'/' | b'_' => Some(b'/'),
        _ => digit.is_ascii_alphanumeric().then_some(*digit),
    }));
    // A lone digit is less than a byte.
    if digits.len() % 4 == 1 {
        digits.pop();
    }
    let lenient = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let engine = GeneralPurpose::new(&base64::alphabet::STANDARD, lenient);
    engine.decode(digits).map_err(|error| error.to_string().into())
}
